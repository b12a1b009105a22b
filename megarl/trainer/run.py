"""Reinforcement learning as a whole run: start the workers, train, and leave nothing running."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace

from megarl.agents.episodes import open_episodes
from megarl.agents.runner import RunnerSpec
from megarl.cluster.launch import open_cluster
from megarl.config.placement import learner_config, parallel_of
from megarl.hybrid_engine.startup import Parts, Rollout, start_parts
from megarl.rollout.backends import ENGINES
from megarl.rollout.engine import Request
from megarl.trainer.changes import describe_experiment
from megarl.trainer.course import Batch, Course, Devices
from megarl.trainer.experience import Experience
from megarl.trainer.job import Job
from megarl.trainer.learning import Learning
from megarl.trainer.manifest import RunState
from megarl.trainer.metrics import Metrics, batch_metrics, staleness_metrics, validation_metrics
from megarl.trainer.progress import Progress
from megarl.trainer.replay import run_replay
from megarl.trainer.rollout_files import save_rollouts
from megarl.trainer.run_folder import RunFolder, open_run_folder
from megarl.trainer.scoring import RuleScoring, Scoring, open_rule_scoring
from megarl.trainer.stopping import Stop
from megarl.trainer.supervisor import Supervisor
from megarl.weights.trainer_layouts import fsdp_shards

_PROBE_TOKENS = 8
_BACK_ENDS = {"megatron": "Megatron", "fsdp": "FSDP2"}


async def run_job(job: Job, progress: Progress, stop: Stop | None = None) -> None:
    """Starts or resumes the run in `run.dir`. Raises Stopped, with a checkpoint saved, if `stop` is requested."""
    if job.recipe.run.replay is not None:
        await run_replay(job, progress, stop or Stop())
        return
    recipe = job.recipe

    @contextlib.asynccontextmanager
    async def start(resuming: bool) -> AsyncIterator[Course]:
        async with _workers(job.resuming() if resuming else job, rewards, progress) as (parts, experience):
            yield _Reinforcement(job, parts, experience, folder)

    async with open_rule_scoring(job, progress.notice) as rewards:
        experiment = describe_experiment("train", recipe, job.steps, (job.actor, *job.others), job.train.digest)
        with open_run_folder(recipe, job.tokenizer, progress.notice) as folder:
            progress.notice(describe(job))
            await Supervisor(recipe, experiment, start, folder, progress, stop or Stop()).run()


class _Reinforcement:
    def __init__(self, job: Job, parts: Parts, experience: Experience, folder: RunFolder) -> None:
        self._job, self._experience, self._folder = job, experience, folder
        self._learning = Learning(job.recipe, job.steps, parts.actor, parts.others)
        self.devices: Devices = parts.hybrid_engine
        self.trained, self._hybrid = self._learning.trained, parts.hybrid_engine
        served = {"engine": parts, "judge": parts.judge}
        self.engines = {role: own.hybrid_engine.engines for role, own in served.items() if own is not None}
        if job.recipe.run.max_staleness:  # stale samples cannot show whether the engines have the right weights
            shortest, sampling = min(job.train.landmarks, key=lambda prompt: len(prompt.tokens)), job.actor.sampling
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
        rollout = Rollout(ENGINES[job.engine_name], job.engine, config.bucket_mib)
        judge = replace(rollout, spec=job.judge.engine) if job.judge else None
        parts = await start_parts(cluster, job.placement, job.actor, rollout, job.others, judge)
        hosts = [
            cluster.process_beside(index % config.nodes * config.devices_per_node, f"episode worker {index}")
            for index in range(job.recipe.episode_workers)
        ]
        async with open_episodes(job.agents, parts.router, hosts) as run_episode:
            yield parts, Experience(job, run_episode, Scoring(rewards, parts, progress.notice), progress)


def describe(job: Job) -> str:
    recipe, run = job.recipe, job.recipe.run
    samples, nodes = run.prompts_per_step * recipe.rollout.samples_per_prompt, recipe.cluster.nodes
    roles = ("actor", "rollout", *job.placement.pools)
    rows = {
        "model": f"{recipe.model.path} ({job.engine.architecture.family}, {job.actor.dtype})"
        + "".join(f", with a {other.role} model" for other in job.others),
        "devices": f"{recipe.cluster.devices} x {job.actor.device}{f' on {nodes} nodes' if nodes > 1 else ''}: "
        + ", ".join(_describe_role(job, role) for role in dict.fromkeys(roles)),
        "data": f"{len(job.train)} training and {len(job.val)} validation prompts",
        "steps": f"{job.steps} of {recipe.algorithm.name}: {run.prompts_per_step} prompts x "
        f"{recipe.rollout.samples_per_prompt} = {samples} samples, {samples // run.updates_per_step} per update"
        + (f", up to {run.max_staleness} step(s) old" if run.max_staleness else ""),
        **({"agent": _describe_agent(job.agents)} if job.agents else {}),
        "folder": run.dir,
    }
    return "\n".join(f"{name:<8} {text}" for name, text in rows.items())


def _describe_agent(spec: RunnerSpec) -> str:
    tools = ", ".join(info.schema["name"] for info in spec.tools)
    return f"{spec.config.default_loop}, up to {spec.config.max_turns} turn(s)" + (f", with {tools}" if tools else "")


def _describe_role(job: Job, role: str) -> str:
    parallel, pool = parallel_of(job.recipe, role), job.placement.of(role)
    copies = len(pool) // parallel.copy_size
    where = f" on {pool[0]}-{pool[-1]}" if len(job.placement.pools) > 1 else ""
    if role == "rollout":
        groups = _above_one(job.recipe.rollout, "ep", "dp")
        return f"{job.engine_name}{where} at tp={parallel.tp}{groups} with {copies} replica(s)"
    stages = f"pp={parallel.pp}{_above_one(parallel, 'vpp', 'cp', 'ep')}"
    config = learner_config(job.recipe, role)
    lora, name = f" with LoRA of rank {config.lora.rank}" if config.lora else "", _BACK_ENDS[config.backend]
    sizes = f"tp={parallel.tp} {stages} dp={copies}"
    if config.backend == "fsdp":
        sizes = f"dp={copies} fsdp_size={fsdp_shards(config, len(pool))}"
    return f"{name if role == 'actor' else role}{where} at {sizes}{lora}"


def _above_one(sizes: object, *names: str) -> str:
    return "".join(f" {name}={size}" for name in names if (size := getattr(sizes, name)) > 1)
