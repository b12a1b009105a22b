"""The failures that megarl explains in its own words."""


class InputError(Exception):
    """A recipe, file or model that cannot be used. The message says what, where, and what to do. Exit status 2."""


class RunError(Exception):
    """A run that cannot go on. The message is complete, with a worker's traceback if there is one. Exit status 1."""


class DamagedError(InputError):
    """Stored weights or a checkpoint whose files are not as they were written."""


class WorkerLostError(RunError):
    """A process died, or stalled past its deadline. New workers may well succeed."""


class Stopped(BaseException):
    """A run ended early on request, and the same command goes on with it. Exit status 75.

    Like KeyboardInterrupt it may be raised anywhere, so no `except Exception` must catch it.
    """
