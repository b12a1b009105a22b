"""Measure the time that a step spends in the driver, Ray and bookkeeping, and the command's start-up time.

python benchmarks/overhead.py [key=value ...]

Overhead is the part of a step in which no trainer or engine is inside a call. It includes scoring and logging.
"""

import asyncio
import gc
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from megarl.cluster.workers import WorkerGroup
from megarl.trainer.stopping import Stop

from measuring import MEGARL, Quiet, begin, gsm8k_job, report


class Stopwatch:
    """A worker that appends to a file the start and end time of every call that its process handles."""

    def __init__(self, file: Path) -> None:
        from megarl.cluster.host import Host

        # Patch the instance and not the class, since Ray's subclass has its own copy of each method.
        (host,) = (found for found in gc.get_objects() if Host in type(found).__mro__)
        run = host._run

        async def timed(function: Any, args: Any, **_: Any) -> Any:
            begun = time.monotonic()
            try:
                return await run(function, args)
            finally:
                with file.open("a") as lines:
                    print(begun, time.monotonic(), file=lines)

        host._run = timed


def idle_seconds(calls: list[list[float]], start: float, stop: float) -> float:
    idle, busy_until = 0.0, start
    for begun, ended in sorted([*(call for call in calls if call[0] < stop), [stop, stop]]):
        idle, busy_until = idle + max(begun - busy_until, 0), max(busy_until, ended)
    return idle


def measure_steps(scratch: Path, keys: list[str]) -> None:
    import torch

    from megarl.hybrid_engine.startup import start_workers
    from megarl.trainer.loops.rl import run_rl

    async def with_stopwatches(cluster: Any, *args: Any) -> Any:
        await WorkerGroup.create("stopwatch", cluster.processes, Stopwatch, [(file,)] * len(cluster.processes))
        return await start_workers(cluster, *args)

    devices, file, progress = min(torch.cuda.device_count() or 2, 2), scratch / "calls", Quiet()
    job = gsm8k_job(scratch, (4, 8, 32), 2, [f"cluster.devices_per_node={devices}", *keys])
    with patch("megarl.trainer.session.start_workers", with_stopwatches):
        asyncio.run(run_rl(job, progress, Stop()))
    calls = [list(map(float, line.split())) for line in file.read_text().splitlines()]
    start, *_, stop = progress.ends
    idle, step = idle_seconds(calls, start, stop) / job.steps, (stop - start) / job.steps
    figure = f"{idle:.3f} s of {step:.2f} s: {idle / step:.1%}"
    report(f"Driver, Ray and bookkeeping, {job.recipe.cluster.devices} device(s)", figure)


def measure_command(arguments: str, status: int) -> None:
    def once() -> float:
        begun = time.perf_counter()
        if (ended := subprocess.run([*MEGARL, *arguments.split()], capture_output=True)).returncode != status:
            sys.exit(ended.stderr.decode())
        return time.perf_counter() - begun

    seconds = median(once() for _ in range(5))
    report(f"megarl {arguments}", f"{seconds:.2f} s")


if __name__ == "__main__":
    begin("ray")
    measure_command("--help", 0)
    measure_command("train quickstart run.stepz=1", 2)
    with tempfile.TemporaryDirectory() as folder:
        measure_steps(Path(folder), sys.argv[1:])
