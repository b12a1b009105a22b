"""The one owner of device memory, and the only path by which weights reach the engines."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from megarl.cluster.workers import WorkerGroup
from megarl.hybrid_engine.sender import Sender
from megarl.rollout.engine import Engine
from megarl.training.group import LearnerGroup
from megarl.training.learner import Learner, Part


@dataclass(frozen=True)
class HybridOptions:
    rounds: int
    minimum_bytes: int
    split: bool


@contextlib.asynccontextmanager
async def turn(role: LearnerGroup, *parts: Part) -> AsyncIterator[None]:
    """Puts these parts of any model but the actor on the devices. Any engine there must have made room."""
    await _restore(role, *parts)
    yield
    await park(role)


async def park(role: LearnerGroup) -> None:
    await _offload(role, "optimizer", "weights")


async def _offload(role: LearnerGroup, *parts: Part) -> None:
    if role.spec.offloads:
        for part in parts:
            await role.ranks.call(Learner.offload, part)
    else:
        await role.ranks.call(Learner.release_cached_memory)


async def _restore(role: LearnerGroup, *parts: Part) -> None:
    if role.spec.offloads:
        for part in parts:
            await role.ranks.call(Learner.restore, part)


class HybridEngine:
    """Colocated, the trainer and the engines take turns on the same devices, and at first the trainer has them.

    Split, the engines go on generating until weights are published, and pause only for that.
    """

    def __init__(
        self,
        actor: LearnerGroup,
        senders: WorkerGroup[Sender],
        engines: WorkerGroup[Engine],
        options: HybridOptions,
    ) -> None:
        self.actor, self.senders, self.engines, self.options = actor, senders, engines, options
        self.version = -1  # of the weights that the engines serve: the number of steps that have trained them
        self.metrics: dict[str, float] = {}  # of the latest publication
        self._actors_pool, self._reward_pool = asyncio.Lock(), asyncio.Lock()

    @contextlib.asynccontextmanager
    async def training(self) -> AsyncIterator[None]:
        """The trainer holds the devices inside the block, and its weights are published if the block succeeds."""
        async with self._actors_pool:
            if not self.options.split:
                await self.engines.call(Engine.sleep)
            await _restore(self.actor, "weights", "optimizer")
            yield
            await self.publish()

    @contextlib.asynccontextmanager
    async def lend(self, role: LearnerGroup) -> AsyncIterator[None]:
        """A frozen model's turn. On the engines' devices it takes the KV cache's place, and they keep their weights."""
        beside_actor = role.world is self.actor.world
        dozing = beside_actor and not self.options.split
        async with self._actors_pool if beside_actor else self._reward_pool:
            if dozing:
                await self.engines.call(Engine.doze)
            async with turn(role, "weights"):
                yield
            if dozing:
                await self.engines.call(Engine.wake)

    async def reclaim(self, *parts: Part) -> None:
        """Put the engines to sleep, abandoning what they generate, and these parts of the actor back on the devices."""
        await self.engines.call(Engine.sleep)
        await _restore(self.actor, *parts)

    async def publish(self, version: int | None = None) -> None:
        """All or nothing: if any step fails, the engines refuse to generate. By default it is the next version."""
        start, version, moved = time.perf_counter(), self.version + 1 if version is None else version, 0
        await _offload(self.actor, "optimizer")
        await self.engines.call(Engine.begin_update, version)
        for index in range(self.options.rounds):
            moved += sum(await self.senders.call(Sender.send_round, version, index))
            await self.engines.call(Engine.load_round, index)
        await self.engines.call(Engine.finish_update)
        await _offload(self.actor, "weights")
        await self.engines.call(Engine.wake)
        self.version = version
        self.metrics = {
            "sync/bytes_moved": moved,
            "sync/bytes_minimum": self.options.minimum_bytes,
            "timing_s/update_weights": time.perf_counter() - start,
        }
