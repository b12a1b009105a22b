"""Ending a process together with all that it started, also when its parent is killed outright."""

import contextlib
import ctypes
import os
import signal
import sys

import psutil

END = signal.SIGUSR2  # asks a guard to end all below it
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LIBC = ctypes.CDLL(None)


def kill_tree(leader: int) -> None:
    """A process that leads its group: the group, and descendants that have left it."""
    _kill_descendants(leader)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def die_with_parent() -> None:
    """Code in an endless loop would never notice that its parent is gone."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def continue_under_guard() -> None:
    """Forks, and returns in the child. This process stays behind as its guard, and runs none of its code.

    The guard adopts every orphan below it, daemons too. It kills them all and exits once the child has ended, its own
    parent has ended, or it gets `END`.
    """
    awaited = {END, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    _prctl(_PR_SET_PDEATHSIG, END)
    if not (child := os.fork()):
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        die_with_parent()
        return
    with contextlib.suppress(ChildProcessError):  # nothing is left
        while signal.sigwait(awaited) != END and child not in _reaped():
            pass
        while True:
            _kill_descendants(os.getpid())
            os.wait()
            _reaped()
    os._exit(0)


def _reaped() -> list[int]:
    """The children that had ended. Raises ChildProcessError if there are no others."""
    ended = []
    while pid := os.waitpid(-1, os.WNOHANG)[0]:
        ended.append(pid)
    return ended


def _kill_descendants(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        for descendant in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                descendant.kill()


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _LIBC.prctl(option, value)
