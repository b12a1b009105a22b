"""RL with no engine, on trajectories that an earlier run saved."""

import time
from collections.abc import AsyncGenerator, Mapping
from dataclasses import replace
from pathlib import Path

from megarl.data.images.store import check_all_stored
from megarl.errors import InputError, located
from megarl.sample import Sample
from megarl.trainer.checkpoints.changes import describe_experiment
from megarl.trainer.logs.metrics import batch_metrics
from megarl.trainer.logs.rollouts import find_rollouts, load_rollouts, was_scored
from megarl.trainer.logs.run_folder import open_run_folder
from megarl.trainer.loops import rl
from megarl.trainer.preflight.job import Job
from megarl.trainer.preflight.sizes import check_vocabulary
from megarl.trainer.progress import Progress
from megarl.trainer.run import Batch, Run
from megarl.trainer.session import AsyncSession
from megarl.trainer.stopping import Stop
from megarl.trainer.supervisor import Supervisor
from megarl.trajectory import Trajectory, by_group


async def run_replay(job: Job, progress: Progress, stop: Stop) -> None:
    """Take one RL step on each file of rollouts in `run.replay`."""
    recipe, source = job.recipe, Path(str(job.recipe.run.replay))
    files = find_rollouts(source)
    if max(files) > job.steps:
        raise InputError(f"run.replay={source} reaches step {max(files)}, and the recipe has {job.steps} steps")

    async def loop(session: AsyncSession, run: Run) -> None:
        await run.begin(validate=None)
        await rl.train(session, run, lambda _: _saved_batches(job, files, run.state.step), job.steps)

    others = tuple(other for other in job.others if not other.role.gives_rewards)
    spec = replace(job.session, others=others, engine=None, judge=None, agents=None)
    experiment = describe_experiment("train", recipe, max(files), (job.actor, *job.others), job.train.digests)
    with open_run_folder(recipe, job.tokenizer, progress.notice) as folder:
        progress.notice(f"Replaying {len(files)} step(s) from {source}, with no engine and no validation")
        await Supervisor(spec, experiment, loop, folder, progress, stop).run()


async def _saved_batches(job: Job, files: Mapping[int, Path], after: int) -> AsyncGenerator[Batch[Trajectory], None]:
    for step, file in files.items():
        if step > after:
            started, batch = time.perf_counter(), load_rollouts(file)
            _check_replayable(job, file, batch)
            drawn = max(trajectory.group for trajectory in batch) + 1
            yield Batch(
                step, batch, started, drawn, metrics=batch_metrics(batch, job.recipe.algorithm.trains_on_reward)
            )


def _check_replayable(job: Job, file: Path, batch: list[Trajectory]) -> None:
    """Raise InputError if saved trajectories do not fit this job's vocabulary, length limit or algorithm."""
    check_vocabulary(
        job.actor.architecture, (part for t in batch for part in (t.prompt.tokens, t.response) if len(part))
    )
    keys, images = [key for trajectory in batch for key in trajectory.images], job.tokenizer.images
    if keys and images is None:
        raise InputError(f"{file} has images; replay it with model.images=true")
    if images:
        with located(str(file)):
            check_all_stored(images.reader.store, keys)
    if max(segment.length for t in batch for segment in Sample.of(t).segments()) > job.actor.max_tokens:
        raise InputError(f"{file} has a trajectory that is too long for the model or actor.max_tokens_per_microbatch")
    if job.recipe.algorithm.trains_on_reward and not was_scored(file):
        raise InputError(f"{file} has no rewards, since distillation saved it; replay it with algorithm.name=distill")
    if job.recipe.rollout.truncates and not any(t.allowed for t in batch):
        raise InputError(f"{file} was sampled without rollout.top_p or top_k, which a replay cannot apply; remove them")
    if job.recipe.algorithm.compares_within_groups and max(map(len, by_group(batch))) < 2:
        raise InputError(f"{file} has one answer for each prompt, and {job.recipe.algorithm.name} needs a group")
    if job.recipe.algorithm.advantage == "remax" and all(t.greedy_reward is None for t in batch):
        raise InputError(f"{file} has no greedy rewards, which remax needs; it was saved under another algorithm")
