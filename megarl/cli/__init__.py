"""Argument parsing and terminal output. Internal."""
