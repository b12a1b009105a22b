"""Memory and layout estimates, from metadata alone. Nothing here imports torch. Internal."""
