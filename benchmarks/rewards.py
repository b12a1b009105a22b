"""The benchmarks' reward functions."""

import zlib
from typing import Any

from megarl.rewards.scorers import sums


def varied(solution_str: str, **_: Any) -> float:
    """Score an answer by its hash. Different answers get different scores, so an update skips no sample."""
    return zlib.crc32(solution_str.encode()) / 2**32


def right_sum(solution_str: str, ground_truth: str, **_: Any) -> float:
    """Return the quick start's reward as a plain number, for TRL."""
    return float(sums(solution_str, ground_truth)["score"])
