"""The driver's view of a model in training: it splits a batch over ranks, and merges their replies."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from megarl.algorithms.objectives import Objective
from megarl.cluster.object_store import ObjectReference
from megarl.cluster.workers import Worker, WorkerGroup
from megarl.data.batching import MicroBatch, one_by_one, split_batch
from megarl.learners.backends import build_learner
from megarl.learners.flops import update_flops
from megarl.learners.learner import Learner, LearnerSpec
from megarl.learners.tally import merged_metrics
from megarl.learners.world import World
from megarl.trajectory import Floats, Prompt, Trajectory
from megarl.weights.layouts.megatron import megatron_coordinates


class LearnerGroup:
    def __init__(
        self, spec: LearnerSpec, world: WorkerGroup[World], ranks: WorkerGroup[Learner], peak_flops: float, packs: bool
    ) -> None:
        self._packs = packs
        self.updates_begun = 0
        self.spec, self.world, self.ranks, self.peak_flops = spec, world, ranks, peak_flops
        devices, parallel = len(ranks.workers), spec.config.parallel
        self._places = [megatron_coordinates(rank, devices, parallel) for rank in range(devices)]
        # One rank of each data-parallel copy speaks for it.
        self._speakers = [
            rank for rank, at in enumerate(self._places) if (at.tp, at.cp, at.pp) == (0, 0, parallel.pp - 1)
        ]

    @classmethod
    async def start(cls, spec: LearnerSpec, world: WorkerGroup[World]) -> Self:
        ranks = await WorkerGroup.create(
            f"{spec.role} rank", world.processes, build_learner, [(spec, w) for w in world.workers]
        )
        peak, packs = await ranks.call(Learner.peak_flops), await ranks.call(Learner.packs_sequences)
        return cls(spec, world, ranks, sum(peak), all(packs))

    def residents(self) -> list[tuple[Worker[Learner], Worker[World]]]:
        """What each process holds, as arguments for an object that joins them there."""
        return list(zip(self.ranks.workers, self.world.workers, strict=True))

    async def outputs(self, batch: Sequence[Trajectory], adapted: bool = True) -> list[Floats]:
        """What the current weights make of each trajectory's sampled tokens: log-probs, or a critic's values."""
        method = Learner.outputs if adapted else Learner.base_outputs
        replies = await self.ranks.scatter(method, [(own,) for own in self._by_rank(self._split(batch))])
        found = {key: values for rank in self._speakers for key, values in replies[rank].items()}
        return [np.concatenate([found[t.group, t.sample, i] for i in range(len(t.restarts) + 1)]) for t in batch]

    async def with_old_log_probs(self, batch: Sequence[Trajectory]) -> list[Trajectory]:
        """Record the current log-probs, where none are recorded yet."""
        lacking = [trajectory for trajectory in batch if trajectory.old_log_probs is None]
        found = dict(zip(lacking, await self.outputs(lacking), strict=True)) if lacking else {}
        return [replace(t, old_log_probs=found[t]) if t in found else t for t in batch]

    async def train(
        self, updates: Sequence[Sequence[Trajectory]], objective: Objective, lr: float, passes: int = 1
    ) -> dict[str, float]:
        """One optimizer update for each list, `passes` times over."""
        started, role = time.perf_counter(), self.spec.role
        if "old_log_probs" in objective.fields:
            # The first update is on the weights that sampled, so its own pass gives them, unless it is to be repeated.
            first = 1 if passes == 1 else 0
            updates = [*updates[:first], *[await self.with_old_log_probs(later) for later in updates[first:]]]
        reports, flops = [], 0.0
        for shares in [self._split(update) for update in updates] * passes:
            self.updates_begun += 1
            replies = await self.ranks.scatter(Learner.update, [(own, objective, lr) for own in self._by_rank(shares)])
            reports.append([replies[rank] for rank in self._speakers])
            flops += sum(update_flops(self.spec.architecture, share, self.spec.trains_weights) for share in shares)
        seconds = time.perf_counter() - started
        speed = {f"timing_s/update_{role}": seconds, f"perf/mfu/{role}": flops / seconds / self.peak_flops}
        return merged_metrics(role, reports) | {f"{role}/lr": lr} | speed

    async def unchanged_since(self, updates_begun: int) -> bool:
        """Whether the weights are as they were at that count. It raises if any rank is lost."""
        stepped = any(await self.ranks.call(Learner.last_update_stepped))
        return self.updates_begun == updates_begun or (self.updates_begun == updates_begun + 1 and not stepped)

    def _split(self, batch: Sequence[Trajectory]) -> list[list[MicroBatch]]:
        cap, parallel = self.spec.config.max_tokens_per_microbatch, self.spec.config.parallel
        lean, wave = _for_learners(batch, self.spec.role), parallel.pp if parallel.vpp > 1 else 1
        if not self._packs:
            return one_by_one(lean, len(self._speakers))
        return split_batch(lean, len(self._speakers), cap, parallel.row_multiple, wave)

    def _by_rank(self, shares: list[list[MicroBatch]]) -> list[Any]:
        """A share that several ranks need is serialised once."""
        sent = shares if len(shares) == len(self._places) else [ObjectReference(share) for share in shares]
        return [sent[at.dp] for at in self._places]


def _for_learners(batch: Sequence[Trajectory], role: str) -> list[Trajectory]:
    """Without their rows, transcripts and versions. The engine's routes are the actor's alone."""
    prompts = {id(t.prompt): t.prompt.tokens for t in batch}
    bare = {key: Prompt(tokens) for key, tokens in prompts.items()}
    unused: dict[str, Any] = {"messages": [], "answer": None, "versions": np.empty(0, np.int32)}
    unused |= {} if role == "actor" else {"routes": ()}
    return [t.with_fields(prompt=bare[id(t.prompt)], **unused) for t in batch]
