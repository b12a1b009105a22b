"""The signals that ask a run to stop. They are for the driver, which needs its workers alive to save."""

import contextlib
import signal
from collections.abc import Iterator
from multiprocessing import resource_tracker

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@contextlib.contextmanager
def deaf_children() -> Iterator[None]:
    """Processes that this thread starts inside the block, and theirs, never get these signals.

    A terminal, `timeout` and Slurm all signal whole groups of processes.
    """
    resource_tracker.ensure_running()  # starting later, it would unblock two of them
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
