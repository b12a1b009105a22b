"""Saving a run's state, finding it again, and judging whether a run may go on from it."""
