"""Metrics that come from trajectories alone. Names follow verl's where it has one."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from megarl.rewards.numbers import vote_key
from megarl.trajectory import Trajectory, by_group

Metrics = dict[str, float]

_LOOP_TOKENS = 48
_MOST_PERIODS_TRIED = 8


def as_stored(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """Replace each non-finite metric with None, since JSON has no NaN or infinity."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def from_stored(stored: Mapping[str, float | None]) -> Metrics:
    """Turn metrics that were read from JSON back into floats, with NaN for None."""
    return {name: math.nan if value is None else value for name, value in stored.items()}


def batch_metrics(batch: Sequence[Trajectory], scored: bool = True) -> Metrics:
    """Return the statistics of a training batch: its lengths, its episodes and, if it was `scored`, its rewards."""
    rewards = _rewards(batch)
    scores = rewards.pop("", [])
    groups = by_group(batch)
    uniform = fmean(len({member.reward for member in group} - {None}) < 2 for group in groups)
    return {
        **(_summary("critic/score", scores) if scores and scored else {}),
        **{f"reward/{name}/mean": fmean(values) for name, values in rewards.items()},
        "reward/failed": len(batch) - len(scores),
        **({"reward/uniform_group_ratio": uniform} if scored and len(groups) < len(batch) else {}),
        **_summary("prompt_length", [len(trajectory.prompt.tokens) for trajectory in batch]),
        **_summary("response_length", [len(trajectory.response) for trajectory in batch]),
        "response_length/clip_ratio": fmean(trajectory.finish == "length" for trajectory in batch),
        "response_length/empty": sum(not trajectory.sampled_count for trajectory in batch),
        "response/repetition_ratio": fmean(map(ends_in_a_loop, batch)),
        **_episode_metrics([trajectory for trajectory in batch if trajectory.prompt.loop or trajectory.turns]),
        "perf/total_num_tokens": sum(len(trajectory.prompt.tokens) + len(trajectory.response) for trajectory in batch),
    }


