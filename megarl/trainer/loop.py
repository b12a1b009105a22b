"""The training loop."""

import time
from dataclasses import dataclass

from megarl.errors import RunError
from megarl.hybrid_engine.engine import HybridEngine
from megarl.trainer.experience import Batch, Experience
from megarl.trainer.learning import Learning
from megarl.trainer.metrics import Metrics, batch_metrics, validation_metrics
from megarl.trainer.preflight import Job
from megarl.trainer.progress import Progress
from megarl.trainer.rollout_files import save_rollouts
from megarl.trainer.run_folder import RunFolder


@dataclass(frozen=True)
class Trainer:
    job: Job
    experience: Experience
    learning: Learning
    hybrid_engine: HybridEngine
    folder: RunFolder
    progress: Progress

    async def run(self) -> None:
        await self.hybrid_engine.publish()
        await self._report(0, {})
        async for batch in self.experience:
            self._record(batch)
            async with self.hybrid_engine.training():
                self.progress.phase("training")
                metrics = await self.learning.step(batch.step, batch.trajectories)
                self.progress.phase("publishing weights")
            await self._report(batch.step, self._with_step_metrics(batch, metrics))

    def _record(self, batch: Batch) -> None:
        """Before training, so that a step that crashes leaves its input behind."""
        self.folder.log_samples("train", batch.step, batch.trajectories)
        if self.job.recipe.run.save_rollouts:
            save_rollouts(self.folder.path / "rollouts", batch.step, batch.trajectories)

    def _with_step_metrics(self, batch: Batch, learned: Metrics) -> Metrics:
        metrics = batch_metrics(batch.sampled) | learned | self.hybrid_engine.metrics
        seconds = time.perf_counter() - batch.started
        return metrics | {
            "training/prompts_drawn": len({trajectory.group for trajectory in batch.sampled}),
            "timing_s/gen": batch.generated - batch.started,
            "timing_s/step": seconds,
            "perf/throughput": metrics["perf/total_num_tokens"] / seconds / self.job.recipe.cluster.devices,
        }

    async def _report(self, step: int, metrics: Metrics) -> None:
        run = self.job.recipe.run
        if self.job.val and run.validates_at(step, self.job.steps):
            metrics = metrics | await self._validate(step)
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
