"""`megarl eval`: generating and scoring `data.val`, with no training."""

from dataclasses import replace
from pathlib import Path

from megarl.errors import RunError, Stopped
from megarl.trainer.logs.metrics import validation_metrics
from megarl.trainer.loops.rl import started
from megarl.trainer.preflight.job import Job
from megarl.trainer.progress import Progress
from megarl.trainer.stopping import Stop


async def run_evaluation(job: Job, progress: Progress, stop: Stop) -> None:
    """Results go to `eval/` in the run folder, beside any training run's."""
    run = job.recipe.run.model_copy(update={"dir": str(Path(job.recipe.run.dir) / "eval")})
    job = replace(
        job,
        recipe=job.recipe.model_copy(update={"run": run}),
        actor=replace(job.actor, frozen=True),
        others=tuple(other for other in job.others if other.role in ("reward", "judge")),
    )
    samples = job.recipe.rollout.val.samples_per_prompt
    heading = f"Scoring {len(job.val)} prompts x {samples} with {job.recipe.model.path}"
    try:
        async with stop.scope(), started(job, progress, heading) as (folder, parts, experience):
            await parts.hybrid_engine.publish()
            progress.phase("validating")
            trajectories = await experience.validation()
            folder.log_samples("val", 0, trajectories)
            folder.log_metrics(0, metrics := validation_metrics(trajectories, samples))
    except Stopped as reason:
        raise RunError(f"interrupted by {reason}") from None
    progress.notice("\n".join(f"{value:7.3f}  {name}" for name, value in metrics.items()))
    progress.notice(f"Done. Metrics and samples are in {folder.path}")
