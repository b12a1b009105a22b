"""The training loop and what surrounds it: the only package that knows every part. Internal."""
