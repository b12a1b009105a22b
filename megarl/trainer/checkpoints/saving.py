"""The driver's part in saving and restoring the trained models."""

import asyncio
import contextlib
import math
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Self

from megarl.config.secrets import hide_in_name
from megarl.errors import RunError, WorkerLostError, did_you_mean
from megarl.trainer.checkpoints.folder import Checkpoint
from megarl.trainer.checkpoints.manifest import EXPORT, Experiment, Manifest, RunState
from megarl.trainer.checkpoints.models import Chunks, ModelFiles
from megarl.trainer.export import export_actor
from megarl.trainer.logs.run_folder import RunFolder
from megarl.trainer.session import AsyncSession
from megarl.trainer.stopping import to_the_end

_ASSUMED_BYTES_PER_S = 100e6  # from each node, until a save has been timed
_BYTES_PER_PARAMETER = 14


class Checkpoints:
    """Decides when a run saves, and commits and prunes its checkpoints. At most one save is under way at a time.

    `load` and `save` need the actor's weights and optimizer on the devices.
    """

    def __init__(
        self,
        session: AsyncSession,
        files: ModelFiles,
        experiment: Experiment,
        folder: RunFolder,
        notice: Callable[[str], None],
    ) -> None:
        self._recipe, self._actor, self._files = session.recipe, session.actor, files
        self._experiment, self._folder, self._notice = experiment, folder, notice
        self._pending: asyncio.Task[None] | None = None
        self.step = 0  # the step of the newest checkpoint that was loaded or begun, and has not failed
        self._saved_step, self._saved_at = 0, time.monotonic()  # of the newest complete checkpoint
        parameters = sum(math.prod(shape) for group in session.trained for shape in group.spec.saved.tensors().values())
        self._last_written: Path | None = None  # the newest checkpoint that this process saved
        self.save_s = parameters * _BYTES_PER_PARAMETER / _ASSUMED_BYTES_PER_S / self._recipe.cluster.nodes

    @classmethod
    async def start(
        cls, session: AsyncSession, experiment: Experiment, folder: RunFolder, notice: Callable[[str], None]
    ) -> Self:
        """Set up saving for a session. Raises InputError if some rank's node cannot see the run folder."""
        files = await ModelFiles.start(session)
        await files.check_shared(folder.path, f"run.dir={folder.path}")
        return cls(session, files, experiment, folder, notice)

    async def load(self, checkpoint: Checkpoint) -> None:
        await self._files.load(checkpoint.path, checkpoint.manifest.updates)
        self.step = self._saved_step = checkpoint.manifest.state.step

    def is_due(self, step: int) -> bool:
        """Return whether `step` gets a regular checkpoint: every `run.save_every` steps, and at the last step.

        The last step needs one once there is any checkpoint, even with saving off, or a finished run would look like a
        stopped one.
        """
        every = self._recipe.run.save_every
        return bool(every or self.step) if step == self._experiment.steps else bool(every and step % every == 0)

    def is_due_by_the_clock(self) -> bool:
        """Return whether `run.save_interval_s` has passed, with saving on and no save in progress.

        The time counts from the end of the last save, so that slow saves do not follow each other at once.
        """
        run, idle = self._recipe.run, self._pending is None
        return bool(run.save_every) and idle and time.monotonic() - self._saved_at >= (run.save_interval_s or math.inf)

    async def save(self, state: RunState, in_background: bool, extra: bool = False) -> None:
        """Start saving a checkpoint, and return once the models may change again. `finish` waits for the rest."""
        await self.finish()
        started, run, cluster = time.perf_counter(), self._recipe.run, self._recipe.cluster
        with self._handling_save_failure(state.step):
            partial = self._folder.checkpoints.begin(state.step)
        with self._handling_save_failure(state.step, partial):
            updates = await self._files.begin_save(partial, in_background and run.save_in_background)
            if run.save_hf:
                await export_actor(self._actor, cluster, partial / EXPORT)
        manifest = Manifest(state=state, updates=updates, experiment=self._experiment, extra=extra)
        self.step, self._pending = state.step, asyncio.create_task(self._complete(partial, manifest, started))

    def raise_failure(self) -> None:
        """Raise the error of the save in progress, if it has already failed. This does not wait."""
        if self._pending is not None and self._pending.done():
            pending, self._pending = self._pending, None
            pending.result()

    async def finish(self) -> None:
        """Wait for any save in progress, and raise its error if it fails."""
        if self._pending is not None:
            await asyncio.wait([self._pending])
        self.raise_failure()

    async def salvage(self) -> None:
        """Let any save in progress finish after a failure elsewhere. The wait is limited: a rank may be stuck."""
        if self._pending is not None:
            pending, self._pending = self._pending, None
            try:
                if not pending.cancelled():
                    await asyncio.wait_for(pending, 2 * self.save_s + 30)
            except (RunError, TimeoutError) as error:
                self._notice(str(error) or f"Gave up on the checkpoint of step {self.step}")
        self.step = self._saved_step

    def prune(self) -> None:
        """Delete the checkpoints that neither `run.keep_checkpoints` nor `run.keep_best` keeps."""
        run, rows = self._recipe.run, self._folder.read_metrics()
        scores = {step: score for step, row in rows.items() if (score := _score(row, run.best_metric)) is not None}
        if run.keep_best and not scores and rows.keys() - {0}:  # a misspelt name must not cost the best checkpoint
            hint = did_you_mean(run.best_metric or "", {name for row in rows.values() for name in row})
            self._notice(f"Pruning nothing: no step has run.best_metric={run.best_metric}{hint}")
            return
        # A checkpoint whose metrics are lost may be the best one.
        unranked = self._folder.checkpoints.steps().keys() - rows.keys() if run.keep_best else ()
        try:
            self._folder.checkpoints.prune(run.keep_checkpoints, run.keep_best, scores, unranked)
        except OSError as error:
            self._notice(f"Could not remove an old checkpoint: {error}")

    async def _complete(self, partial: Path, manifest: Manifest, started: float) -> None:
        """Wait for the ranks to finish writing, commit the checkpoint, and prune older ones."""
        with self._handling_save_failure(manifest.state.step, partial):
            chunks = await self._files.finish_save()
            final = await to_the_end(asyncio.to_thread(self._commit, partial, manifest, chunks))
        self.save_s = time.perf_counter() - started
        self._saved_step, self._saved_at = manifest.state.step, time.monotonic()
        self._notice(f"Saved {final}")
        await to_the_end(asyncio.to_thread(self.prune))

    def _commit(self, partial: Path, manifest: Manifest, chunks: Chunks) -> Path:
        self._files.write_indexes(partial, chunks, self._last_written)
        self._folder.flush()
        self._last_written = self._folder.checkpoints.commit(partial, manifest)
        return self._last_written

    @contextlib.contextmanager
    def _handling_save_failure(self, step: int, partial: Path | None = None) -> Iterator[None]:
        """If the block fails to save, delete the `partial` folder, and raise an error that names the step."""
        try:
            yield
        except (OSError, RunError) as error:
            if partial is not None:
                shutil.rmtree(partial, ignore_errors=True)
            kind = WorkerLostError if isinstance(error, WorkerLostError) else RunError
            raise kind(f"the checkpoint of step {step} was not saved, and earlier ones are whole: {error}") from error


def _score(row: Mapping[str, float], metric: str | None) -> float | None:
    """Return the score that ranks a step's checkpoint, where higher is better, or None if the step lacks the metric.

    A `metric` that begins with `-` is negated. The default is the validation reward, averaged over the data sources, or
    else minus the KL to the teacher, or minus the validation loss.
    """
    if metric is None:
        for kind, sign in (("reward", 1), ("teacher_kl", -1)):
            if values := [row[name] for name in row if name.startswith("val-core/") and f"/{kind}/mean@" in name]:
                return sign * fmean(values)
    name = hide_in_name(metric or "-val/loss")  # as it is logged
    value = row.get(name.removeprefix("-"), math.nan)
    if math.isnan(value):
        return None
    return -value if name.startswith("-") else value
