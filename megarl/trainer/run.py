"""A whole run: start the workers, train or evaluate, and leave nothing running."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

from megarl.cluster.launch import open_cluster
from megarl.errors import InputError
from megarl.hybrid_engine.startup import Colocated, start_colocated, start_learners
from megarl.rewards.pool import RewardPool
from megarl.rollout.backends import ENGINES
from megarl.trainer.experience import Experience
from megarl.trainer.export import export_actor
from megarl.trainer.learning import Learning
from megarl.trainer.loop import Trainer
from megarl.trainer.metrics import batch_metrics, validation_metrics
from megarl.trainer.preflight import Job
from megarl.trainer.progress import Progress
from megarl.trainer.rollout_files import find_rollouts, load_rollouts
from megarl.trainer.run_folder import RunFolder, open_run_folder
from megarl.trainer.scoring import Scoring
from megarl.trainer.sizes import check_vocabulary
from megarl.trajectory import Trajectory, by_group


async def run_job(job: Job, progress: Progress) -> None:
    if job.recipe.run.replay is not None:
        await _replay(job, Path(job.recipe.run.replay), progress)
        return
    async with started(job, progress, describe(job)) as (folder, parts, experience):
        learning = Learning(job.recipe, job.steps, parts.actor, parts.others)
        await Trainer(job, experience, learning, parts.hybrid_engine, folder, progress).run()
        progress.phase("writing the model")
        await parts.hybrid_engine.reclaim_weights()
        await export_actor(parts.actor, job.recipe.cluster, folder.path / "hf")
    progress.notice(f"Done. The trained model is in {folder.path / 'hf'}")


async def _replay(job: Job, source: Path, progress: Progress) -> None:
    """Training alone, from `model.path`, on trajectories that an earlier run saved."""
    recipe, files = job.recipe, find_rollouts(source)
    if max(files) > job.steps:
        raise InputError(f"run.replay={source} reaches step {max(files)}, and the recipe has {job.steps} steps")
    with open_run_folder(recipe, job.tokenizer, progress.notice) as folder:
        progress.notice(f"Replaying {len(files)} step(s) from {source}, with no engine and no validation")
        async with open_cluster(recipe.cluster, job.actor.device) as cluster:
            needed = [other for other in job.others if other.role != "reward"]
            actor, others = await start_learners(cluster, recipe.cluster, job.actor, needed)
            learning = Learning(recipe, job.steps, actor, others)
            progress.phase("training")
            for step, file in files.items():
                batch = load_rollouts(file)
                _check_replayable(job, file, batch)
                metrics = batch_metrics(batch) | await learning.step(step, batch)
                folder.log_metrics(step, metrics)
                progress.step(step, max(files), metrics)
            await export_actor(actor, recipe.cluster, folder.path / "hf")
    progress.notice(f"Done. The trained model is in {folder.path / 'hf'}")


def _check_replayable(job: Job, file: Path, batch: list[Trajectory]) -> None:
    check_vocabulary(
        job.actor.architecture, (part for t in batch for part in (t.prompt.tokens, t.response) if len(part))
    )
    if max(len(t.prompt.tokens) + len(t.response) for t in batch) > job.actor.max_tokens:
        raise InputError(f"{file} has a trajectory that is too long for the model or actor.max_tokens_per_microbatch")
    if job.recipe.algorithm.compares_within_groups and max(map(len, by_group(batch))) < 2:
        raise InputError(f"{file} has one answer for each prompt, and {job.recipe.algorithm.name} needs a group")
    if job.recipe.algorithm.advantage == "remax" and all(t.greedy_reward is None for t in batch):
        raise InputError(f"{file} has no greedy rewards, which remax needs; it was saved under another algorithm")


async def evaluate_job(job: Job, progress: Progress) -> None:
    """Generate and score `data.val`. Results go to `eval/` in the run folder, beside any training run's."""
    run = job.recipe.run.model_copy(update={"dir": str(Path(job.recipe.run.dir) / "eval")})
    job = replace(
        job,
        recipe=job.recipe.model_copy(update={"run": run}),
        actor=replace(job.actor, frozen=True),
        others=tuple(other for other in job.others if other.role == "reward"),
    )
    samples = job.recipe.rollout.val.samples_per_prompt
    heading = f"Scoring {len(job.val)} prompts x {samples} with {job.recipe.model.path}"
    async with started(job, progress, heading) as (folder, parts, experience):
        await parts.hybrid_engine.publish()
        progress.phase("validating")
        trajectories = await experience.validation()
        folder.log_samples("val", 0, trajectories)
        folder.log_metrics(0, metrics := validation_metrics(trajectories, samples))
    progress.notice("\n".join(f"{value:7.3f}  {name}" for name, value in metrics.items()))
    progress.notice(f"Done. Metrics and samples are in {folder.path}")


@contextlib.asynccontextmanager
async def started(job: Job, progress: Progress, heading: str) -> AsyncIterator[tuple[RunFolder, Colocated, Experience]]:
    """Everything running, with no weights published yet. A script with a loop of its own begins here."""
    recipe, rewards = job.recipe, RewardPool(job.recipe.reward)
    async with rewards.running():
        with open_run_folder(recipe, job.tokenizer, progress.notice) as folder:
            progress.notice(heading)
            progress.phase("starting workers")
            async with open_cluster(recipe.cluster, job.actor.device) as cluster:
                backend = ENGINES[job.engine_name]
                parts = await start_colocated(cluster, recipe.cluster, job.actor, backend, job.engine, job.others)
                yield folder, parts, Experience(job, parts.router, Scoring(job, rewards, parts, progress.notice))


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
