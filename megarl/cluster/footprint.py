"""What a worker process has on its node, so that a neighbour can remove all of it once the worker is dead or frozen."""

import contextlib
import shutil
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

# Of SGLang, of Python's `shared_memory` as vLLM uses it, of NCCL and of OpenMP. A killed process leaves them behind.
_SHARED_MEMORY = tuple(f"/dev/shm/{prefix}" for prefix in ("sgl", "psm_", "nccl-", "__KMP_REGISTERED_LIB_"))
_SAME_START_S = 1.5  # the boot time is known to a second
_POLL_S = 0.02
_temporary_folders: set[Path] = set()


@dataclass(frozen=True)
class Footprint:
    processes: dict[int, float]  # each pid's start, in seconds from boot, which tells it from a later owner of the pid
    shared_memory: set[Path]
    folders: set[Path]

    def merged(self, later: "Footprint") -> "Footprint":
        """A later footprint lacks the files and the orphans of any descendant that has died since."""
        return Footprint(
            self.processes | later.processes, self.shared_memory | later.shared_memory, self.folders | later.folders
        )


def note_temporary_folder(folder: Path) -> None:
    """Make a folder part of this process's footprint."""
    _temporary_folders.add(folder)


def own_footprint() -> Footprint:
    """This process and its descendants. Once it is dead, its orphans could no longer be traced to it."""
    processes, starts = _with_descendants([psutil.Process()]), {}
    for process in processes:
        with contextlib.suppress(psutil.Error):
            starts[process.pid] = _start(process)
    return Footprint(starts, _shared_memory(processes), set(_temporary_folders))


def erase(footprint: Footprint, timeout_s: float) -> list[int]:
    """Kill the processes and any descendants, and remove their files. Returns the pids that did not end in time."""
    known = []
    for pid, start in footprint.processes.items():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if abs(_start(process) - start) < _SAME_START_S:
                known.append(process)
    processes = _with_descendants(known)
    files = footprint.shared_memory | _shared_memory(processes)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + timeout_s
    while any(map(_holds_memory, processes)) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    for file in files:
        with contextlib.suppress(OSError):
            file.unlink()
    for folder in footprint.folders:
        shutil.rmtree(folder, ignore_errors=True)
    return [process.pid for process in processes if _holds_memory(process)]


def _start(process: psutil.Process) -> float:
    return float(process.create_time() - psutil.boot_time())


def _with_descendants(roots: Iterable[psutil.Process]) -> set[psutil.Process]:
    """Without multiprocessing's resource tracker, which removes the others' semaphores after them, and then exits."""
    found = set()
    for root in roots:
        with contextlib.suppress(psutil.Error):
            found.update([root, *root.children(recursive=True)])
    return {process for process in found if not _is_resource_tracker(process)}


def _is_resource_tracker(process: psutil.Process) -> bool:
    try:
        return any("multiprocessing.resource_tracker" in word for word in process.cmdline())
    except psutil.Error:
        return False


def _shared_memory(processes: Iterable[psutil.Process]) -> set[Path]:
    """From `maps`, since psutil's `memory_maps` walks every page."""
    files = set()
    for process in processes:
        with contextlib.suppress(OSError):
            regions = Path(f"/proc/{process.pid}/maps").read_text(errors="replace").splitlines()
            names = (region.split(maxsplit=5)[-1] for region in regions)
            files |= {Path(name) for name in names if name.startswith(_SHARED_MEMORY)}
    return files


def _holds_memory(process: psutil.Process) -> bool:
    """A process shows as a zombie once its main thread has ended, but keeps its GPU until the last thread has."""
    try:
        return bool(process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1))
    except psutil.Error:
        return False
