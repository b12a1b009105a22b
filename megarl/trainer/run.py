"""Reinforcement learning as a whole run: start the workers, train, and leave nothing running."""

import contextlib
from collections.abc import AsyncIterator

from megarl.cluster.launch import open_cluster
from megarl.hybrid_engine.startup import Colocated, start_colocated
from megarl.rewards.pool import RewardPool
from megarl.rollout.backends import ENGINES
from megarl.trainer.changes import describe_experiment
from megarl.trainer.course import Batch, Course, Devices
from megarl.trainer.experience import Experience
from megarl.trainer.learning import Learning
from megarl.trainer.manifest import RunState
from megarl.trainer.metrics import Metrics, batch_metrics, validation_metrics
from megarl.trainer.preflight import Job
from megarl.trainer.progress import Progress
from megarl.trainer.replay import run_replay
from megarl.trainer.rollout_files import save_rollouts
from megarl.trainer.run_folder import RunFolder, open_run_folder
from megarl.trainer.scoring import Scoring
from megarl.trainer.stopping import Stop
from megarl.trainer.supervisor import Supervisor


async def run_job(job: Job, progress: Progress, stop: Stop | None = None) -> None:
    """Starts or resumes the run in `run.dir`. Raises Stopped, with a checkpoint saved, if `stop` is requested."""
    if job.recipe.run.replay is not None:
        await run_replay(job, progress, stop or Stop())
        return
    recipe, rewards = job.recipe, RewardPool(job.recipe.reward)

    @contextlib.asynccontextmanager
    async def start(resuming: bool) -> AsyncIterator[Course]:
        async with _workers(job.resuming() if resuming else job, rewards, progress) as (parts, experience):
            yield _Reinforcement(job, parts, experience, folder)

    async with rewards.running():
        experiment = describe_experiment("train", recipe, job.steps, job.actor.model, job.train)
        with open_run_folder(recipe, job.tokenizer, progress.notice) as folder:
            progress.notice(describe(job))
            await Supervisor(recipe, experiment, start, folder, progress, stop or Stop()).run()


class _Reinforcement:
    def __init__(self, job: Job, parts: Colocated, experience: Experience, folder: RunFolder) -> None:
        self._job, self._experience, self._folder = job, experience, folder
        self._learning = Learning(job.recipe, job.steps, parts.actor, parts.others)
        self.devices: Devices = parts.hybrid_engine
        self.trained = self._learning.trained

    async def batches(self, after: RunState) -> AsyncIterator[Batch]:
        async for batch in self._experience.batches(after.step, after.prompts_drawn):
            # Before training, so that a step that crashes leaves its input behind.
            self._folder.log_samples("train", batch.step, batch.trajectories)
            if self._job.recipe.run.save_rollouts:
                save_rollouts(self._folder.path / "rollouts", batch.step, batch.trajectories)
            yield batch

    async def learn(self, batch: Batch, state: RunState) -> tuple[Metrics, RunState]:
        learned, state = await self._learning.step(batch.step, batch.trajectories, state)
        generation = {
            "training/prompts_drawn": len({trajectory.group for trajectory in batch.sampled}),
            "timing_s/gen": batch.generated - batch.started,
        }
        return batch_metrics(batch.sampled) | learned | generation, state

    async def validate(self, step: int) -> Metrics:
        if not self._job.val:
            return {}
        trajectories = await self._experience.validation()
        self._folder.log_samples("val", step, trajectories)
        return validation_metrics(trajectories, self._job.recipe.rollout.val.samples_per_prompt)


@contextlib.asynccontextmanager
async def started(job: Job, progress: Progress, heading: str) -> AsyncIterator[tuple[RunFolder, Colocated, Experience]]:
    """Everything running from `model.path`, with no weights published yet. A loop of one's own begins here."""
    rewards = RewardPool(job.recipe.reward)
    async with rewards.running():
        with open_run_folder(job.recipe, job.tokenizer, progress.notice) as folder:
            progress.notice(heading)
            progress.phase("starting workers")
            async with _workers(job, rewards, progress) as (parts, experience):
                folder.continue_from(0)
                yield folder, parts, experience


@contextlib.asynccontextmanager
async def _workers(job: Job, rewards: RewardPool, progress: Progress) -> AsyncIterator[tuple[Colocated, Experience]]:
    config, backend = job.recipe.cluster, ENGINES[job.engine_name]
    async with open_cluster(config, job.actor.device) as cluster:
        parts = await start_colocated(cluster, config, job.actor, backend, job.engine, job.others)
        yield parts, Experience(job, parts.router, Scoring(job, rewards, parts, progress.notice), progress)


def describe(job: Job) -> str:
    recipe = job.recipe
    run, parallel, devices = recipe.run, recipe.actor.parallel, recipe.cluster.devices
    samples = run.prompts_per_step * recipe.rollout.samples_per_prompt
    rows = {
        "model": f"{recipe.model.path} ({job.engine.architecture.family}, {job.actor.dtype})"
        + "".join(f", with a {other.role} model" for other in job.others),
        "devices": f"{devices} x {job.actor.device}: Megatron at tp={parallel.tp} pp={parallel.pp} dp={recipe.dp}, "
        f"{job.engine_name} at tp={recipe.rollout.tp} with {devices // recipe.rollout.tp} replica(s)",
        "data": f"{len(job.train)} training and {len(job.val)} validation prompts",
        "steps": f"{job.steps} of {recipe.algorithm.name}: {run.prompts_per_step} prompts x "
        f"{recipe.rollout.samples_per_prompt} = {samples} samples, {samples // run.updates_per_step} per update",
        "folder": run.dir,
    }
    return "\n".join(f"{name:<8} {text}" for name, text in rows.items())
