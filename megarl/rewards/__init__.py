"""Reward functions (scorers), judges, and the processes that run them. Only `score` is public."""

from megarl.rewards.scorers import score

__all__ = ["score"]
