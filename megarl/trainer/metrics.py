"""Metrics that come from trajectories alone. Names follow verl's where it has one."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from megarl.algorithms.algorithm import by_group
from megarl.trajectory import Trajectory

Metrics = dict[str, float]


def batch_metrics(batch: Sequence[Trajectory]) -> Metrics:
    rewards = _rewards(batch)
    scores = rewards.pop("", [])
    groups = by_group(trajectory for trajectory in batch if trajectory.reward is not None)
    return {
        **_summary("critic/score", scores),
        **{f"reward/{name}/mean": fmean(values) for name, values in rewards.items()},
        "reward/failed": len(batch) - len(scores),
        "reward/uniform_group_ratio": fmean(len({member.reward for member in group}) == 1 for group in groups),
        **_summary("prompt_length", [len(trajectory.prompt.tokens) for trajectory in batch]),
        **_summary("response_length", [len(trajectory.response) for trajectory in batch]),
        "response_length/clip_ratio": fmean(trajectory.finish == "length" for trajectory in batch),
        "response_length/empty": sum(not trajectory.sampled_count for trajectory in batch),
        "perf/total_num_tokens": sum(len(trajectory.prompt.tokens) + len(trajectory.response) for trajectory in batch),
    }


def validation_metrics(batch: Sequence[Trajectory], samples: int) -> Metrics:
    sources = defaultdict(list)
    for trajectory in batch:
        sources[trajectory.prompt.data_source].append(trajectory)
    metrics: Metrics = {}
    for source, members in sources.items():
        for name, values in _rewards(members).items():
            key = f"val-aux/{source}/{name}" if name else f"val-core/{source}/reward"
            metrics[f"{key}/mean@{samples}"] = fmean(values)
        metrics[f"val-aux/{source}/failed"] = sum(member.reward is None for member in members)
    return metrics


def _rewards(batch: Sequence[Trajectory]) -> dict[str, list[float]]:
    """The numbers that scoring gave, by name. The reward itself has the empty name."""
    values = defaultdict(list)
    for trajectory in batch:
        if trajectory.reward is not None:
            for name, value in {**trajectory.reward_metrics, "": trajectory.reward}.items():
                values[name].append(value)
    return values


def _summary(prefix: str, values: Sequence[float]) -> Metrics:
    return {f"{prefix}/mean": fmean(values), f"{prefix}/max": max(values), f"{prefix}/min": min(values)}
