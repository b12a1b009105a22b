"""Reading data files into prompts, and packing samples into micro-batches. Only `Outcome` is public."""

from megarl.data.curricula import Outcome

__all__ = ["Outcome"]
