"""Summaries of a run's metrics over time, which are less noisy than single values."""

import functools
import itertools
import re
from collections.abc import Iterable, Mapping
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

Series = Mapping[str, Mapping[int, float]]  # by metric, and then by step in ascending order
RECENT_STEPS = 5
REWARD = "critic/score/mean"
VALIDATION = re.compile(r"val-core/(.*)/reward/mean@\d+", re.DOTALL)
_USUAL_ERROR = 0.04  # of the reward's scale, for a run that has logged no standard error


class MetricHistory:
    """A run's metrics, with what the checks for trouble ask of them."""

    def __init__(self, series: Series) -> None:
        self.series = series
        # The size of a step's most extreme reward, as a median, so that one outlier does not hide every change.
        extremes = (np.abs(list(series.get(f"critic/score/{end}", {}).values())) for end in ("max", "min"))
        self.reward_scale = max((float(np.median(sizes[sizes > 0])) for sizes in extremes if sizes.any()), default=1.0)
        self._first_recent_step = min(list(series.get("response_length/mean", ()))[-RECENT_STEPS:], default=0)

    def recent(self, name: str) -> float:
        """Return a metric's mean over the run's last few steps, or 0 if they lack it."""
        latest = list(self.series.get(name, {}).items())[-RECENT_STEPS:]
        return _mean_of_first(value for step, value in latest if step >= self._first_recent_step)

    def before(self, name: str, step: int) -> float:
        """Return a metric's mean over the few steps up to `step` or, for a step before its first, over its first."""
        values = self.series.get(name, {})
        earlier = [value for at, value in values.items() if at <= step]
        return _mean_of_first(reversed(earlier) if earlier else values.values())

    def smoothed(self, name: str) -> NDArray[np.float64]:
        """Return a metric's moving average over a few steps, at most a third of the run. It is empty if too short."""
        values = list(self.series.get(name, {}).values())
        return moving_average(values, min(RECENT_STEPS, len(values) // 3))

    def matching(self, pattern: re.Pattern[str]) -> dict[str, str]:
        """Return the names of the metrics that match, each with the text of the pattern's first group."""
        return {name: match[1] for name in self.series if (match := pattern.fullmatch(name))}

    @functools.cached_property
    def last_validation_step(self) -> int:
        return max((max(self.series[name], default=0) for name in self.matching(VALIDATION)), default=0)

    def standard_error(self, source: str) -> float:
        """Return the largest standard error that a data source's validation score has had."""
        logged = self.series.get(f"val-aux/{source}/standard_error", {}).values()
        return max(logged, default=0.0) or _USUAL_ERROR * self.reward_scale

    @functools.cached_property
    def validation_has_risen(self) -> bool:
        return self._has_risen(self._validations)

    @functools.cached_property
    def has_stalled(self) -> bool:
        """Whether the model has stopped improving.

        It has if its validation score, or without one its training reward, has not risen. From 50 steps on, it also has
        if the reward is no higher in the last quarter of the steps than in the second. A run with neither score, such
        as a distillation with no reward, has not stalled.
        """
        if not self._validations and not self.series.get(REWARD):
            return False
        if not self._has_risen(self._validations or [self.smoothed(REWARD)]):
            return True
        rewards = list(self.series.get(REWARD, {}).values())
        if len(rewards) < 50:
            return False
        quarter = len(rewards) // 4
        return fmean(rewards[-quarter:]) - fmean(rewards[quarter : 2 * quarter]) < 0.01 * self.reward_scale

    @property
    def _validations(self) -> list[NDArray[np.float64]]:
        """Each data source's validation scores, if it has two or more, and smoothed if it has many."""
        curves = (list(self.series[name].values()) for name in self.matching(VALIDATION))
        return [moving_average(curve, min(max(len(curve) // 4, 1), 3)) for curve in curves if len(curve) > 1]

    def _has_risen(self, curves: list[NDArray[np.float64]]) -> bool:
        """Return whether curves have, on average, clearly risen or doubled, and have kept half of their best gain."""
        if not curves or not len(curves[0]):
            return False
        first, best, last = np.mean([(curve[0], curve.max(), curve[-1]) for curve in curves], 0)
        enough = np.clip(abs(first), 0.02 * self.reward_scale, 0.05 * self.reward_scale)
        return bool(last - first > enough and last - first >= (best - first) / 2)


def moving_average(values: list[float], window: int) -> NDArray[np.float64]:
    return np.asarray(np.convolve(values, np.ones(window) / window, "valid") if window else [], np.float64)


def _mean_of_first(values: Iterable[float]) -> float:
    return fmean(list(itertools.islice(values, RECENT_STEPS)) or [0.0])
