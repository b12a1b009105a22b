"""Replacing one worker: the old one goes first, and a worker that keeps being lost is given up."""

import pytest

from megarl.cluster.launch import open_cluster
from megarl.cluster.replaceable import Replaceable
from megarl.cluster.workers import Worker
from megarl.config.cluster import ClusterConfig
from megarl.errors import WorkerLostError


class Logged:
    def __init__(self, events, failures):
        if failures:
            raise failures.pop()
        self.events = events
        events.append("started")

    def close(self):
        self.events.append("closed")


@pytest.fixture
async def rig():
    events, failures = [], []
    async with open_cluster(ClusterConfig(), "cpu") as cluster:
        place = Replaceable(
            "worker",
            cluster,
            lambda: [cluster.process_beside(0, "worker")],
            lambda processes: Worker.create("worker", processes[0], Logged, events, failures),
            lambda notice: None,
        )
        await place.start()
        yield place, events, failures


async def test_a_worker_is_replaced_any_number_of_times_if_it_works_in_between(rig):
    place, events, _ = rig
    for _ in range(6):
        place.lose("it died")
        await place.replace()
        place.mark_healthy()
    assert events == ["started", *["closed", "started"] * 6]


async def test_a_worker_whose_replacements_never_start_is_given_up(rig):
    place, _, failures = rig
    failures += [MemoryError("no room")] * 5
    place.lose("it died")
    with pytest.raises(WorkerLostError, match=r"(?s)worker was lost 4 times in a row.*no room"):
        await place.replace()
    assert len(failures) == 2
