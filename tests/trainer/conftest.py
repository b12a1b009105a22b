import contextlib

import pytest

from rigs import cleared


@pytest.fixture
def on_the_shared_ray(ray_cluster, monkeypatch):
    @contextlib.asynccontextmanager
    async def shared(config, kind):
        known = len(ray_cluster._auxiliary)
        async with cleared(processes := list(ray_cluster.processes[: config.devices])):
            try:
                yield ray_cluster
            finally:
                processes += ray_cluster._auxiliary[known:]

    monkeypatch.setattr("megarl.trainer.session.open_cluster", shared)
