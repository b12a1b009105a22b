"""The one owner of device memory, and the only path by which weights reach the engines."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

import numpy as np

from megarl.cluster.workers import WorkerGroup, together
from megarl.hybrid_engine.sender import Sender
from megarl.rollout.engine import Engine
from megarl.rollout.requests import Request, Stretch
from megarl.training.group import LearnerGroup
from megarl.training.learner import Learner, Part
from megarl.trajectory import Prompt, as_if_sampled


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
    for part in parts:
        await role.ranks.call(Learner.offload, part)


async def _restore(role: LearnerGroup, *parts: Part) -> None:
    if role.spec.offloaded:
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
        self.probe: Request | None = None  # in split placement: what each replica answers at once with new weights
        self._probed: list[Stretch] = []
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
        """A frozen model's turn."""
        async with self._room_for(role), turn(role, "weights"):
            yield

    @contextlib.asynccontextmanager
    async def lend_to_engines(self, guest: "HybridEngine") -> AsyncIterator[None]:
        """The turn of another model's engines, such as a judge's. They get their weights anew, and sleep afterwards."""
        async with self._room_for(guest.actor):
            await _restore(guest.actor, "weights")
            await guest.publish()
            yield
            await guest.engines.call(Engine.sleep)

    @contextlib.asynccontextmanager
    async def _room_for(self, role: LearnerGroup) -> AsyncIterator[None]:
        """On the engines' devices a guest takes the KV cache's place, and they keep their weights."""
        beside_actor = role.world is self.actor.world
        dozing = beside_actor and not self.options.split
        async with self._actors_pool if beside_actor else self._reward_pool:
            if dozing:
                await self.engines.call(Engine.doze)
            yield
            if dozing:
                await self.engines.call(Engine.wake)

    async def probe_gap(self) -> float:
        """The worst replica's mean log-prob gap to the actor on the probe. Ask in `training`, before any update."""
        assert self.probe is not None
        prompt, tokens = Prompt(self.probe.prompt), [np.array(stretch.tokens, np.int32) for stretch in self._probed]
        found = await self.actor.outputs([as_if_sampled(prompt, own, sample=i) for i, own in enumerate(tokens)])
        return float(
            np.max([np.abs(own - said.log_probs).mean() for own, said in zip(found, self._probed, strict=True)])
        )

    async def reclaim(self, *parts: Part) -> None:
        """Put the engines to sleep, abandoning what they generate, and these parts of the actor back on the devices."""
        await self.engines.call(Engine.sleep)
        await _restore(self.actor, *parts)

    async def publish(self, version: int | None = None) -> None:
        """All or nothing: if any step fails, the engines refuse to generate. By default it is the next version."""
        start, version = time.perf_counter(), self.version + 1 if version is None else version
        await _offload(self.actor, "optimizer")
        await self.engines.call(Engine.begin_update, version)
        moved = await self._transfer(version)
        await self.engines.call(Engine.finish_update)
        self._probed = await self.engines.call(Engine.probe, self.probe) if self.probe else []
        await _offload(self.actor, "weights")
        await self.engines.call(Engine.wake)
        self.version = version
        self.metrics = {
            "sync/bytes_moved": moved,
            "sync/bytes_minimum": self.options.minimum_bytes,
            "timing_s/update_weights": time.perf_counter() - start,
        }

    async def _transfer(self, version: int) -> int:
        """The engines copy each round while the next one travels. Returns the bytes that crossed devices."""
        moved, last = sum(await self.senders.call(Sender.send_round, version, 0)), self.options.rounds - 1
        for index in range(last):
            loading = self.engines.call(Engine.load_round, index)
            _, sent = await together([loading, self.senders.call(Sender.send_round, version, index + 1)])
            moved += sum(sent)
        await self.engines.call(Engine.load_round, last)
        return moved
