"""Scorers, and the processes that run them."""

from megarl.rewards.scorers import score

__all__ = ["score"]
