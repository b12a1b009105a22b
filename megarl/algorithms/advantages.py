"""Advantage estimators. Each takes one group, and returns a number or a per-token array for each answer in it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from megarl.config.algorithm import AlgorithmConfig
from megarl.trajectory import Trajectory

Doubles = NDArray[np.float64]


class Attempt(NamedTuple):
    """A trajectory with the rewards that it is trained on, after any KL and length penalties."""

    trajectory: Trajectory
    token_rewards: Doubles  # [sampled]; each turn's reward is on its last token, the rest on the episode's last
    total: float  # their sum, or the final reward if no token was sampled


Estimator = Callable[[Sequence[Attempt], AlgorithmConfig], Sequence[ArrayLike]]


def grpo(group: Sequence[Attempt], config: AlgorithmConfig) -> Sequence[ArrayLike]:
    """Return each reward minus the group's mean, divided by the group's standard deviation if `scale_by_std`."""
    centred = _centred(group)
    return list(centred / (centred.std(ddof=1) + 1e-6) if config.scale_by_std and centred.any() else centred)


def rloo(group: Sequence[Attempt], _config: AlgorithmConfig) -> Sequence[ArrayLike]:
    """Return each reward minus the mean of the group's other rewards."""
    return list(_centred(group) * len(group) / max(len(group) - 1, 1))


def remax(group: Sequence[Attempt], config: AlgorithmConfig) -> Sequence[ArrayLike]:
    """Return each token's discounted return, minus the reward of the greedy answer to the same prompt."""
    return [_discounted(a.token_rewards, config.gamma) - (a.trajectory.greedy_reward or 0.0) for a in group]


def returns(group: Sequence[Attempt], config: AlgorithmConfig) -> Sequence[ArrayLike]:
    """Return each token's discounted return with no baseline, as REINFORCE++ does."""
    return [_discounted(attempt.token_rewards, config.gamma) for attempt in group]


def gae(group: Sequence[Attempt], config: AlgorithmConfig) -> Sequence[ArrayLike]:
    """Return each token's generalized advantage estimate, from its reward and the critic's values.

    Only sampled tokens are time steps, so an observation's length changes nothing.
    """
    advantages = []
    for trajectory, rewards, _ in group:
        assert trajectory.values is not None
        values = np.append(trajectory.values.astype(np.float64), 0)
        advantages.append(
            _discounted(rewards + config.gamma * values[1:] - values[:-1], config.gamma * config.gae_lambda)
        )
    return advantages


ESTIMATORS: dict[str, Estimator] = {function.__name__: function for function in (grpo, rloo, remax, returns, gae)}


def whitened(advantages: Sequence[Doubles]) -> list[Doubles]:
    """Normalise advantages to mean 0 and variance 1 over all tokens. If all are equal, return zeros."""
    tokens = np.concatenate([np.empty(0), *advantages])
    if len(tokens) < 2 or tokens.min() == tokens.max():
        return [np.zeros_like(values) for values in advantages]
    mean, scale = tokens.mean(), np.sqrt(tokens.var(ddof=1) + 1e-8)
    return [(values - mean) / scale for values in advantages]


def overlong_penalty(length: int, limit: int, tokens: int | None = None) -> float:
    """Return DAPO's length penalty, which rises linearly from 0 to 1 over the last `tokens` tokens before `limit`.

    By default it rises over the last fifth of the limit.
    """
    share = (length - limit + tokens) / tokens if tokens else (5 * length - 4 * limit) / limit
    return min(max(share, 0.0), 1.0)


def _centred(group: Sequence[Attempt]) -> Doubles:
    totals = np.array([attempt.total for attempt in group], np.float64)
    if totals.min() == totals.max():  # exactly 0, where rounding in the mean would leave noise to be scaled up
        return np.zeros_like(totals)
    centred: Doubles = totals - totals.mean()
    return centred


def _discounted(terms: Doubles, factor: float) -> Doubles:
    """Return the discounted sums from each position on: result[t] = terms[t] + factor * result[t + 1]."""
    if factor == 1 or not len(terms):
        return terms[::-1].cumsum()[::-1]

    from scipy.signal import lfilter

    result: Doubles = lfilter([1], [1, -factor], terms[::-1])[::-1]
    return result
