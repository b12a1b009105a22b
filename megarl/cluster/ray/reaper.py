"""Killing Ray's processes at the end of a run, even if the driver is killed with SIGKILL.

Most of Ray 2.61 dies with its driver, but two agents spend a further minute trying to report that, and a stopped worker
would stay for ever.
"""

import contextlib
import select
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence

import psutil

_SURVEY_INTERVAL_S = 2


class Reaper:
    """A helper process that kills the watched processes and their descendants, and then removes `folders`.

    It acts when this process calls `reap`, or ends for any reason.
    """

    def __init__(self, folders: Sequence[str]) -> None:
        command = [sys.executable, "-P", "-m", __name__, *folders]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True)

    def watch(self, pids: Iterable[int]) -> None:
        """Tell the reaper which processes to kill. This may be called only once."""
        print(*pids, file=self._process.stdin, flush=True)

    def reap(self) -> None:
        self._process.communicate()


def _reap(folders: Sequence[str]) -> None:
    watched: set[psutil.Process] = set()  # psutil will not confuse these with later processes that reuse a pid
    for pid in sys.stdin.readline().split():
        with contextlib.suppress(psutil.NoSuchProcess):
            watched.add(psutil.Process(int(pid)))
    ended = False
    while not ended:  # track descendants all along, since by the end orphans can no longer be traced to their parents
        watched = _with_descendants(watched)
        ended = bool(select.select([sys.stdin], [], [], _SURVEY_INTERVAL_S)[0])
    for process in _with_descendants(watched):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def _with_descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for process in sorted(processes, key=lambda process: process.pid):
        if process not in found:
            with contextlib.suppress(psutil.NoSuchProcess):
                found.update([process, *process.children(recursive=True)])
    return found


if __name__ == "__main__":
    _reap(sys.argv[1:])
