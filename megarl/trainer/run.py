"""What every training loop does around its updates: stopping, checkpoints, validation, logs and the final model."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from megarl.errors import RunError, Stopped
from megarl.trainer.checkpoints.manifest import RunState
from megarl.trainer.checkpoints.saving import Checkpoints
from megarl.trainer.export import export_actor
from megarl.trainer.guards import reason_to_halt, skipped_in_a_row
from megarl.trainer.logs.metrics import Metrics, as_stored, from_stored
from megarl.trainer.logs.profiling import traced
from megarl.trainer.logs.run_folder import RunFolder
from megarl.trainer.progress import AFTER_A_FAILURE, Progress
from megarl.trainer.session import AsyncSession
from megarl.trainer.stopping import Stop
from megarl.trajectory import Trajectory

T = TypeVar("T")
Loop = Callable[[AsyncSession, "Run"], Awaitable[None]]
Validate = Callable[[int], Awaitable[Metrics]]  # takes the step

_VALIDATION_TIME = "timing_s/testing"
_ANSWER_TIMEOUT_S = 60  # after a failure, a rank that takes longer is stuck in a collective


@dataclass(frozen=True)
class Batch(Generic[T]):
    """One step's training data, and where the prompt stream stands after it, which a checkpoint records."""

    step: int
    items: list[T]
    started: float  # when the step began to wait for the batch, by time.perf_counter
    prompts_drawn: int  # since the start of the run
    untrained: list[int] = field(default_factory=list)  # the numbers of drawn prompts that are for later steps
    stream: dict[str, Any] = field(default_factory=dict)  # the rest of the prompt stream's state
    metrics: Metrics = field(default_factory=dict)  # from generating and scoring the batch


@dataclass(frozen=True)
class EarlyPart:
    """Some scored groups of a step whose other groups are still being generated."""

    step: int
    trajectories: list[Trajectory]
    first_update: frozenset[int]  # the numbers of the groups that the step's first update begins with


