"""A run's processes: the driver's own for one device, and Ray actors for more."""

import contextlib
import tempfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

from megarl.cluster.devices import DeviceKind, worker_environment
from megarl.cluster.host import Host
from megarl.cluster.workers import Cluster, Process
from megarl.config.schema import ClusterConfig


@contextlib.asynccontextmanager
async def open_cluster(config: ClusterConfig, kind: DeviceKind) -> AsyncIterator[Cluster]:
    """No process outlives the block."""
    environment = worker_environment(kind, config.devices)
    with tempfile.TemporaryDirectory(prefix="megarl-", ignore_cleanup_errors=True) as scratch:
        if config.devices == 1:
            host = Host(environment)
            try:
                yield _LocalCluster(Path(scratch), host, config.timeout_s)
            finally:
                await host.clear()
        else:
            from megarl.cluster.ray_cluster import open_ray_cluster

            async with open_ray_cluster(config, kind, environment, Path(scratch)) as cluster:
                yield cluster


class _LocalCluster(Cluster):
    """Calls run on the driver's own thread, so a breakpoint works anywhere."""

    def __init__(self, scratch: Path, host: Host, timeout_s: float) -> None:
        self.scratch, self._host, self.timeout_s = scratch, host, timeout_s
        self.processes = [self]

    def process_on(self, devices: Sequence[int]) -> Process:
        return self

    async def request(self, method: str, *args: Any) -> Any:
        return await getattr(self._host, method)(*args)
