"""Measure the driver's time to prepare a step and hand it to 64 data-parallel ranks, with and without routing replay.

The ranks are Ray processes that receive their micro-batches and count the rows; they hold no model. They also make the
routes, as engines would. Those are 2 bytes a token here, where DeepSeek-V3's are 464: the driver never opens them.

    python benchmarks/dispatch.py
"""

import asyncio
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from megarl.cluster.launch import open_cluster
from megarl.cluster.object_store import ObjectReference
from megarl.cluster.workers import WorkerGroup
from megarl.config.cluster import ClusterConfig
from megarl.config.loading import load_recipe
from megarl.data.batching import MicroBatch
from megarl.data.prefixes import count_rows
from megarl.planner.models import recipe_models
from megarl.trajectory import Choices, Prompt, Routes, Sampling, Trajectory
from megarl.weights.files.folder import ModelFolder

RANKS, TOKENS, GROUP, SIZES = 64, 4096, 16, (4096, 8192, 16384)
REPEATS = 3  # the median is reported


class Rank:
    def routes(self, groups: int) -> list[ObjectReference[Choices]]:
        return [ObjectReference(np.zeros((GROUP * TOKENS, 1, 2), np.uint8)) for _ in range(groups)]

    def forward_backward(self, micro_batches: list[MicroBatch], *_: Any) -> SimpleNamespace:
        self._rows = sum(map(count_rows, micro_batches))
        return SimpleNamespace(tokens=1, rows=self._rows, flops=0, weighted={}, sums={}, maxima={}, failure="")

    def optim_step(self, *_: Any) -> SimpleNamespace:
        return SimpleNamespace(grad_norm=0.0, model_metrics={})

    def rows(self) -> int:
        return self._rows


def scored_batch(size: int) -> list[Trajectory]:
    random, batch = np.random.default_rng(0), []
    for group in range(size // GROUP):
        prompt = Prompt(random.integers(100_000, size=random.integers(128, 1024), dtype=np.int32))
        length = TOKENS - len(prompt.tokens)
        for sample in range(GROUP):
            response, log_probs = random.integers(100_000, size=length, dtype=np.int32), -random.random(length, "f")
            fields = response, np.ones(length, bool), log_probs, np.ones(length, np.int32)
            batch.append(Trajectory(prompt, group, sample, *fields, "length", reward=random.random()))
    return batch


async def main() -> None:
    from megarl.algorithms.algorithm import Algorithm
    from megarl.learners.group import LearnerGroup
    from megarl.learners.learner import LearnerSpec

    recipe = load_recipe("deepseek_v3_671b", ["actor.parallel={tp: 1, pp: 1}", "actor.max_tokens_per_microbatch=16384"])
    folder, algorithm = ModelFolder(Path(), recipe_models(recipe)["actor"], {}, {}), Algorithm(recipe.algorithm, TOKENS)
    spec = LearnerSpec(folder, recipe.actor, "bfloat16", "cpu", Sampling(1.0, TOKENS, ()))
    objective: Any = SimpleNamespace(columns=algorithm.objective.columns)  # the real one would import torch
    async with open_cluster(ClusterConfig(devices_per_node=RANKS), "cpu") as cluster:
        ranks: Any = await WorkerGroup.create("rank", cluster.processes, Rank, [()] * RANKS)
        actor = LearnerGroup(spec, ranks, ranks, peak_flops=1.0, packs=True)
        await actor.train(algorithm.updates(algorithm.with_advantages(scored_batch(SIZES[-1])), 1), objective, 0.0)
        print("trajectories  routes  seconds  the driver's CPU seconds  heaviest rank / lightest")
        for size, replaying in ((size, replaying) for replaying in (False, True) for size in SIZES):
            batch = scored_batch(size)
            if replaying:
                references = [
                    reference for made in await ranks.call(Rank.routes, size // GROUP // RANKS) for reference in made
                ]
                spans = ((references[t.group], t.sample * TOKENS, (t.sample + 1) * TOKENS - 1) for t in batch)
                batch = [replace(t, routes=(Routes((span,), b"alike"),)) for t, span in zip(batch, spans, strict=True)]
            times = []
            for _ in range(REPEATS):
                started = time.perf_counter(), time.process_time()
                await actor.train(algorithm.updates(algorithm.with_advantages(batch), 1), objective, 0.0)
                times.append((time.perf_counter() - started[0], time.process_time() - started[1]))
            (seconds, cpu), loads = np.median(times, axis=0), await ranks.call(Rank.rows)
            print(f"{size:>12}  {replaying!s:>6}  {seconds:>7.2f}  {cpu:>24.2f}  {max(loads) / min(loads):>24.4f}")


if __name__ == "__main__":
    asyncio.run(main())
