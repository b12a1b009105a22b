"""Measure what a weight sync costs the driver, with 512 ranks that hold no model.

    python benchmarks/sync_driver.py

The driver's code is the real `HybridEngine.publish`, and every call goes through Ray. One machine has no room for 512
processes, so each process holds 32 of the ranks. That changes nothing for the driver, which still calls each rank.
"""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from sync_plan import sync_spec_of

from megarl.cluster.launch import open_cluster
from megarl.cluster.replaceable import Replaceable
from megarl.cluster.workers import Cluster, Process, Worker, WorkerGroup, together
from megarl.config.cluster import ClusterConfig
from megarl.config.loading import load_recipe
from megarl.trajectory import Sampling
from megarl.weights.files.folder import ModelFolder

_PROCESSES, _REPEATS = 16, 5
_SPLIT = ["cluster={nodes: 64, placement: split}", "rollout.devices=448"]
CASES = {"671B on 512": ("deepseek_v3_671b", []), "70B, split 64 to 448": ("llama3_70b", _SPLIT)}


class Rank:
    """Stands in the place of a learner, a sender or an engine, and answers every call at once."""

    sent_bytes, stall = 0, ""

    def send(self, *_: Any) -> "Rank":
        return self

    def _nothing(self, *_: Any) -> None:
        pass

    offload = restore = update = wake = _nothing


async def _ranks(cluster: Cluster, count: int) -> Any:
    return await WorkerGroup.create(
        "rank", [cluster.processes[n % _PROCESSES] for n in range(count)], Rank, [()] * count
    )


async def _engine(processes: Sequence[Process]) -> Worker[Any]:
    return await Worker.create("engine", processes[0], Rank)


async def measure(cluster: Cluster, title: str) -> None:
    from megarl.hybrid_engine.engine import HybridEngine
    from megarl.hybrid_engine.replicas import Replicas
    from megarl.hybrid_engine.sync import WeightSync
    from megarl.learners.group import LearnerGroup
    from megarl.learners.learner import LearnerSpec

    recipe = load_recipe(*CASES[title])
    spec, split = sync_spec_of(recipe), recipe.cluster.placement == "split"
    folder, sampling = ModelFolder(Path(), spec.model, {}, {}), Sampling(1.0, 1, ())
    ranks = await _ranks(cluster, len(spec.placement.of("actor")))
    actor = LearnerGroup(LearnerSpec(folder, recipe.actor, "bfloat16", "cuda", sampling), ranks, ranks, 1.0, packs=True)
    hosts = [[cluster.processes[seats[0] % _PROCESSES]] for seats in spec.replicas]
    places = [Replaceable("engine", cluster, partial(list, host), _engine, print) for host in hosts]
    await together(place.start() for place in places)
    sync = WeightSync(await _ranks(cluster, len(spec.members)), spec.replicas, 0)
    hybrid = HybridEngine(actor, sync, Replicas(places, False, not split, None, print), split)
    waited, worked = [], []
    for _ in range(_REPEATS):
        begun = time.process_time()
        await hybrid.publish()
        worked.append(time.process_time() - begun)
        waited.append(hybrid.metrics["timing_s/update_weights"])
    print(f"{title:<22} {hybrid.metrics['sync/calls']:>6.0f} {median(waited):>9.2f} {median(worked):>18.2f}")


async def main() -> None:
    async with open_cluster(ClusterConfig(devices_per_node=_PROCESSES), "cpu") as cluster:
        print(f"{'':<22} {'calls':>6} {'seconds':>9} {'of the driver CPU':>18}")
        for title in CASES:
            await measure(cluster, title)


if __name__ == "__main__":
    asyncio.run(main())
