"""The rewards of a trial run. Random weights write nonsense, so these only make a group's rewards differ."""

import zlib
from typing import Any

from megarl.trajectory import Trajectory


def reward(trajectory: Trajectory, **_: Any) -> float:
    return zlib.crc32(trajectory.response.tobytes()) / 2**32


def verdict(_reply: str) -> float:
    """Return a constant in the place of the score in a served judge's reply, which is nonsense in a trial."""
    return 0.5
