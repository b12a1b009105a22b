"""Supervised fine-tuning, on the same learner and packing as RL."""

import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from dataclasses import replace

from megarl.algorithms.objectives import LikelihoodObjective, with_equal_token_weights
from megarl.cluster.launch import open_cluster
from megarl.config.placement import place_actor
from megarl.data.stream import PromptStream
from megarl.hybrid_engine.startup import start_learners
from megarl.learners.group import LearnerGroup
from megarl.learners.schedule import learning_rate
from megarl.trainer.checkpoints.changes import describe_experiment, tokens_digest
from megarl.trainer.checkpoints.manifest import RunState
from megarl.trainer.logs.metrics import Metrics
from megarl.trainer.logs.run_folder import open_run_folder
from megarl.trainer.loops.interface import Batch, Course, Devices, Engines, Unshared
from megarl.trainer.preflight.examples import Example
from megarl.trainer.preflight.supervised import SupervisedJob
from megarl.trainer.progress import Progress
from megarl.trainer.stopping import Stop
from megarl.trainer.supervisor import Supervisor
from megarl.trajectory import Trajectory


async def run_sft(job: SupervisedJob, progress: Progress, stop: Stop) -> None:
    recipe = job.recipe

    @contextlib.asynccontextmanager
    async def start(resuming: bool) -> AsyncIterator[Course]:
        async with open_cluster(recipe.cluster, job.actor.device) as cluster:
            actor, _ = await start_learners(cluster, place_actor(recipe), replace(job.actor, resuming=resuming))
            yield _Supervised(job, actor)

    texts = (part for example in job.train for t in example for part in (t.prompt.tokens, t.response))
    experiment = describe_experiment("sft", recipe, job.steps, [job.actor], {"data.train": tokens_digest(texts)})
    with open_run_folder(recipe, job.tokenizer, progress.notice) as folder:
        progress.notice(f"{job.steps} steps of {recipe.run.prompts_per_step} conversations, from {len(job.train)}")
        await Supervisor(recipe, experiment, start, folder, progress, stop).run()


class _Supervised:
    def __init__(self, job: SupervisedJob, actor: LearnerGroup) -> None:
        self._job, self._actor = job, actor
        self.devices: Devices = Unshared()
        self.trained, self.engines = [actor], Engines()

    async def batches(self, after: RunState) -> AsyncGenerator[Batch, None]:
        recipe = self._job.recipe
        data = recipe.data.model_copy(update={"sampler": None, "generator": None})
        stream = PromptStream(self._job.train, self._job.sizes, data, recipe.run.seed)
        stream.resume(after.prompts_drawn, (), after.stream)
        for step in range(after.step + 1, self._job.steps + 1):
            started, drawn = time.perf_counter(), stream.draw(recipe.run.prompts_per_step)
            stream.use_up(drawn)
            batch = _numbered(list(drawn.values()))
            yield Batch(step, batch, batch, stream.drawn, [], started, started, stream.state())

    async def learn(self, batch: Batch, state: RunState) -> tuple[Metrics, RunState]:
        lr = learning_rate(self._job.recipe.actor.optimizer, batch.step, self._job.steps)
        return await self._actor.train([with_equal_token_weights(batch.trajectories)], LikelihoodObjective(), lr), state

    async def validate(self, step: int) -> Metrics:
        if not self._job.val:
            return {}
        log_probs = await self._actor.outputs(_numbered(self._job.val))
        return {"val/loss": -sum(float(own.sum(dtype=float)) for own in log_probs) / sum(map(len, log_probs))}


def _numbered(examples: Sequence[Example]) -> list[Trajectory]:
    return [replace(t, group=group, sample=i) for group, example in enumerate(examples) for i, t in enumerate(example)]
