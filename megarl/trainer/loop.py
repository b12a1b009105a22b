"""The training loop."""

import time
from dataclasses import dataclass

from megarl.algorithms.algorithm import Algorithm
from megarl.errors import RunError
from megarl.hybrid_engine.engine import HybridEngine
from megarl.trainer.experience import Batch, Experience
from megarl.trainer.metrics import Metrics, batch_metrics, validation_metrics
from megarl.trainer.preflight import Job
from megarl.trainer.progress import Progress
from megarl.trainer.run_folder import RunFolder
from megarl.training.group import LearnerGroup
from megarl.training.schedule import learning_rate


@dataclass(frozen=True)
class Trainer:
    job: Job
    algorithm: Algorithm
    experience: Experience
    actor: LearnerGroup
    hybrid_engine: HybridEngine
    folder: RunFolder
    progress: Progress

    async def run(self) -> None:
        await self.hybrid_engine.publish()
        await self._report(0, {})
        async for batch in self.experience:
            async with self.hybrid_engine.training():
                metrics = await self._learn(batch)
            self.folder.log_samples("train", batch.step, batch.trajectories)
            await self._report(batch.step, self._with_step_metrics(batch, metrics))

    async def _learn(self, batch: Batch) -> Metrics:
        self.progress.phase("training")
        recipe, started = self.job.recipe, time.perf_counter()
        trajectories = self.algorithm.with_advantages(batch.trajectories)
        updates = self.algorithm.updates(trajectories, recipe.run.updates_per_step)
        lr = learning_rate(recipe.actor.optimizer, batch.step, self.job.steps)
        metrics = await self.actor.train(updates, self.algorithm.objective, lr)
        seconds = time.perf_counter() - started
        self.progress.phase("publishing weights")
        return metrics | {
            "timing_s/update_actor": seconds,
            "perf/mfu/actor": self.actor.flops / seconds / self.actor.peak_flops,
        }

    def _with_step_metrics(self, batch: Batch, learned: Metrics) -> Metrics:
        metrics = batch_metrics(batch.trajectories) | learned | self.hybrid_engine.metrics
        seconds = time.perf_counter() - batch.started
        return metrics | {
            "timing_s/gen": batch.generated - batch.started,
            "timing_s/step": seconds,
            "perf/throughput": metrics["perf/total_num_tokens"] / seconds / self.job.recipe.cluster.devices,
        }

    async def _report(self, step: int, metrics: Metrics) -> None:
        run = self.job.recipe.run
        if self.job.val and (step in (0, self.job.steps) or (run.eval_every and step % run.eval_every == 0)):
            metrics = metrics | await self._validate(step)
        if metrics:
            self.folder.log_metrics(step, metrics)
        self.progress.step(step, self.job.steps, metrics)
        if not (gap := metrics.get("training/rollout_log_probs_diff_mean", 0.0)) <= run.max_log_prob_gap:
            raise RunError(
                f"at step {step} the engine's and the trainer's log-probs differ by {gap:.3g} on average, above "
                f"run.max_log_prob_gap={run.max_log_prob_gap:g}; the engine is not serving the policy being trained"
            )
        self.progress.phase("generating")

    async def _validate(self, step: int) -> Metrics:
        self.progress.phase("validating")
        started = time.perf_counter()
        trajectories = await self.experience.validation()
        self.folder.log_samples("val", step, trajectories)
        metrics = validation_metrics(trajectories, self.job.recipe.rollout.val.samples_per_prompt)
        return metrics | {"timing_s/testing": time.perf_counter() - started}
