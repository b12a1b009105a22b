"""An algorithm: from a step's scored trajectories to the weighted ones that each update trains on."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from megarl.algorithms.advantages import group_relative
from megarl.algorithms.losses import PolicyObjective
from megarl.config.schema import AlgorithmConfig
from megarl.trajectory import Trajectory

MIN_TRAINED = 4  # so that the trainer is compared with the engine even when no answer has an advantage


def by_group(trajectories: Iterable[Trajectory]) -> list[list[Trajectory]]:
    groups = defaultdict(list)
    for trajectory in trajectories:
        groups[trajectory.group].append(trajectory)
    return [groups[number] for number in sorted(groups)]


@dataclass(frozen=True)
class Algorithm:
    config: AlgorithmConfig
    max_response_tokens: int

    @property
    def objective(self) -> PolicyObjective:
        return PolicyObjective(self.config.clip_low, self.config.clip_high, self.config.entropy_coef)

    def with_advantages(self, batch: Sequence[Trajectory]) -> list[Trajectory]:
        """A trajectory whose scoring failed gets none, and takes no part in its group's baseline."""
        advantages = {}
        for group in by_group(trajectory for trajectory in batch if trajectory.reward is not None):
            values = group_relative(np.array([member.reward for member in group], np.float64), self.config.scale_by_std)
            for member, value in zip(group, values, strict=True):
                advantages[member] = np.full(member.sampled_count, value, np.float32)
        return [replace(trajectory, advantages=advantages.get(trajectory)) for trajectory in batch]

    def updates(self, batch: Sequence[Trajectory], count: int) -> list[list[Trajectory]]:
        """What each of `count` updates must compute: whole groups, weighted, less those that add nothing."""
        groups = by_group(batch)
        shares = (groups[len(groups) * i // count : len(groups) * (i + 1) // count] for i in range(count))
        return [self._worth_computing(self._weighted([t for group in share for t in group])) for share in shares]

    def _weighted(self, update: list[Trajectory]) -> list[Trajectory]:
        """The one place where the loss is normalised. Its counts are the whole update's, however that is split."""
        trained = [t for t in update if t.advantages is not None and t.sampled_count]
        tokens = sum(t.sampled_count for t in trained)

        def denominator(trajectory: Trajectory) -> int:
            match self.config.loss_aggregation:
                case "token":
                    return tokens
                case "sequence":
                    return len(trained) * trajectory.sampled_count
                case "constant":
                    return len(trained) * self.max_response_tokens

        return [replace(trajectory, token_weight=1 / denominator(trajectory)) for trajectory in trained]

    def _worth_computing(self, update: list[Trajectory]) -> list[Trajectory]:
        if not self.objective.vanishes_without_advantage:
            return update
        useful: list[Trajectory] = []
        idle: list[Trajectory] = []
        for trajectory in update:
            (useful if trajectory.advantages is not None and trajectory.advantages.any() else idle).append(trajectory)
        return useful + idle[: max(MIN_TRAINED - len(useful), 0)]
