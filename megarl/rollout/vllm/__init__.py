"""The vLLM engine, and the only package that imports it."""
