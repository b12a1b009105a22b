"""How much host memory this process may still take."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

# For cgroup v2 and v1: the controller's name, the limit's file, and the counters of memory that cannot be reclaimed.
_VERSIONS = (("", "memory.max", ("anon", "shmem")), ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")))


def free_host_bytes(groups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """Return how many bytes of host memory are available to this process, within the limits of its cgroups.

    Slurm and Docker set limits that the machine's own figure does not show.
    """
    return min([psutil.virtual_memory().available, *_room_in_groups(groups, membership)])


def _room_in_groups(groups: Path, membership: Path) -> Iterator[int]:
    """Yield the bytes left under the limit of this process's cgroup, and of each cgroup above it."""
    lines = membership.read_text().splitlines() if membership.exists() else []
    paths = dict(line.split(":", 2)[1:] for line in lines)
    for controller, limit, counts in _VERSIONS:
        group = Path(paths.get(controller, "/").lstrip("/"))
        for folder in (groups / controller / level for level in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # there is no such group, or its limit is `max`
                used = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield int((folder / limit).read_text()) - sum(int(used.get(name, 0)) for name in counts)
