"""A verl command line as a recipe. `keys.yaml` says what becomes of each key."""
