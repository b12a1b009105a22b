"""The interface to a run's workers. Every training loop drives them through it, and so does `megarl.Session`."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any

from megarl.agents.episode_workers import EpisodeHosts, episode_devices
from megarl.agents.episodes import RunEpisode, open_episodes
from megarl.agents.single_turn import Episode
from megarl.algorithms.objectives import Objective
from megarl.cluster.launch import open_cluster
from megarl.cluster.workers import Cluster, together
from megarl.config.roles import ACTOR, REFERENCE, TEACHER, Role, teacher_for
from megarl.config.schema import Recipe
from megarl.data.images.processor import ImageProcessor
from megarl.hybrid_engine.engine import HybridEngine, swapped_in
from megarl.hybrid_engine.startup import Workers, start_learners, start_workers
from megarl.learners.group import LearnerGroup
from megarl.learners.head import Readout
from megarl.learners.learner import OffloadPart
from megarl.learners.metrics import LossTotals, UpdateRecord
from megarl.rollout.router import Router
from megarl.sample import Sample
from megarl.trainer.logs.metrics import Metrics
from megarl.trainer.preflight.job import SessionSpec
from megarl.trajectory import Floats, TeacherStates, Trajectory

TRAINING_SEEDS, VALIDATION_SEEDS = 0, 1  # two independent streams of seeds, which `run.seed` starts


class AsyncSession:
    """A run's models and engines. It knows nothing of data, rewards or the run folder.

    The first call to a model takes the devices from any engines that share them, and `update_weights` gives them back.
    Calls to different models may be made at once: models that share devices then take turns, in the order of the calls.
    """

    def __init__(
        self,
        recipe: Recipe,
        cluster: Cluster,
        learners: Mapping[Role, LearnerGroup],
        generating: tuple[Workers, RunEpisode] | None = None,
    ) -> None:
        """Wrap running workers. `generating`, if given, has the engines and the function that runs an episode."""
        self.recipe, self.cluster, self.learners = recipe, cluster, learners
        self.actor = learners[ACTOR]
        self._workers = generating[0] if generating else None
        self._run_episode = generating[1] if generating else None
        self._engines_are_current = False
        self._training: contextlib.AsyncExitStack | None = None  # set while the learners hold the devices
        self._beginning = asyncio.Lock()
        self._pools = defaultdict[int, asyncio.Lock](asyncio.Lock)
        self._heads_sent: set[Role] = set()  # the teachers whose heads the actor's ranks have

    @property
    def trained(self) -> list[LearnerGroup]:
        """The models that have an optimizer, the actor first."""
        return [group for group in self.learners.values() if not group.spec.frozen]

    @property
    def workers(self) -> Workers:
        """The engines, with their router and weight sync. Only a session that generates has them."""
        assert self._workers is not None
        return self._workers

    @property
    def hybrid_engine(self) -> HybridEngine | None:
        return self._workers.hybrid_engine if self._workers else None

    @property
    def routers(self) -> dict[str, Router]:
        """The router of each set of engines: the policy's under "engine", and a served judge's under "judge"."""
        served = {"engine": self._workers, "judge": self._workers and self._workers.judge}
        return {name: workers.router for name, workers in served.items() if workers}

    def has(self, role: Role) -> bool:
        """Return whether a model has this role. Under LoRA the reference is the actor with its adapter off."""
        return role in self.learners or (role is REFERENCE and self.recipe.needs_reference)

    async def generate(self, episode: Episode) -> Trajectory:
        """Run one episode, with the weights of the latest `update_weights`."""
        assert self._run_episode is not None
        return await self._run_episode(episode)

    async def outputs(self, role: Role, samples: Sequence[Sample]) -> list[Floats]:
        """Return a model's log-probs, or a critic's values, at each sample's trained tokens."""
        is_base_of_actor = role not in self.learners
        async with self.using(ACTOR if is_base_of_actor else role, "weights") as group:
            return await group.outputs(samples, adapted=not is_base_of_actor)

    async def readings(self, samples: Sequence[Sample], readout: Readout) -> list[Floats]:
        """Return the actor's [trained, outputs] for each sample: its log-probs, and then what `readout` asks for."""
        async with self.using(ACTOR, "weights") as group:
            return await group.readings(samples, readout)

    async def teacher_states(self, role: Role, samples: Sequence[Sample]) -> list[TeacherStates]:
        """Return handles on a teacher's last hidden states. The first call also gives the actor that teacher's head."""
        async with self.using(role, "weights") as group:
            if role not in self._heads_sent:
                await group.send_head_to(self.actor)
                self._heads_sent.add(role)
            return await group.hidden_states(samples)

    async def annotated(
        self, trajectories: Sequence[Trajectory], roles: Sequence[Role]
    ) -> tuple[list[Trajectory], Metrics]:
        """Return the trajectories with each role's log-probs, values or states filled in, and the roles' timings.

        A trajectory that has them already keeps them.
        """
        fields: dict[Trajectory, dict[str, Any]] = {trajectory: {} for trajectory in trajectories}
        timings = Metrics()

        async def compute(role: Role) -> None:
            lacking = [trajectory for trajectory in trajectories if self._lacks(trajectory, role)]
            async with self._pool_of(role):
                started = time.perf_counter()
                found = await self._fields_from(role, list(map(Sample.of, lacking))) if lacking else []
            for trajectory, added in zip(lacking, found, strict=True):
                fields[trajectory] |= added
            if role.timing:
                timings[role.timing] = timings.get(role.timing, 0.0) + time.perf_counter() - started

        await together(map(compute, roles))
        return [t.with_fields(**fields[t]) if fields[t] else t for t in trajectories], timings

    async def forward_backward(self, role: Role, samples: Sequence[Sample], objective: Objective) -> list[LossTotals]:
        """Add the gradient of the samples' weighted losses to the model's gradient since its last `optim_step`."""
        async with self._pool_of(role), self.using(role, "weights", "optimizer") as group:
            return await group.forward_backward(samples, objective)

    async def optim_step(self, role: Role, lr: float, scale: float) -> UpdateRecord:
        """Multiply the model's gradient by `scale`, and update its weights."""
        async with self.using(role, "weights", "optimizer") as group:
            return await group.optim_step(lr, scale)

    async def discard_gradient(self, role: Role) -> None:
        async with self.using(role, "weights", "optimizer") as group:
            await group.discard_gradient()

    async def train(
        self,
        role: Role,
        updates: Sequence[Sequence[Sample]],
        objective: Objective,
        lr: float,
        passes: int = 1,
        scale: float = 1.0,
    ) -> Metrics:
        """Do `forward_backward` and `optim_step` for each list of samples, `passes` times over.

        The first update also has the gradient of any earlier `forward_backward` calls.
        """
        async with self._pool_of(role), self.using(role, "weights", "optimizer") as group:
            return await group.train(updates, objective, lr, passes, scale)

    async def update_weights(self, version: int | None = None) -> None:
        """Sync the actor's weights to the engines, and give them the devices, unless they have both already.

        Sampled tokens are marked with the weights' `version`, which by default goes up by one.
        """
        try:
            if self.hybrid_engine and not self._engines_are_current:
                await self.hybrid_engine.publish(version)
                self._engines_are_current = True
        finally:
            await self.end_training()

    async def probe_metrics(self) -> Metrics:
        """In an asynchronous run, compare the engines' answers to the probe prompt with the actor, before its update.

        Stale samples cannot show whether the engines have the right weights, and the probe can.
        """
        if self.hybrid_engine is None or self.hybrid_engine.probe is None:
            return {}
        await self.begin_training()
        return {"sync/log_prob_gap": await self.hybrid_engine.probe_gap()}

    async def begin_training(self) -> None:
        """Put any engines that share the actor's devices to sleep, and bring the actor back from the host."""
        async with self._beginning:
            if self.hybrid_engine and self._training is None:
                self._engines_are_current = False
                training = contextlib.AsyncExitStack()
                await training.enter_async_context(self.hybrid_engine.training())
                self._training = training

    @contextlib.asynccontextmanager
    async def beside_generation(self) -> AsyncIterator[None]:
        """Let the block use the models while engines on other devices generate. It must not update any weights."""
        self._training = contextlib.AsyncExitStack()
        try:
            await self._training.enter_async_context(self.workers.hybrid_engine.beside_generation())
            yield
        finally:
            await self.end_training()

    @contextlib.asynccontextmanager
    async def between_generations(self) -> AsyncIterator[None]:
        """Let the block use the models for forward passes. The engines then go on with the weights that they had."""
        if self.recipe.cluster.placement == "split":
            async with self.beside_generation():
                yield
            return
        try:
            await self.begin_training()
            yield
            await self.update_weights(self.workers.hybrid_engine.version)
        finally:
            await self.end_training()

    async def end_training(self) -> None:
        """Release the devices that `begin_training` took, so that reward models and judges can use them again.

        `update_weights` calls this. A caller that fails before `update_weights` must call it itself.
        """
        training, self._training = self._training, None
        if training is not None:
            await training.aclose()

    async def reclaim(self, *parts: OffloadPart) -> None:
        """Stop generating for good, and put these parts of the actor on the devices. It works after an error too."""
        if self.hybrid_engine:
            await self.hybrid_engine.reclaim(*parts)

    @contextlib.asynccontextmanager
    async def using(self, role: Role, *parts: OffloadPart) -> AsyncIterator[LearnerGroup]:
        """Keep these parts of a model on its devices for the block. Any model but the actor is then offloaded."""
        await self.begin_training()
        async with on_devices(self.learners[role], *parts):
            yield self.learners[role]

    async def _fields_from(self, role: Role, samples: Sequence[Sample]) -> list[dict[str, Any]]:
        """Return the fields that a model adds to each sample's trajectory."""
        algorithm = self.recipe.algorithm
        if role.section == TEACHER.section and algorithm.distills_whole_vocabulary:
            return [{"teacher_states": states} for states in await self.teacher_states(role, samples)]
        if role is ACTOR and algorithm.advantage == "otb":
            tables = await self.readings(samples, Readout(squared_probs=True))
            return [{"old_log_probs": table[:, 0], "squared_probs": table[:, 1]} for table in tables]
        return [{str(role.column): values} for values in await self.outputs(role, samples)]

    def _lacks(self, trajectory: Trajectory, role: Role) -> bool:
        """Return whether a model has yet to read a trajectory. A teacher reads only those of its own data sources."""
        if getattr(trajectory, str(role.column)) is not None:
            return False
        if role.section == TEACHER.section:
            return not trajectory.teacher_states and teacher_for(self.recipe, trajectory.prompt.data_source) is role
        return True

    def _pool_of(self, role: Role) -> asyncio.Lock:
        """Return the lock that makes the models on this role's devices take turns."""
        return self._pools[id(self.learners.get(role, self.actor).world)]


