"""Recording a worker's processes and files, so that another process can remove them if it dies or freezes."""

import contextlib
import shutil
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

# The shared memory files of SGLang, of Python's `shared_memory` as vLLM uses it, of NCCL and of OpenMP. A killed
# process leaves them behind.
_SHARED_MEMORY = tuple(f"/dev/shm/{prefix}" for prefix in ("sgl", "psm_", "nccl-", "__KMP_REGISTERED_LIB_"))
_SAME_START_S = 1.5  # tolerance for start times, since the boot time is known only to a second
_POLL_S = 0.02
_temporary_folders: set[Path] = set()


@dataclass(frozen=True)
class Footprint:
    """What a worker occupies on its node: its process tree, shared memory files and temporary folders."""

    # Start time in seconds from boot, by pid. The time tells a process from a later one with its pid.
    processes: dict[int, float]
    shared_memory: set[Path]
    folders: set[Path]

    def merged(self, later: "Footprint") -> "Footprint":
        """Return the union with a later footprint, which lacks the files and orphans of descendants that have died."""
        return Footprint(
            self.processes | later.processes, self.shared_memory | later.shared_memory, self.folders | later.folders
        )


def note_temporary_folder(folder: Path) -> None:
    """Register a folder in this process's footprint, so that it is removed if the process has to be killed."""
    _temporary_folders.add(folder)


def current_footprint() -> Footprint:
    """Return the footprint of this process and its descendants.

    It must be taken in advance: once this process is dead, its orphans can no longer be traced to it.
    """
    processes, starts = _with_descendants([psutil.Process()]), {}
    for process in processes:
        with contextlib.suppress(psutil.Error):
            starts[process.pid] = _start_time_s(process)
    return Footprint(starts, _shared_memory(processes), set(_temporary_folders))


def erase(footprint: Footprint, timeout_s: float) -> list[int]:
    """Kill a footprint's processes and their descendants, and remove their files. Return the pids that did not end."""
    known = []
    for pid, start in footprint.processes.items():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if abs(_start_time_s(process) - start) < _SAME_START_S:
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


def _start_time_s(process: psutil.Process) -> float:
    return float(process.create_time() - psutil.boot_time())


def _with_descendants(roots: Iterable[psutil.Process]) -> set[psutil.Process]:
    """Return the processes and all their descendants, except multiprocessing's resource tracker.

    The tracker is spared because it removes the others' semaphores once they have died, and then exits.
    """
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
    """Return the /dev/shm files that the processes have mapped.

    This reads `/proc/PID/maps`, since psutil's `memory_maps` walks every page.
    """
    files = set()
    for process in processes:
        with contextlib.suppress(OSError):
            regions = Path(f"/proc/{process.pid}/maps").read_text(errors="replace").splitlines()
            names = (region.split(maxsplit=5)[-1] for region in regions)
            files |= {Path(name) for name in names if name.startswith(_SHARED_MEMORY)}
    return files


def _holds_memory(process: psutil.Process) -> bool:
    """Return whether a process may still hold memory.

    A process shows as a zombie once its main thread has ended, but keeps its GPU memory until its last thread has.
    """
    try:
        return bool(process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1))
    except psutil.Error:
        return False