class Run:
    """The bookkeeping of a training loop. A loop calls `begin` once, and then, for each batch:

    async with run.step(batch):
        metrics = ...  # update the models
        await run.accept(batch, metrics)
    """

    def __init__(
        self,
        session: AsyncSession,
        state: RunState,
        steps: int,
        checkpoints: Checkpoints,
        folder: RunFolder,
        progress: Progress,
        stop: Stop,
    ) -> None:
        self.state = state  # after the last finished step
        self._session, self._recipe, self._steps, self._checkpoints = session, session.recipe, steps, checkpoints
        self._folder, self._progress, self._stop = folder, progress, stop
        self._updates = self._updates_begun()  # each trained model's update count at the end of that step
        self._validate: Validate | None = None
        self._unlogged: Metrics = {}
        self._longest_step_s = 0.0  # counts only the part of a step that a stop cannot interrupt

    async def carry_out(self, loop: Loop) -> None:
        """Run the loop to its end, and write the trained model.

        However the loop ends early, the last finished step is first saved, if that is possible.
        """
        self._stop.reserve(2 * self._checkpoints.save_s)
        try:
            async with self._stop.scope():
                await loop(self._session, self)
            await self._checkpoints.finish()
            self._checkpoints.prune()  # again, since the last step's validation may change which is best
            await self._write_model()
        except Stopped:
            self._progress.phase("saving")
            await self._save_last_step()
            raise
        except BaseException:
            await self._rescue_last_step()
            raise

    async def begin(self, validate: Validate | None) -> None:
        """Give any engines their first weights, and validate and log the step that the run starts from, if needed."""
        self._validate, step = validate, self.state.step
        with self._stop.deferred():
            await self._session.update_weights(version=step)
        # A checkpoint may have been saved before its step was validated, or logged.
        logged = self._folder.read_metrics().get(step, {})
        if logged and (_VALIDATION_TIME in logged or not self._recipe.run.validates_at(step, self._steps)):
            self._progress.step(step, self._steps, {})
        else:
            self._unlogged = logged or from_stored(self.state.metrics)
            await self._validate_and_log()

    @contextlib.asynccontextmanager
    async def step(self, batch: Batch[Any]) -> AsyncIterator[None]:
        """Give the learners the devices for the block, which no stop interrupts. Afterwards, validate and log."""
        with self.uninterrupted():
            self._checkpoints.raise_failure()
            async with traced(self._recipe.run, batch.step, self._session.trained):
                try:
                    await self._session.begin_training()
                    self._progress.phase("training")
                    yield
                finally:
                    await self._session.end_training()
            self._add_timings(batch)
        await self._validate_and_log()

    @contextlib.contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """Defer a signal or the time limit until the block ends.

        The run then begins to stop early enough before its time limit to finish the longest such block, and save.
        """
        with self._stop.deferred():
            started = time.perf_counter()
            yield
            self._longest_step_s = max(self._longest_step_s, time.perf_counter() - started)
        self._stop.reserve(self._longest_step_s + 2 * self._checkpoints.save_s)

    def log_advantages(self, batch: Sequence[Trajectory]) -> None:
        self._folder.samples.add_advantages(batch)

    async def accept(self, batch: Batch[Any], metrics: Metrics, kl_coef: float | None = None) -> None:
        """Count the step as finished, and save a checkpoint if one is due.

        If the metrics show that the run is broken, the step is logged but never saved, and RunError is raised.
        """
        skipped = skipped_in_a_row(self.state.skipped_in_a_row, metrics)
        if reason := reason_to_halt(skipped, metrics, self._recipe.run):
            self._log(batch.step, metrics)
            raise RunError(f"at step {batch.step} {reason}")
        self.state = RunState(
            step=batch.step,
            prompts_drawn=batch.prompts_drawn,
            untrained=batch.untrained,
            stream=batch.stream,
            kl_coef=kl_coef,
            skipped_in_a_row=skipped,
            metrics=as_stored(metrics),
        )
        self._updates, self._unlogged = self._updates_begun(), metrics
        asked_for = self._checkpoints.is_due(batch.step) or self._stop.due
        if asked_for or self._checkpoints.is_due_by_the_clock():
            self._progress.phase("saving")
            started = time.perf_counter()
            await self._checkpoints.save(self.state, in_background=not self._stop.due, extra=not asked_for)
            self._unlogged["timing_s/save_checkpoint"] = time.perf_counter() - started
        self._progress.phase("publishing weights")

    def _add_timings(self, batch: Batch[Any]) -> None:
        seconds, metrics = time.perf_counter() - batch.started, self._unlogged
        if hybrid_engine := self._session.hybrid_engine:
            metrics |= hybrid_engine.metrics
        metrics["timing_s/step"] = seconds
        if tokens := metrics.get("perf/total_num_tokens"):
            metrics["perf/throughput"] = tokens / seconds / self._recipe.cluster.devices

    async def _validate_and_log(self) -> None:
        step, started = self.state.step, time.perf_counter()
        if self._validate and self._recipe.run.validates_at(step, self._steps):
            self._progress.phase("validating")
            if validated := await self._validate(step):
                self._unlogged |= validated | {_VALIDATION_TIME: time.perf_counter() - started}
        self._log(step, self._unlogged)

    def _log(self, step: int, metrics: Metrics) -> None:
        self._unlogged = {}
        self._folder.log_metrics(step, metrics)
        self._progress.step(step, self._steps, metrics)
        self._folder.review()

    async def _write_model(self) -> None:
        self._progress.phase("writing the model")
        await self._session.reclaim("weights")
        try:
            with self._folder.new_model(self._steps) as path:
                await export_actor(self._session.actor, self._recipe.cluster, path)
        except (OSError, RunError) as error:
            kind = type(error) if isinstance(error, RunError) else RunError
            raise kind(f"the trained model was not written to {self._folder.model}: {error}") from error

    async def _save_last_step(self, extra: bool = False) -> None:
        """Log the last finished step, save it unless it already has a checkpoint, and wait for the save to end."""
        self._log(self.state.step, self._unlogged)
        if self.state.step > self._checkpoints.step:
            await self._session.reclaim("weights", "optimizer")
            await self._checkpoints.save(self.state, in_background=False, extra=extra)
        await self._checkpoints.finish()

    async def _rescue_last_step(self) -> None:
        """Try to save the last finished step after a failure. If that fails too, give a notice and do not raise."""
        self._progress.phase(AFTER_A_FAILURE)
        await self._checkpoints.salvage()
        try:
            if self.state.step > self._checkpoints.step and (problem := await self._why_step_is_lost()):
                self._progress.notice(f"Step {self.state.step} cannot be saved, since {problem}")
            else:
                await self._save_last_step(extra=True)
        except Exception as error:
            self._progress.notice(f"Step {self.state.step} cannot be saved: {error}")

    async def _why_step_is_lost(self) -> str | None:
        """Say why the models no longer hold the state after the last finished step, or return None if they do."""
        try:
            async with asyncio.timeout(min(_ANSWER_TIMEOUT_S, self._recipe.cluster.timeout_s)):
                for group, updates in zip(self._session.trained, self._updates, strict=True):
                    if not await group.unchanged_since(updates):
                        return f"step {self.state.step + 1} has already changed the {group.spec.role.name}"
        except (TimeoutError, RunError):
            return "a rank of the trainer is lost or stuck"
        return None

    def _updates_begun(self) -> list[int]:
        return [group.updates_begun for group in self._session.trained]
