"""The failures that megarl explains in its own words."""


class InputError(Exception):
    """A recipe, file or model that cannot be used. The message says what, where, and what to do. Exit status 2."""


class RunError(Exception):
    """A run that cannot go on. The message is complete, with a worker's traceback if there is one. Exit status 1."""
