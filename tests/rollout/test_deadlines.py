"""An engine is lost when it stops making tokens, and not because its queue is long."""

import asyncio

import pytest

from megarl.cluster.launch import open_cluster
from megarl.cluster.workers import WorkerGroup, queueing
from megarl.config.cluster import ClusterConfig
from megarl.errors import WorkerLostError


class Counter:
    def __init__(self):
        self.done = 0

    def progress(self):
        return self.done

    @queueing
    async def count(self, steps, then_stall):
        for _ in range(steps):
            await asyncio.sleep(0.02)
            self.done += 1
        if then_stall:
            await asyncio.Event().wait()
        return self.done


async def test_a_call_may_outlast_the_deadline_for_as_long_as_its_worker_gets_on():
    async with open_cluster(ClusterConfig(timeout_s=0.3), "cpu") as cluster:
        group = await WorkerGroup.create("counter", cluster.processes, Counter, [()])
        assert await group.call(Counter.count, 50, False) == [50]
        with pytest.raises(WorkerLostError, match=r"counter 0 made no progress in count for cluster\.timeout_s=0\.3"):
            await group.call(Counter.count, 30, True)
        assert await group.call(Counter.progress) == [80]
