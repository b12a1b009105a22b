"""Reinforcement learning as a whole run: start the workers, train, and leave nothing running."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace

from megarl.agents.episode_workers import EpisodeHosts
from megarl.agents.episodes import open_episodes
from megarl.cluster.launch import open_cluster
from megarl.hybrid_engine.startup import Parts, start_parts
from megarl.rollout.requests import Request
from megarl.trainer.checkpoints.changes import describe_experiment
from megarl.trainer.checkpoints.manifest import RunState
from megarl.trainer.logs.metrics import Metrics, batch_metrics, staleness_metrics, validation_metrics
from megarl.trainer.logs.rollouts import save_rollouts
from megarl.trainer.logs.run_folder import RunFolder, open_run_folder
from megarl.trainer.loops.experience import Experience
from megarl.trainer.loops.interface import Batch, Course, Devices
from megarl.trainer.loops.learning import Learning
from megarl.trainer.loops.scoring import RuleScoring, Scoring, open_rule_scoring
from megarl.trainer.preflight.job import Job
from megarl.trainer.preflight.summary import describe
from megarl.trainer.progress import Progress
from megarl.trainer.stopping import Stop
from megarl.trainer.supervisor import Supervisor

_PROBE_TOKENS = 8


async def run_rl(job: Job, progress: Progress, stop: Stop) -> None:
    """Starts or resumes the run in `run.dir`. Raises Stopped, with a checkpoint saved, if `stop` is requested."""
    recipe = job.recipe

    @contextlib.asynccontextmanager
    async def start(resuming: bool) -> AsyncIterator[Course]:
        async with _workers(job.resuming() if resuming else job, rewards, progress) as (parts, experience):
            parts.hybrid_engine.raise_if_stopping = stop.raise_if_due
            yield _Reinforcement(job, parts, experience, folder)

    async with open_rule_scoring(job, progress.notice) as rewards:
        experiment = describe_experiment("train", recipe, job.steps, (job.actor, *job.others), job.train.digests)
        with open_run_folder(recipe, job.tokenizer, progress.notice) as folder:
            progress.notice(describe(job))
            await Supervisor(recipe, experiment, start, folder, progress, stop).run()


class _Reinforcement:
    def __init__(self, job: Job, parts: Parts, experience: Experience, folder: RunFolder) -> None:
        self._job, self._experience, self._folder = job, experience, folder
        self._learning = Learning(job.recipe, job.steps, parts.actor, parts.others)
        self.devices: Devices = parts.hybrid_engine
        self.trained, self._hybrid = self._learning.trained, parts.hybrid_engine
        served = {"engine": parts, "judge": parts.judge}
        self.engines = {role: own.router for role, own in served.items() if own is not None}
        if job.recipe.run.max_staleness:  # stale samples cannot show whether the engines have the right weights
            shortest, sampling = min(job.train.probe_prompts, key=lambda prompt: len(prompt.tokens)), job.actor.sampling
            brief = replace(sampling, max_tokens=min(sampling.max_tokens, _PROBE_TOKENS), stop_tokens=())
            self._hybrid.probe = Request(shortest.tokens, brief, job.recipe.run.seed, group=0)

    async def batches(self, after: RunState) -> AsyncGenerator[Batch, None]:
        async with contextlib.aclosing(self._experience.batches(after)) as batches:
            async for batch in batches:
                # Before training, so that a step that crashes leaves its input behind.
                self._folder.log_samples("train", batch.step, batch.trajectories)
                if self._job.recipe.run.save_rollouts:
                    save_rollouts(self._folder.path / "rollouts", batch.step, batch.trajectories)
                yield batch

    async def learn(self, batch: Batch, state: RunState) -> tuple[Metrics, RunState]:
        generation = {
            "training/prompts_drawn": len({trajectory.group for trajectory in batch.sampled}),
            "timing_s/gen": batch.generated - batch.started,
        }
        if self._job.recipe.run.max_staleness:
            generation |= staleness_metrics(batch.trajectories, batch.step - 1)
            generation["sync/log_prob_gap"] = await self._hybrid.probe_gap()
        learned, state = await self._learning.step(batch.step, batch.trajectories, state)
        return batch_metrics(batch.sampled) | learned | generation, state

    async def validate(self, step: int) -> Metrics:
        if not self._job.val:
            return {}
        trajectories = await self._experience.validation()
        self._folder.log_samples("val", step, trajectories)
        return validation_metrics(trajectories, self._job.recipe.rollout.val.samples_per_prompt)


@contextlib.asynccontextmanager
async def started(job: Job, progress: Progress, heading: str) -> AsyncIterator[tuple[RunFolder, Parts, Experience]]:
    """Everything running from `model.path`, with no weights published yet. A loop of one's own begins here."""
    async with open_rule_scoring(job, progress.notice) as rewards:
        with open_run_folder(job.recipe, job.tokenizer, progress.notice) as folder:
            progress.notice(heading)
            progress.phase("starting workers")
            async with _workers(job, rewards, progress) as (parts, experience):
                folder.continue_from(0)
                yield folder, parts, experience


@contextlib.asynccontextmanager
async def _workers(job: Job, rewards: RuleScoring, progress: Progress) -> AsyncIterator[tuple[Parts, Experience]]:
    config = job.recipe.cluster
    async with open_cluster(config, job.actor.device) as cluster:
        judge = job.judge.engine if job.judge else None
        parts = await start_parts(
            cluster, job.placement, job.actor, job.engine, config.bucket_mib, job.others, judge, progress.notice
        )
        devices = [index % config.nodes * config.devices_per_node for index in range(job.recipe.episode_workers)]
        hosts = EpisodeHosts(cluster, devices, progress.notice) if devices else None
        async with contextlib.aclosing(parts), open_episodes(job.agents, parts.router, hosts) as run_episode:
            yield parts, Experience(job, run_episode, Scoring(job, rewards, parts, progress.notice), progress)
