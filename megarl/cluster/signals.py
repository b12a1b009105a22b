"""Keeping the stop signals (SIGINT, SIGTERM and others) from workers, which the driver needs alive to save."""

import contextlib
import os
import signal
from collections.abc import Iterator
from multiprocessing import resource_tracker

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


def is_under_nohup(number: int) -> bool:
    """Return whether the signal is SIGHUP and is ignored, which means that the run is to outlive its terminal."""
    return number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN


@contextlib.contextmanager
def stop_signals_blocked_in_children() -> Iterator[None]:
    """Block the stop signals in every process that this thread starts inside the block, and in their descendants.

    A terminal, `timeout` and Slurm all signal whole process groups, and only the driver should react.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        resource_tracker.ensure_running()  # started now, since starting it unblocks SIGINT and SIGTERM
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def ignore_stop_signals_here() -> None:
    """Ignore the stop signals in this process, but let its children receive them again.

    This is for a process that started with the signals blocked and runs a user's code, which may want to end its own
    children with them.
    """

    def restore() -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)

    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # unlike a mask or SIG_IGN, a handler does not outlast `exec`
    os.register_at_fork(after_in_child=restore)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
