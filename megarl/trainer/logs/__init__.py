"""What a run records of itself, and where."""
