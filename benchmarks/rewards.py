"""The benchmarks' reward functions."""

import zlib
from typing import Any

from megarl.rewards.scorers import sums


def varied(solution_str: str, **_: Any) -> float:
    """Different answers get different scores, so no trajectory is left out of an update."""
    return zlib.crc32(solution_str.encode()) / 2**32


def right_sum(solution_str: str, ground_truth: str, **_: Any) -> float:
    """The quick start's, for TRL."""
    return float(sums(solution_str, ground_truth)["score"])