def on_devices(group: LearnerGroup, *parts: OffloadPart) -> contextlib.AbstractAsyncContextManager[None]:
    """Return a context that swaps these parts of a model in for the block, while the learners hold the devices.

    For the actor it does nothing, since the actor stays on the devices for all that time.
    """
    return contextlib.nullcontext() if group.spec.role is ACTOR else swapped_in(group, *parts)


@contextlib.asynccontextmanager
async def open_session(spec: SessionSpec, notice: Callable[[str], None]) -> AsyncIterator[AsyncSession]:
    """Start the workers, and leave none running after the block. The engines have no weights until `update_weights`."""
    recipe, config = spec.recipe, spec.recipe.cluster
    async with _clearing_images(spec.actor.images), open_cluster(config, spec.actor.device) as cluster:
        if spec.engine is None:
            actor, others = await start_learners(cluster, spec.placement, spec.actor, spec.others)
            yield AsyncSession(recipe, cluster, {ACTOR: actor, **others})
            return
        bucket_mib = config.bucket_mib_on(spec.actor.device)
        workers = await start_workers(
            cluster, spec.placement, spec.actor, spec.engine, bucket_mib, spec.others, spec.judge, notice
        )
        hosts = EpisodeHosts(cluster, episode_devices(recipe, cluster), notice) if recipe.has_episode_workers else None
        async with contextlib.aclosing(workers), open_episodes(spec.agents, workers.router, hosts) as run_episode:
            yield AsyncSession(recipe, cluster, {ACTOR: workers.actor, **workers.others}, (workers, run_episode))


@contextlib.asynccontextmanager
async def _clearing_images(images: ImageProcessor | None) -> AsyncIterator[None]:
    """Delete the images that the session's episodes have made, after the block."""
    try:
        yield
    finally:
        if images:
            images.reader.store.clear()
