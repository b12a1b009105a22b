"""Starting a run's worker processes. One local device uses the driver's own process, and all else uses Ray actors."""

import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any

from megarl.cluster.devices import DeviceKind, find_local_devices, usable_cores, worker_environment
from megarl.cluster.host import Host
from megarl.cluster.network import LOOPBACK
from megarl.cluster.ray.runtime import joined_ray, private_ray
from megarl.cluster.temporary import TemporaryFolder
from megarl.cluster.workers import Cluster, Node, Process
from megarl.config.cluster import ClusterConfig


def ray_address(config: ClusterConfig) -> str | None:
    """Return the address of the Ray cluster to join, or None. It is `cluster.address`, or else RAY_ADDRESS.

    `ray job submit` sets that variable.
    """
    address = config.address or os.environ.get("RAY_ADDRESS")
    return None if address == "local" else address or None


def find_devices(config: ClusterConfig) -> DeviceKind:
    """Resolve `cluster.device` to "cpu" or "cuda". Raises InputError if the recipe wants more devices than exist."""
    if (address := ray_address(config)) is None:
        return find_local_devices(config)
    with joined_ray(address):
        from megarl.cluster.ray.inventory import check_inventory

        return check_inventory(config)


@contextlib.asynccontextmanager
async def open_cluster(config: ClusterConfig, kind: DeviceKind) -> AsyncIterator[Cluster]:
    """Start one process for each device, and yield them as a `Cluster`. No process outlives the block."""
    address = ray_address(config)
    if address is None and config.devices == 1:
        with contextlib.closing(TemporaryFolder("megarl-")) as scratch:
            host = Host(worker_environment(kind, None, LOOPBACK))
            try:
                yield _LocalCluster(Node(0, LOOPBACK, scratch.path, usable_cores()), host, config.timeout_s)
            finally:
                await host.clear()
        return
    gpus = config.devices if kind == "cuda" else 0
    with joined_ray(address) if address else private_ray(usable_cores(), gpus):
        from megarl.cluster.ray.actors import open_ray_cluster

        async with open_ray_cluster(config, kind) as cluster:
            yield cluster


class _LocalProcess:
    """A `Process` whose objects live in the driver's own process. Calls run on its thread, so breakpoints work."""

    def __init__(self, node: Node, host: Host, timeout_s: float) -> None:
        self.node, self._host, self.timeout_s = node, host, timeout_s
        self._keys: set[int] = set()

    async def request(self, method: str, *args: Any) -> Any:
        if method == "create":
            self._keys.add(args[0])
        return await getattr(self._host, method)(*args)

    async def end(self) -> None:
        """Close the objects that were created through this handle. They kill their own child processes."""
        await self._host.clear(self._keys)


class _LocalCluster(Cluster):
    """The cluster of a single-device run without Ray, in which every `Process` is the driver's own."""

    def __init__(self, node: Node, host: Host, timeout_s: float) -> None:
        self._new_process = partial(_LocalProcess, node, host, timeout_s)
        self.processes = [self._new_process()]

    def process_on(self, devices: Sequence[int], name: str = "the engine") -> Process:
        return self._new_process()

    def process_beside(self, device: int, name: str) -> Process:
        return self._new_process()

    async def end(self, processes: Sequence[Process]) -> None:
        for process in processes:
            assert isinstance(process, _LocalProcess)
            await process.end()
