"""Killing a process together with all its descendants, even when its parent is killed with SIGKILL."""

import contextlib
import ctypes
import os
import signal
import sys

import psutil

END = signal.SIGUSR2  # asks a guard process (see `continue_under_guard`) to kill all its descendants
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LIBC = ctypes.CDLL(None)


def kill_tree(leader: int) -> None:
    """Kill the process group that `leader` leads, and those of its descendants that have left the group."""
    _kill_descendants(leader)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent dies. Code in an endless loop would never notice by itself."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def continue_under_guard() -> None:
    """Fork, and return only in the child. The original process stays behind as a guard that cleans up after it.

    The guard adopts every orphan below it, daemons too. It kills them all and exits once the child has ended, its own
    parent has ended, or it receives the signal `END`.
    """
    awaited = {END, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    _prctl(_PR_SET_PDEATHSIG, END)
    if not (child := os.fork()):
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        die_with_parent()
        return
    with contextlib.suppress(ChildProcessError):  # raised once no child is left
        while signal.sigwait(awaited) != END and child not in _reap_children():
            pass
        while True:
            _kill_descendants(os.getpid())
            os.wait()
            _reap_children()
    os._exit(0)


def _reap_children() -> list[int]:
    """Reap the children that have ended, and return their pids. Raises ChildProcessError if no child remains."""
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
