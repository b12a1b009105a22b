"""Running torch's profiler in the trainer's ranks, for the steps in `run.profile_steps`."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from torch import profiler

from megarl.cluster.workers import WorkerGroup
from megarl.config.run import RunConfig
from megarl.errors import RunError
from megarl.learners.group import LearnerGroup
from megarl.learners.learner import Learner
from megarl.trainer.logs.failures import current_failures


class Tracer:
    """A worker that runs torch's profiler in one rank's process."""

    def __init__(self) -> None:
        self._profile: profiler.profile | None = None

    def start(self) -> str | None:
        """Start profiling. Return the error's text if that fails, and otherwise None."""
        try:
            profile = profiler.profile(activities=profiler.supported_activities(), record_shapes=True)
            profile.start()
        except Exception as error:  # as when another profiler is running
            return str(error)
        self._profile = profile
        return None

    def save(self, file: Path) -> str | None:
        """Stop profiling, and write a trace that Perfetto opens. Return the error's text if that fails, or None."""
        if (profile := self._profile) is None:
            return None
        try:
            self.close()
            file.parent.mkdir(parents=True, exist_ok=True)
            profile.export_chrome_trace(str(file))
        except Exception as error:
            with contextlib.suppress(OSError):
                file.unlink()
            return str(error)
        return None

    def close(self) -> None:
        profile, self._profile = self._profile, None
        if profile is not None:
            profile.stop()


@contextlib.asynccontextmanager
async def traced(run: RunConfig, step: int, trained: Sequence[LearnerGroup]) -> AsyncIterator[None]:
    """Profile the block if `step` is in `run.profile_steps`, and write a trace for each chosen rank to `profiles/`.

    Models that share a process are in one trace, under the name of the first.
    """
    folder = Path(run.dir) / "profiles" / f"step_{step}"
    files = {
        process: folder / f"{group.spec.role.name}_rank_{rank}.json.gz"
        for group in reversed(trained if step in run.profile_steps else [])
        for rank, process in enumerate(group.ranks.processes)
        if run.profile_ranks == "all" or rank in run.profile_ranks
    }
    if not files:
        yield
        return
    tracers = await WorkerGroup.create("profiler", list(files), Tracer, [()] * len(files))
    reasons = await tracers.call(Tracer.start)
    yield
    # In torch 2.13, a gloo collective that ends after the profiler has stopped writes into the profiler's freed memory.
    for group in trained:
        await group.ranks.call(Learner.require)  # which waits for the all-gather of the updated weights
    failures = current_failures()
    failures.expect(folder.parent, "profiles/")
    reasons += await tracers.scatter(Tracer.save, [(file,) for file in files.values()])
    for reason in filter(None, reasons):
        failures.report("profiles/", RunError(reason))
