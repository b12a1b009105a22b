"""Checkpoints: saving a run's state, finding it again, and checking that a run may resume from it."""
