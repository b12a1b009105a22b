"""Traces of chosen steps."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from megarl.cluster.workers import WorkerGroup
from megarl.config.schema import RunConfig
from megarl.training.group import LearnerGroup
from megarl.training.tracer import Tracer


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
