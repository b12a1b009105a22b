"""The hybrid engine: it decides whether the trainer or the engines hold device memory, and syncs the weights."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

import numpy as np

from megarl.cluster.workers import WorkerGroup, cancel_all, counting_calls
from megarl.errors import RunError, Stopped, WorkerLostError
from megarl.hybrid_engine.replicas import Replicas
from megarl.hybrid_engine.sync import WeightSync
from megarl.learners.group import LearnerGroup
from megarl.learners.learner import Learner, OffloadPart
from megarl.rollout.engine import Engine
from megarl.rollout.requests import PartialCompletion, Request
from megarl.rollout.router import EnginesLostError
from megarl.sample import Sample
from megarl.trajectory import AllowedSets

_NOT_SERVING = "no engine replica is running; publish the weights first"


@contextlib.asynccontextmanager
async def swapped_in(model: LearnerGroup, *parts: OffloadPart) -> AsyncIterator[None]:
    """Load these parts of a model other than the actor for the block, and offload it afterwards.

    Any engine on its devices must have made room already.
    """
    await _restore(model, *parts)
    yield
    await offload_all(model)


async def offload_all(model: LearnerGroup) -> None:
    await _offload(model, "optimizer", "weights")


async def _offload(model: LearnerGroup, *parts: OffloadPart) -> None:
    for part in parts:
        await model.ranks.call(Learner.offload, part)


async def _restore(model: LearnerGroup, *parts: OffloadPart) -> None:
    if model.spec.offloaded:
        for part in parts:
            await model.ranks.call(Learner.restore, part)


class HybridEngine:
    """Alternates the actor and the inference engines, and publishes the actor's weights to them.

    In colocated placement they take turns on the same devices, and the trainer has them first.

    In split placement the engines go on generating until weights are published, and pause only for that.

    A replica that is lost drops out, and its replacement joins at a later publication. If none is left, the
    current weights are published again as soon as the trainer is not using them.
    """

    def __init__(self, actor: LearnerGroup, sync: WeightSync, replicas: Replicas, split: bool) -> None:
        self.actor, self.sync, self._replicas, self._split = actor, sync, replicas, split
        self.version = -1  # of the weights that the engines serve: the number of steps that have trained them
        self.metrics: dict[str, float] = {}  # of the latest publication
        self.probe: Request | None = None  # if set, each replica answers it at once with new weights
        self.carries_over = False  # colocated engines pause their answers when they make room, and go on afterwards
        # It may raise Stopped, while a publication waits for a new replica. That can outlast a job's last warning.
        self.raise_if_stopping: Callable[[], None] = lambda: None
        self._probed: list[PartialCompletion] = []
        self._actors_pool, self._reward_pool = asyncio.Lock(), asyncio.Lock()
        self._publishing = asyncio.Lock()
        self._serving = False  # the engines are meant to generate, and the actor's weights are those of `version`
        self._republishing: set[asyncio.Task[None]] = set()
        self._guest: LearnerGroup | None = None  # on the actor's devices. After an error it is still there
        self._guest_engines: HybridEngine | None = None
        replicas.on_none_left = self._republish_soon

    @property
    def engines(self) -> WorkerGroup[Engine]:
        """The replicas that are running now."""
        return self._replicas.members

    @contextlib.asynccontextmanager
    async def training(self) -> AsyncIterator[None]:
        """Give the trainer the devices. The block should end with `publish`, without which the engines stay asleep."""
        async with self._actors_pool:
            self._serving = False
            if not self._split:
                await self._replicas.call(Engine.sleep, self.carries_over)
            await _restore(self.actor, "weights", "optimizer")
            yield

    @contextlib.asynccontextmanager
    async def beside_generation(self) -> AsyncIterator[None]:
        """Give the trainer its own devices, in split placement, for passes that leave the weights as they are.

        A replacement for the last replica can get its weights only between such blocks.
        """
        assert self._split
        async with self._actors_pool:
            await _restore(self.actor, "weights", "optimizer")
            yield

    @contextlib.asynccontextmanager
    async def swap_in(self, model: LearnerGroup) -> AsyncIterator[None]:
        """Put a frozen model's weights on its devices for the block, making room if the engines are there."""
        async with self._room_for(model), swapped_in(model, "weights"):
            yield

    @contextlib.asynccontextmanager
    async def swap_in_engines(self, guest: "HybridEngine") -> AsyncIterator[None]:
        """Wake another model's engines, such as a judge's, for the block. They get their weights anew each time."""
        async with self._room_for(guest.actor):
            self._guest_engines = guest
            await _restore(guest.actor, "weights")
            await guest.publish()
            yield
            guest._serving = False
            await guest._replicas.call(Engine.sleep)
            self._guest_engines = None

    async def keep_serving(self) -> None:
        """Publish weights that never change, such as a judge's, unless every replica has them already."""
        async with self._actors_pool:
            if self.version < 0 or not self._replicas.complete:
                await _restore(self.actor, "weights")
                await self.publish()

    @contextlib.asynccontextmanager
    async def _room_for(self, model: LearnerGroup) -> AsyncIterator[None]:
        """Make room for another model for the block.

        Colocated engines release their KV cache and keep their weights.
        """
        if model.world is not self.actor.world:
            async with self._reward_pool:
                yield
            return
        async with self._actors_pool:
            serving, self._serving = self._serving, False  # after an error there would be no room to publish
            if not self._split:
                await self._replicas.call(Engine.release_kv_cache, self.carries_over)
            self._guest = model
            yield
            self._guest = None
            if not self._split:
                await self._replicas.call(Engine.wake)
            self._serving = serving

    async def probe_gap(self) -> float:
        """Return the worst replica's mean log-prob gap to the actor on the probe prompt.

        Call it inside `training`, before any update.
        """
        assert self.probe is not None
        samples = [Sample(self.probe.prompt, answer.tokens) for answer in self._probed]
        if self.probe.sampling.allowed_sets:
            sets = (AllowedSets.of(answer.allowed) for answer in self._probed)
            samples = [sample.with_fields(allowed=allowed) for sample, allowed in zip(samples, sets, strict=True)]
        log_probs = await self.actor.outputs(samples)
        gaps = [np.abs(ours - answer.log_probs).mean() for ours, answer in zip(log_probs, self._probed, strict=True)]
        return float(np.max(gaps))

    async def reclaim(self, *parts: OffloadPart) -> None:
        """Put the engines to sleep, abandoning what they generate, and these parts of the actor back on the devices.

        It also works after an error in any other method. Replicas that do not go to sleep promptly are killed.
        """
        await self._stand_down()
        if self._guest_engines is not None:
            await self._guest_engines._stand_down()
        if self._guest is not None:
            await offload_all(self._guest)
        self._guest = self._guest_engines = None
        await _restore(self.actor, *parts)

    async def close(self) -> None:
        """Stop replacing replicas, before the cluster ends their processes."""
        self._replicas.on_none_left = lambda: None
        await cancel_all(list(self._republishing))
        await self._replicas.close()

    async def publish(self, version: int | None = None) -> None:
        """Sync the actor's weights to the engines as `version`, by default the next, and wake them.

        It is all or nothing: a replica that misses any step refuses to generate.

        The others go on without a replica that is lost meanwhile. On return, at least one has the new weights.
        """
        async with self._publishing:
            await self._publish(self.version + 1 if version is None else version)

    async def _publish(self, version: int) -> None:
        self._serving = False
        start = time.perf_counter()
        with counting_calls() as calls:
            await _offload(self.actor, "optimizer")
            moved = await self._update_replicas(version)
            while not self.engines.workers:
                await _restore(self.actor, "weights")
                moved = await self._update_replicas(version)
        self.version, self._serving = version, True
        self.metrics = {
            "sync/bytes_moved": moved,
            "sync/bytes_minimum": self.sync.minimum_bytes,
            "sync/calls": calls.count,
            "timing_s/update_weights": time.perf_counter() - start,
        }
        self._replicas.open()

    async def _update_replicas(self, version: int) -> int:
        """Sync and wake every running replica. Return the bytes that crossed devices."""
        await self._admit_replacements()
        replicas = self._replicas
        moved = await self.sync.run(replicas, version)
        await _offload(self.actor, "weights")
        self._probed = await replicas.call(Engine.probe, self.probe) if self.probe else []
        await replicas.call(Engine.wake)
        return moved

    async def _admit_replacements(self) -> None:
        """Let replacements of lost replicas join.

        The actor is offloaded while one starts, since an engine sizes its cache by the memory that it finds free.
        """
        making_room = not self._split and not self._replicas.complete
        if making_room:
            await _offload(self.actor, "weights")
        await self._replicas.admit_replacements(self.raise_if_stopping)
        if making_room:
            await _restore(self.actor, "weights")

    def _republish_soon(self) -> None:
        task = asyncio.create_task(self._republish())
        self._republishing.add(task)
        task.add_done_callback(self._republishing.discard)

    async def _republish(self) -> None:
        """Publish the current weights again, for requests that are waiting with no replica left. They get any error."""
        async with self._actors_pool, self._publishing:
            if self._replicas.router.roster.replicas:  # a step's own publication came first
                return
            if not self._serving:
                self._replicas.refuse(RunError(_NOT_SERVING))
                return
            try:
                await _restore(self.actor, "weights")
                await self._publish(self.version)
            except Stopped:
                return  # the same stop cancels the requests
            except Exception as error:
                self._replicas.refuse(EnginesLostError(str(error)) if isinstance(error, WorkerLostError) else error)

    async def _stand_down(self) -> None:
        await cancel_all(list(self._republishing))
        self._serving = False
        self._replicas.refuse(RunError(_NOT_SERVING))
        await self._replicas.stand_down()
