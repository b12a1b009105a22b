"""The embedded engine: a transformers model in the trainer's own process."""
