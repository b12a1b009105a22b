"""A whole run: check, start the workers, train, export, and leave nothing running."""

from megarl.algorithms.algorithm import Algorithm
from megarl.cluster.launch import open_cluster
from megarl.hybrid_engine.startup import start_colocated
from megarl.rewards.pool import RewardPool
from megarl.rollout.backends import ENGINES
from megarl.trainer.experience import Experience
from megarl.trainer.export import export_actor
from megarl.trainer.loop import Trainer
from megarl.trainer.preflight import Job
from megarl.trainer.progress import Progress
from megarl.trainer.run_folder import open_run_folder


async def run_job(job: Job, progress: Progress) -> None:
    recipe, rewards = job.recipe, RewardPool(job.recipe.reward)
    async with rewards.running():
        with open_run_folder(recipe, job.tokenizer, progress.notice) as folder:
            progress.notice(describe(job))
            progress.phase("starting workers")
            async with open_cluster(recipe.cluster, job.actor.device) as cluster:
                parts = await start_colocated(cluster, recipe.cluster, job.actor, ENGINES[job.engine_name], job.engine)
                algorithm = Algorithm(recipe.algorithm, recipe.rollout.max_response_tokens)
                experience = Experience(job, parts.router, rewards, progress.notice)
                await Trainer(job, algorithm, experience, parts.actor, parts.hybrid_engine, folder, progress).run()
                progress.phase("writing the model")
                await parts.hybrid_engine.reclaim_weights()
                await export_actor(parts.actor, recipe.cluster, folder.path / "hf")
    progress.notice(f"Done. The trained model is in {folder.path / 'hf'}")


def describe(job: Job) -> str:
    recipe = job.recipe
    run, parallel, devices = recipe.run, recipe.actor.parallel, recipe.cluster.devices
    samples = run.prompts_per_step * recipe.rollout.samples_per_prompt
    rows = {
        "model": f"{recipe.model.path} ({job.engine.architecture.family}, {job.actor.dtype})",
        "devices": f"{devices} x {job.actor.device}: Megatron at tp={parallel.tp} pp={parallel.pp} dp={recipe.dp}, "
        f"{job.engine_name} at tp={recipe.rollout.tp} with {devices // recipe.rollout.tp} replica(s)",
        "data": f"{len(job.train)} training and {len(job.val)} validation prompts",
        "steps": f"{job.steps} of {recipe.algorithm.name}: {run.prompts_per_step} prompts x "
        f"{recipe.rollout.samples_per_prompt} = {samples} samples, {samples // run.updates_per_step} per update",
        "folder": run.dir,
    }
    return "\n".join(f"{name:<8} {text}" for name, text in rows.items())
