"""Training alone, on trajectories that an earlier run saved."""

import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from pathlib import Path

from megarl.cluster.launch import open_cluster
from megarl.errors import InputError
from megarl.hybrid_engine.startup import start_learners
from megarl.trainer.checkpoints.changes import describe_experiment
from megarl.trainer.checkpoints.manifest import RunState
from megarl.trainer.logs.metrics import Metrics, batch_metrics
from megarl.trainer.logs.rollouts import find_rollouts, load_rollouts
from megarl.trainer.logs.run_folder import open_run_folder
from megarl.trainer.loops.interface import Batch, Course, Devices, Engines, Unshared
from megarl.trainer.loops.learning import Learning
from megarl.trainer.preflight.job import Job
from megarl.trainer.preflight.sizes import check_vocabulary
from megarl.trainer.progress import Progress
from megarl.trainer.stopping import Stop
from megarl.trainer.supervisor import Supervisor
from megarl.trajectory import Trajectory, by_group


async def run_replay(job: Job, progress: Progress, stop: Stop) -> None:
    recipe, source = job.recipe, Path(str(job.recipe.run.replay))
    files = find_rollouts(source)
    if max(files) > job.steps:
        raise InputError(f"run.replay={source} reaches step {max(files)}, and the recipe has {job.steps} steps")

    @contextlib.asynccontextmanager
    async def start(resuming: bool) -> AsyncIterator[Course]:
        specs = job.resuming() if resuming else job
        async with open_cluster(recipe.cluster, job.actor.device) as cluster:
            needed = [other for other in specs.others if other.role in ("critic", "reference")]
            actor, others = await start_learners(cluster, job.placement, specs.actor, needed)
            yield _Replay(job, files, Learning(recipe, job.steps, actor, others))

    experiment = describe_experiment("train", recipe, max(files), (job.actor, *job.others), job.train.digests)
    with open_run_folder(recipe, job.tokenizer, progress.notice) as folder:
        progress.notice(f"Replaying {len(files)} step(s) from {source}, with no engine and no validation")
        await Supervisor(recipe, experiment, start, folder, progress, stop).run()


class _Replay:
    def __init__(self, job: Job, files: Mapping[int, Path], learning: Learning) -> None:
        self._job, self._files, self._learning = job, files, learning
        self.devices: Devices = Unshared()
        self.trained, self.engines = learning.trained, Engines()

    async def batches(self, after: RunState) -> AsyncGenerator[Batch, None]:
        for step, file in self._files.items():
            if step > after.step:
                started, batch = time.perf_counter(), load_rollouts(file)
                _check_replayable(self._job, file, batch)
                drawn = max(trajectory.group for trajectory in batch) + 1
                yield Batch(step, batch, batch, drawn, [], started, started)

    async def learn(self, batch: Batch, state: RunState) -> tuple[Metrics, RunState]:
        learned, state = await self._learning.step(batch.step, batch.trajectories, state)
        return batch_metrics(batch.trajectories) | learned, state

    async def validate(self, step: int) -> Metrics:
        return {}


def _check_replayable(job: Job, file: Path, batch: list[Trajectory]) -> None:
    check_vocabulary(
        job.actor.architecture, (part for t in batch for part in (t.prompt.tokens, t.response) if len(part))
    )
    if max(len(t.prompt.tokens) + len(t.response) for own in batch for t in own.segments()) > job.actor.max_tokens:
        raise InputError(f"{file} has a trajectory that is too long for the model or actor.max_tokens_per_microbatch")
    if job.recipe.algorithm.compares_within_groups and max(map(len, by_group(batch))) < 2:
        raise InputError(f"{file} has one answer for each prompt, and {job.recipe.algorithm.name} needs a group")
    if job.recipe.algorithm.advantage == "remax" and all(t.greedy_reward is None for t in batch):
        raise InputError(f"{file} has no greedy rewards, which remax needs; it was saved under another algorithm")
