"""Measure the time that a step spends in the driver, Ray and bookkeeping, and the command's start-up time.

python benchmarks/overhead.py [key=value ...]

Overhead is the part of a step in which no trainer or engine is working. It includes scoring and logging. The first
step is reported apart, since it includes warming up.
"""

import asyncio
import gc
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from megarl.cluster.workers import WorkerGroup
from megarl.trainer.stopping import Stop

from measuring import MEGARL, Quiet, begin, gsm8k_job, report


class Stopwatch:
    """A worker that appends to a file the start and end time of all the work that its process does."""

    def __init__(self, file: Path) -> None:
        from megarl.cluster.host import Host
        from megarl.rollout.transformers.engine import TransformersEngine

        self._file = file
        # Patch the instance and not the class, since Ray's subclass has its own copy of each method.
        (host,) = (found for found in gc.get_objects() if Host in type(found).__mro__)
        host._run = self._timed(host._run)
        # This engine decodes in a task of its own, and the call that waits for its answers cannot start during a pass.
        patch.object(TransformersEngine, "_decode_all", self._timed(TransformersEngine._decode_all)).start()

    def _timed(self, work: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        async def timed(*args: Any) -> Any:
            begun = time.monotonic()
            try:
                return await work(*args)
            finally:
                with self._file.open("a") as lines:
                    print(begun, time.monotonic(), file=lines)

        return timed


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
    job = gsm8k_job(scratch, (4, 8, 32), 4, [f"cluster.devices_per_node={devices}", *keys])
    with patch("megarl.trainer.session.start_workers", with_stopwatches):
        asyncio.run(run_rl(job, progress, Stop()))
    calls = [list(map(float, line.split())) for line in file.read_text().splitlines()]
    for name, ends in {"the first step": progress.ends[:2], "a later step": progress.ends[1:]}.items():
        steps = len(ends) - 1
        idle, step = idle_seconds(calls, ends[0], ends[-1]) / steps, (ends[-1] - ends[0]) / steps
        figure = f"{idle:.3f} s of {step:.2f} s: {idle / step:.1%}"
        report(f"Overhead of {name}, {job.recipe.cluster.devices} device(s)", figure)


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
