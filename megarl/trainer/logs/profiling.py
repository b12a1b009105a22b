"""torch's profiler in the trainer's ranks, for chosen steps."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from torch import profiler

from megarl.cluster.workers import WorkerGroup
from megarl.config.schema import RunConfig
from megarl.training.group import LearnerGroup


class Tracer:
    def __init__(self) -> None:
        self._profile: profiler.profile | None = None

    def start(self) -> None:
        self._profile = profiler.profile(activities=profiler.supported_activities(), record_shapes=True)
        self._profile.start()

    def save(self, file: Path) -> None:
        """As a trace that Perfetto opens."""
        profile = self._profile
        assert profile is not None
        self.close()
        file.parent.mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(str(file))

    def close(self) -> None:
        if self._profile is not None:
            self._profile.stop()
            self._profile = None


@contextlib.asynccontextmanager
async def traced(run: RunConfig, step: int, trained: Sequence[LearnerGroup]) -> AsyncIterator[None]:
    """Models that share a process are in one trace, under the name of the first."""
    folder = Path(run.dir) / "profiles" / f"step_{step}"
    files = {
        process: folder / f"{group.spec.role}_rank_{rank}.json.gz"
        for group in reversed(trained if step in run.profile_steps else [])
        for rank, process in enumerate(group.ranks.processes)
        if run.profile_ranks == "all" or rank in run.profile_ranks
    }
    if not files:
        yield
        return
    tracers = await WorkerGroup.create("profiler", list(files), Tracer, [()] * len(files))
    await tracers.call(Tracer.start)
    yield
    await tracers.scatter(Tracer.save, [(file,) for file in files.values()])
