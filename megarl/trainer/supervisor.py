"""Supervising a run: resuming it from a checkpoint, and restarting its workers when one is lost."""

import contextlib
import gc
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from megarl.errors import DamagedError, InputError, RunError, Stopped, WorkerLostError
from megarl.report.page import REPORT
from megarl.trainer.checkpoints.changes import changes, check_resumable
from megarl.trainer.checkpoints.folder import Checkpoint
from megarl.trainer.checkpoints.manifest import Experiment, RunState
from megarl.trainer.checkpoints.saving import Checkpoints
from megarl.trainer.logs.prometheus import Monitor
from megarl.trainer.logs.run_folder import RunFolder
from megarl.trainer.preflight.job import SessionSpec
from megarl.trainer.progress import Progress
from megarl.trainer.run import Loop, Run
from megarl.trainer.session import open_session
from megarl.trainer.stopping import Stop


@dataclass
class Supervisor:
    """Opens a session, resumes from the newest usable checkpoint, and runs a loop; and again if a worker is lost."""

    spec: SessionSpec
    experiment: Experiment
    loop: Loop
    folder: RunFolder
    progress: Progress
    stop: Stop
    _progressed: bool = False  # whether this command has saved a checkpoint of a new step

    async def run(self) -> None:
        """Train to the last step, with up to `run.max_restarts` restarts. Raises Stopped if it is stopped first."""
        self.stop.limit_time(self.spec.recipe.run.time_limit_s)
        try:
            await self._with_restarts()
        except Stopped as stop:
            raise self._stop_error(str(stop)) from None

    async def _with_restarts(self) -> None:
        limit, monitor = self.spec.recipe.run.max_restarts, Monitor(self.spec.recipe.run, self.progress)
        for restart in itertools.count(1):
            try:
                await self._attempt(monitor)
                return
            except WorkerLostError as error:
                if restart > limit:
                    raise RunError(f"{error}\nGiving up, since run.max_restarts={limit} is used up") from error
                self.progress.notice(f"Lost a worker: {error}\nRestart {restart} of {limit}, with new workers")
            gc.collect()  # on one device the old models are in this process, and in reference cycles
            torch.cuda.empty_cache()

    async def _attempt(self, monitor: Monitor) -> None:
        """Start one set of workers and run the loop from the newest usable checkpoint, unless the run is finished."""
        candidates = self.folder.checkpoints.usable(self.progress.notice)
        if newest := next(candidates, None):
            check_resumable(newest.manifest, self.experiment, self.folder.path)
            if self._is_finished(newest):
                return
        self.progress.phase("starting workers")
        async with contextlib.AsyncExitStack() as workers:
            async with self.stop.scope():
                spec = self.spec.resuming() if newest else self.spec
                session = await workers.enter_async_context(open_session(spec, self.progress.notice))
                if session.hybrid_engine:
                    session.hybrid_engine.raise_if_stopping = self.stop.raise_if_due
                await workers.enter_async_context(monitor.following(session))
                checkpoints = await Checkpoints.start(session, self.experiment, self.folder, self.progress.notice)
                state = await self._resume(checkpoints, itertools.chain([newest], candidates)) if newest else RunState()
            self.folder.continue_from(state.step)
            run = Run(session, state, self.experiment.steps, checkpoints, self.folder, monitor, self.stop)
            try:
                await run.carry_out(self.loop)
            finally:
                self._progressed |= checkpoints.step > state.step
        self.progress.notice(f"Done. The trained model is in {self.folder.model}, and {REPORT} is beside it")

    async def _resume(self, checkpoints: Checkpoints, candidates: Iterator[Checkpoint]) -> RunState:
        """Load the first candidate that is not damaged, warn of changes to the experiment, and return its state."""
        self.progress.phase("loading the checkpoint")
        while True:
            checkpoint = next(candidates)  # which raises InputError after the last
            check_resumable(checkpoint.manifest, self.experiment, self.folder.path)
            try:
                await checkpoints.load(checkpoint)
                break
            except DamagedError as error:
                self.progress.notice(f"Cannot use the checkpoint {checkpoint.path}: {error}")
        state, changed = checkpoint.manifest.state, changes(checkpoint.manifest.experiment, self.experiment)
        self.progress.notice(f"Resuming after step {state.step}, from {checkpoint.path}")
        for change in changed.values():
            self.progress.notice(f"Warning: this alters the experiment: {change}")
        return state.model_copy(update={"kl_coef": None}) if "algorithm.kl_coef" in changed else state

    def _is_finished(self, newest: Checkpoint) -> bool:
        """Return whether the last step is saved and exported. Raises InputError if so and the experiment differs."""
        if not newest.manifest.state.step == self.experiment.steps == self.folder.model_step():
            return False
        if changed := changes(newest.manifest.experiment, self.experiment):
            raise InputError(
                f"run.dir={self.folder.path} holds a finished run of another experiment: "
                f"{'; '.join(changed.values())}. Choose another run.dir, or raise run.steps to go on from it"
            )
        self.progress.notice(
            f"This run has finished its {self.experiment.steps} steps, and its model is in {self.folder.model}. "
            "Raise run.steps to go on, or choose another run.dir to start afresh"
        )
        return True

    def _stop_error(self, reason: str) -> BaseException:
        """Return the exception that ends a stopped run: Stopped, or RunError if time ran out with no new step saved."""
        if self.stop.out_of_time and not self._progressed:  # requeuing such a job would repeat for ever
            return RunError("the time limit came before one step had finished; raise run.time_limit_s, or the job's")
        if step := max(self.folder.checkpoints.steps(), default=0):
            return Stopped(f"Stopped by {reason}. The same command resumes after step {step}")
        return Stopped(f"Stopped by {reason} before the first step had finished")
