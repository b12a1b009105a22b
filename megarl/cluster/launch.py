"""A run's processes: the driver's own for one device, and Ray actors for more or on a cluster."""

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
from megarl.config.schema import ClusterConfig


def ray_address(config: ClusterConfig) -> str | None:
    """Of the cluster to join, if there is one. `ray job submit` sets the variable."""
    address = config.address or os.environ.get("RAY_ADDRESS")
    return None if address == "local" else address or None


def find_devices(config: ClusterConfig) -> DeviceKind:
    """Resolve `cluster.device`, and refuse a request for more than exists."""
    if (address := ray_address(config)) is None:
        return find_local_devices(config)
    with joined_ray(address):
        from megarl.cluster.ray.inventory import check_inventory

        return check_inventory(config)


@contextlib.asynccontextmanager
async def open_cluster(config: ClusterConfig, kind: DeviceKind) -> AsyncIterator[Cluster]:
    """No process outlives the block."""
    address = ray_address(config)
    if address is None and config.devices == 1:
        with contextlib.closing(TemporaryFolder("megarl-")) as scratch:
            host = Host(worker_environment(kind, None, LOOPBACK))
            try:
                yield _LocalCluster(Node(0, LOOPBACK, scratch.path), host, config.timeout_s)
            finally:
                await host.clear()
        return
    with joined_ray(address) if address else private_ray(usable_cores(), config.devices * (kind == "cuda")):
        from megarl.cluster.ray.actors import open_ray_cluster

        async with open_ray_cluster(config, kind) as cluster:
            yield cluster


class _LocalProcess:
    """Some of the objects in the driver's own process. Calls run on its thread, so a breakpoint works anywhere."""

    def __init__(self, node: Node, host: Host, timeout_s: float) -> None:
        self.node, self._host, self.timeout_s = node, host, timeout_s
        self._keys: set[int] = set()

    async def request(self, method: str, *args: Any) -> Any:
        if method == "create":
            self._keys.add(args[0])
        return await getattr(self._host, method)(*args)

    async def end(self) -> None:
        """Close its objects, which kill their own child processes."""
        await self._host.clear(self._keys)


class _LocalCluster(Cluster):
    def __init__(self, node: Node, host: Host, timeout_s: float) -> None:
        self._new_process = partial(_LocalProcess, node, host, timeout_s)
        self.processes = [self._new_process()]

    def process_on(self, devices: Sequence[int]) -> Process:
        return self._new_process()

    def process_beside(self, device: int, name: str) -> Process:
        return self._new_process()

    async def end(self, processes: Sequence[Process]) -> None:
        for process in processes:
            assert isinstance(process, _LocalProcess)
            await process.end()
