"""The parts of a reward, and how much each of them decides which answers are preferred."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from megarl.config.reward import RewardConfig
from megarl.trajectory import Trajectory, by_group


def reward_parts(trajectory: Trajectory, config: RewardConfig) -> dict[str, float]:
    """Return each part of a trajectory's reward before its weight, and the further numbers that its scorers gave."""
    if trajectory.reward is None:
        return {}
    score = trajectory.reward - sum(turn.reward for turn in trajectory.turns)
    return with_rule_part(score, trajectory.reward_metrics, config)


def with_rule_part(score: float, metrics: dict[str, float], config: RewardConfig) -> dict[str, float]:
    """Add the reward function's score to the metrics as the part `rule`, if it is the reward's only part."""
    return {"rule": score} | metrics if config.rule_is_alone else metrics


def variance_shares(batch: Sequence[Trajectory], config: RewardConfig) -> dict[str, float]:
    """Return, as metrics, each weighted part's covariance with the reward, as a share of the reward's variance.

    The shares sum to 1. Both are taken within groups, as advantages are, or over the batch if groups have one answer.
    There are none if the reward has one part, or does not vary.
    """
    scored = [trajectory for trajectory in batch if trajectory.reward is not None]
    weights = config.part_weights
    if not any(trajectory.turns for trajectory in scored):
        weights.pop("turn_reward", None)
    if len(weights) < 2 or not scored:
        return {}
    groups = by_group(scored)

    def deviations(group: Sequence[Trajectory]) -> NDArray[np.float64]:
        given = [reward_parts(trajectory, config) for trajectory in group]
        values = np.array([[weight * parts.get(name, 0.0) for name, weight in weights.items()] for parts in given])
        values -= values[0]  # equal values then give exactly 0, which their rounded mean would not
        return np.asarray(values - values.mean(0))

    parts = np.concatenate([deviations(group) for group in (groups if len(groups) < len(scored) else [scored])])
    total = parts.sum(1)
    if not (variance := total @ total) > 0:
        return {}
    return {
        f"reward/{name}/variance_share": float(share)
        for name, share in zip(weights, total @ parts / variance, strict=True)
    }