def ends_in_a_loop(trajectory: Trajectory) -> bool:
    """Return whether the sampled tokens end with three or more copies of a passage, which fill 48 tokens or more."""
    tokens = trajectory.response if not trajectory.turns else trajectory.response[trajectory.sampled]
    data, width = tokens[:-1].tobytes(), tokens.itemsize  # the last token may be the one that ends the answer
    ending = data[-_LOOP_TOKENS // 3 * width :]
    earlier = len(data) - len(ending)
    for _ in range(_MOST_PERIODS_TRIED):  # the ending may also come inside the passage
        if (earlier := data.rfind(ending, 0, max(earlier + len(ending) - width, 0))) < 0:
            break
        period = len(data) - len(ending) - earlier
        size = max(3 * period, _LOOP_TOKENS * width)
        if size <= len(data) and data[-size:-period] == data[period - size :]:
            return True
    return False


def tail_seconds(ends: Sequence[float], since: float) -> float:
    """Return how long, after `since`, only the slowest tenth of the episodes were left. `ends` has each one's end."""
    ordered = sorted(ends)
    return max(ordered[-1] - max(ordered[math.ceil(0.9 * len(ordered)) - 1], since), 0.0)


def _episode_metrics(batch: Sequence[Trajectory]) -> Metrics:
    """Return the metrics of multi-turn episodes. An episode that lacks a tool's or loop's metric counts as 0 in it."""
    if not batch:
        return {}
    names = sorted({name for trajectory in batch for name in trajectory.episode_metrics})
    return {
        **{f"agent/{name}/mean": fmean(t.episode_metrics.get(name, 0.0) for t in batch) for name in names},
        **_summary("num_turns", [trajectory.verl_turns for trajectory in batch]),
        **_summary("agent/turns", [len(trajectory.turns) for trajectory in batch]),
        "agent/segments/mean": fmean(len(trajectory.restarts) + 1 for trajectory in batch),
        "agent/observation_tokens/mean": fmean(len(t.response) - t.sampled_count for t in batch),
        "agent/turn_limit_ratio": fmean(trajectory.finish == "turns" for trajectory in batch),
    }


def staleness_metrics(batch: Sequence[Trajectory], version: int) -> Metrics:
    """Return how many weight versions the sampled tokens lag behind `version`, which trains on them.

    The metrics also have the share of answers that were sampled under more than one version.
    """
    ages = version - np.concatenate([trajectory.versions for trajectory in batch])
    return {
        "training/staleness/mean": float(ages.sum() / max(len(ages), 1)),
        "training/staleness/max": int(ages.max(initial=0)),
        "training/paused_ratio": fmean(len(t.versions) > 0 and t.versions[0] != t.versions[-1] for t in batch),
    }


def validation_metrics(batch: Sequence[Trajectory], samples: int) -> Metrics:
    """Return each data source's mean rewards and failure count and, if `samples` is above 1, pass@k and maj@k."""
    sources = defaultdict(list)
    for trajectory in batch:
        sources[trajectory.prompt.data_source].append(trajectory)
    metrics: Metrics = {}
    for source, members in sources.items():
        for name, values in _rewards(members).items():
            key = f"val-aux/{source}/{name}" if name else f"val-core/{source}/reward"
            metrics[f"{key}/mean@{samples}"] = fmean(values)
        groups = by_group(member for member in members if member.reward is not None)
        if len(groups) > 1:  # the answers to one prompt are not independent, so each prompt counts once
            means = [fmean(member.reward or 0.0 for member in group) for group in groups]
            metrics[f"val-aux/{source}/standard_error"] = float(np.std(means, ddof=1)) / math.sqrt(len(means))
        if samples > 1 and groups:
            metrics |= {
                f"val-core/{source}/reward/{name}": value
                for name, value in _pass_and_majority_metrics(groups, samples).items()
            }
        metrics[f"val-aux/{source}/failed"] = sum(member.reward is None for member in members)
    return metrics


def pass_at(k: int, rewards: Sequence[float]) -> float:
    """Return the best of k rewards, averaged over all choices of k of them. For rewards of 0 and 1 it is pass@k."""
    k = min(k, len(rewards))
    choices = math.comb(len(rewards), k)
    return sum(reward * (math.comb(below, k - 1) / choices) for below, reward in enumerate(sorted(rewards)))


def majority_reward(group: Sequence[Trajectory]) -> float:
    """Return the reward of a group's commonest answer, averaged over ties.

    A sample with no answer votes only if none has one. Equal numbers, such as `1/4` and `0.25`, are one answer.
    """
    voters = [member for member in group if member.answer is not None] or group
    answers = [vote_key(member.answer or "") for member in voters]
    votes = Counter(answers)
    most = max(votes.values())
    return fmean(member.reward or 0.0 for member, answer in zip(voters, answers, strict=True) if votes[answer] == most)


def _pass_and_majority_metrics(groups: list[list[Trajectory]], samples: int) -> Metrics:
    """Return pass@k for `samples` and the powers of two from 2 up to it, and maj@`samples` if any answer was found."""
    sizes = sorted({samples, *(2**power for power in range(1, samples.bit_length()))})
    metrics = {f"pass@{k}": fmean(pass_at(k, _rewards(group)[""]) for group in groups) for k in sizes}
    if any(member.answer is not None for group in groups for member in group):
        metrics[f"maj@{samples}"] = fmean(map(majority_reward, groups))
    return metrics


def _rewards(batch: Sequence[Trajectory]) -> dict[str, list[float]]:
    """Collect the scored trajectories' reward metrics by name. The reward itself is under the empty name."""
    values = defaultdict(list)
    for trajectory in batch:
        if trajectory.reward is not None:
            for name, value in {**trajectory.reward_metrics, "": trajectory.reward}.items():
                values[name].append(value)
    return values


def _summary(prefix: str, values: Sequence[float]) -> Metrics:
    return {f"{prefix}/mean": fmean(values), f"{prefix}/max": max(values), f"{prefix}/min": min(values)}


def kl_metrics(kl: float | None, coefficient: float, kl_in: str) -> Metrics:
    """Return a step's KL and its coefficient as metrics, also under verl's names, which depend on `kl_in`."""
    metrics = {"actor/kl_coef": coefficient}
    if kl_in == "reward":
        metrics["actor/reward_kl_penalty_coeff"] = coefficient
    if kl is not None:
        metrics |= {"actor/kl": kl, "actor/reward_kl_penalty" if kl_in == "reward" else "actor/kl_loss": kl}
    return metrics
