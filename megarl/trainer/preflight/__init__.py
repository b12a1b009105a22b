"""Checks a recipe against its data, its models and the machine before any worker starts, and builds its `Job`."""
