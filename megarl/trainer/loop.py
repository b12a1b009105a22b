"""The training loop, for every course."""

import asyncio
import contextlib
import time

from megarl.config.schema import Recipe
from megarl.errors import RunError, Stopped
from megarl.trainer.checkpoints.manifest import RunState
from megarl.trainer.checkpoints.saving import Checkpoints
from megarl.trainer.export import export_actor
from megarl.trainer.guards import reason_to_halt, skipped_in_a_row
from megarl.trainer.logs.metrics import Metrics, as_stored, from_stored
from megarl.trainer.logs.profiling import traced
from megarl.trainer.logs.run_folder import RunFolder
from megarl.trainer.loops.interface import Batch, Course
from megarl.trainer.progress import Progress
from megarl.trainer.stopping import Stop, to_the_end

_VALIDATION_TIME = "timing_s/testing"
_ANSWER_TIMEOUT_S = 60  # after a failure, a rank that takes longer is stuck in a collective


class Trainer:
    def __init__(
        self,
        recipe: Recipe,
        steps: int,
        course: Course,
        checkpoints: Checkpoints,
        folder: RunFolder,
        progress: Progress,
        stop: Stop,
    ) -> None:
        self._recipe, self._steps, self._course, self._checkpoints = recipe, steps, course, checkpoints
        self._folder, self._progress, self._stop = folder, progress, stop
        self._state = RunState()  # after the last finished step
        self._updates = self._updates_begun()  # by then
        self._unlogged: Metrics = {}
        self._longest_step_s = 0.0  # of the part that cannot be abandoned

    async def run(self, state: RunState) -> None:
        """Trains from the step after `state`'s, and writes the model. The actor must hold the devices.

        However it ends early, it first saves the last finished step if it can.
        """
        self._state = state
        self._stop.reserve(2 * self._checkpoints.save_s)
        try:
            async with self._stop.scope():
                await self._loop()
            await self._checkpoints.finish()
            self._checkpoints.prune()  # now that the last step has its validation
            await self._write_model()
        except Stopped:
            await self._save_last_step()
            raise
        except BaseException:
            await self._rescue_last_step()
            raise

    async def _loop(self) -> None:
        await to_the_end(self._course.devices.publish(self._state.step))
        await self._report_start()
        async with contextlib.aclosing(self._course.batches(self._state)) as batches:
            async for batch in batches:
                self._stop.raise_if_due()
                await to_the_end(self._learn(batch))
                await self._report()

    async def _learn(self, batch: Batch) -> None:
        self._checkpoints.raise_failure()
        started = time.perf_counter()
        async with traced(self._recipe.run, batch.step, self._course.trained), self._course.devices.training():
            self._progress.phase("training")
            self._accept(batch, *await self._course.learn(batch, self._state))
            asked_for = self._checkpoints.is_due(batch.step) or self._stop.due
            if asked_for or self._checkpoints.is_due_by_the_clock():
                self._progress.phase("saving")
                saving = time.perf_counter()
                await self._checkpoints.save(self._state, in_background=not self._stop.due, extra=not asked_for)
                self._unlogged["timing_s/save_checkpoint"] = time.perf_counter() - saving
            self._progress.phase("publishing weights")
        self._add_timings(batch, started)

    def _accept(self, batch: Batch, metrics: Metrics, state: RunState) -> None:
        """A step that shows the run to be broken is logged, but never saved."""
        skipped = skipped_in_a_row(state.skipped_in_a_row, metrics)
        if reason := reason_to_halt(skipped, metrics, self._recipe.run):
            self._log(batch.step, metrics)
            raise RunError(f"at step {batch.step} {reason}")
        position = {
            "step": batch.step,
            "prompts_drawn": batch.prompts_drawn,
            "untrained": batch.untrained,
            "stream": batch.stream,
        }
        self._state = state.model_copy(update=position | {"skipped_in_a_row": skipped, "metrics": as_stored(metrics)})
        self._updates, self._unlogged = self._updates_begun(), metrics

    def _add_timings(self, batch: Batch, learning_started: float) -> None:
        now, metrics = time.perf_counter(), self._unlogged
        metrics |= self._course.devices.metrics | {"timing_s/step": (seconds := now - batch.started)}
        if tokens := metrics.get("perf/total_num_tokens"):
            metrics["perf/throughput"] = tokens / seconds / self._recipe.cluster.devices
        self._longest_step_s = max(self._longest_step_s, now - learning_started)
        self._stop.reserve(self._longest_step_s + 2 * self._checkpoints.save_s)

    async def _report_start(self) -> None:
        """A checkpoint may have been saved before its step was validated, or logged."""
        step = self._state.step
        logged = self._folder.read_metrics().get(step, {})
        if logged and (_VALIDATION_TIME in logged or not self._recipe.run.validates_at(step, self._steps)):
            self._progress.step(step, self._steps, {})
            return
        self._unlogged = logged or from_stored(self._state.metrics)
        await self._report()

    async def _report(self) -> None:
        step, started = self._state.step, time.perf_counter()
        if self._recipe.run.validates_at(step, self._steps):
            self._progress.phase("validating")
            if validated := await self._course.validate(step):
                self._unlogged |= validated | {_VALIDATION_TIME: time.perf_counter() - started}
        self._log(step, self._unlogged)

    def _log(self, step: int, metrics: Metrics) -> None:
        self._unlogged = {}
        self._folder.log_metrics(step, metrics)
        self._progress.step(step, self._steps, metrics)

    async def _write_model(self) -> None:
        self._progress.phase("writing the model")
        await self._course.devices.reclaim("weights")
        try:
            with self._folder.new_model(self._steps) as path:
                await export_actor(self._course.trained[0], self._recipe.cluster, path)
        except (OSError, RunError) as error:
            kind = type(error) if isinstance(error, RunError) else RunError
            raise kind(f"the trained model was not written to {self._folder.model}: {error}") from error

    async def _save_last_step(self, extra: bool = False) -> None:
        self._log(self._state.step, self._unlogged)
        self._progress.phase("saving")
        if self._state.step > self._checkpoints.step:
            await self._course.devices.reclaim("weights", "optimizer")
            await self._checkpoints.save(self._state, in_background=False, extra=extra)
        await self._checkpoints.finish()

    async def _rescue_last_step(self) -> None:
        """After a failure. A further one here is only a notice, so that the first is what the user is told."""
        await self._checkpoints.salvage()
        try:
            if self._state.step > self._checkpoints.step and (problem := await self._why_not_whole()):
                self._progress.notice(f"Step {self._state.step} cannot be saved, since {problem}")
            else:
                await self._save_last_step(extra=True)
        except Exception as error:
            self._progress.notice(f"Step {self._state.step} cannot be saved: {error}")

    async def _why_not_whole(self) -> str | None:
        """Why the trained models cannot give the state after the last finished step, if they cannot."""
        try:
            async with asyncio.timeout(min(_ANSWER_TIMEOUT_S, self._recipe.cluster.timeout_s)):
                for group, updates in zip(self._course.trained, self._updates, strict=True):
                    if not await group.unchanged_since(updates):
                        return f"step {self._state.step + 1} has already changed the {group.spec.role}"
        except (TimeoutError, RunError):
            return "a rank of the trainer is lost or stuck"
        return None

    def _updates_begun(self) -> list[int]:
        return [group.updates_begun for group in self._course.trained]
