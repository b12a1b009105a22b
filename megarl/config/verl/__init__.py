"""Translating a verl command line into a megarl recipe. `keys.yaml` says what becomes of each of verl's keys."""
