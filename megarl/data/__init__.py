"""From data files to prompts, and from trajectories to packed micro-batches. Only `Outcome` is public."""

from megarl.data.curricula import Outcome

__all__ = ["Outcome"]
