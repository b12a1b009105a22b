"""The signals that ask a run to stop. They are for the driver, which needs its workers alive to save."""

import contextlib
import os
import signal
from collections.abc import Iterator
from multiprocessing import resource_tracker

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


def is_under_nohup(number: int) -> bool:
    """Whether this is SIGHUP, and the user has asked for the run to outlive its terminal."""
    return number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN


@contextlib.contextmanager
def deaf_children() -> Iterator[None]:
    """Processes that this thread starts inside the block, and theirs, never get these signals.

    A terminal, `timeout` and Slurm all signal whole groups of processes.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        resource_tracker.ensure_running()  # whenever it starts, it unblocks two of them
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def stay_deaf_alone() -> None:
    """For a deaf process that runs a user's code, which may want to end children of its own with these signals."""

    def restore() -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)

    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # unlike a mask or SIG_IGN, a handler does not outlast `exec`
    os.register_at_fork(after_in_child=restore)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
