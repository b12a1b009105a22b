"""The training loops, with their checks, checkpoints and logs. Only this package knows all the parts. Internal."""
