"""`megarl eval`: generating and scoring `data.val`, with no training."""

from dataclasses import replace
from pathlib import Path

from megarl.errors import RunError, Stopped
from megarl.trainer.loops.experience import open_experience
from megarl.trainer.preflight.job import Job
from megarl.trainer.progress import Progress
from megarl.trainer.stopping import Stop


async def run_evaluation(job: Job, progress: Progress, stop: Stop) -> None:
    """Score the model on `data.val`, and write the results to `eval/` in the run folder."""
    run = job.recipe.run.model_copy(update={"dir": str(Path(job.recipe.run.dir) / "eval")})
    job = replace(
        job,
        recipe=job.recipe.model_copy(update={"run": run}),
        actor=replace(job.actor, frozen=True),
        others=tuple(other for other in job.others if other.role.gives_rewards),
    )
    samples = job.recipe.rollout.val.samples_per_prompt
    heading = f"Scoring {len(job.val)} prompts x {samples} with {job.recipe.model.path}"
    try:
        async with stop.scope(), open_experience(job, progress, heading) as (folder, session, experience):
            await session.update_weights()
            progress.phase("validating")
            metrics = await experience.validate(step=0)
            folder.log_metrics(0, metrics)
    except Stopped as reason:
        raise RunError(f"interrupted by {reason}") from None
    progress.notice("\n".join(f"{value:7.3f}  {name}" for name, value in metrics.items()))
    progress.notice(f"Done. Metrics and samples are in {folder.path}")
