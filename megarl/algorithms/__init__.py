"""Advantages and losses, as pure functions. Only the names in `__all__` are public."""

from megarl.algorithms.advantages import Attempt
from megarl.algorithms.losses import Tokens

__all__ = ["Attempt", "Tokens"]
