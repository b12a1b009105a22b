"""Cleaning up after a driver that is killed outright.

Most of Ray 2.61 dies with its driver, but two agents spend a further minute trying to report that.
"""

import contextlib
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator

import psutil


@contextlib.contextmanager
def reaped_if_killed(processes: Iterable[psutil.Process], folder: str) -> Iterator[None]:
    """If this process dies inside the block, another ends these processes and removes the folder."""
    command = [sys.executable, "-P", "-m", __name__, folder, *(str(process.pid) for process in processes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as reaper:
        try:
            yield
        finally:
            reaper.kill()


def _reap(folder: str, *pids: str) -> None:
    processes = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(int(pid)))  # psutil will not mistake a later owner of the pid for it
    sys.stdin.read()  # until the driver's end of the pipe closes
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _reap(*sys.argv[1:])
