"""Training from Python."""

import asyncio
import os
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.cli.view import Lines
from megarl.cluster.devices import tune_this_process
from megarl.config.loading import load_recipe
from megarl.config.schema import Recipe
from megarl.planner.layouts import suggesting_layouts
from megarl.report.files import metric_lines
from megarl.trainer.progress import Progress


@dataclass(frozen=True)
class Result:
    folder: Path
    model: Path  # a Hugging Face folder
    metrics: list[dict[str, Any]]  # the rows of metrics.jsonl


def train(
    recipe: str | os.PathLike[str] | Mapping[str, Any] | Recipe, *overrides: str, progress: Progress | None = None
) -> Result:
    """As `megarl train`. Raises InputError or RunError. Ctrl-C saves the last finished step, and is raised."""
    given = recipe.model_dump(mode="json") if isinstance(recipe, Recipe) else recipe
    with suggesting_layouts():
        loaded = load_recipe(given if isinstance(given, Mapping) else os.fspath(given), overrides)
    tune_this_process()
    _run(loaded, Lines() if progress is None else progress)
    folder = Path(loaded.run.dir)
    return Result(folder, folder / "hf", [row for row, _ in metric_lines(folder) if row])


def _run(recipe: Recipe, progress: Progress) -> None:
    """On a thread of its own, since a notebook's already has an event loop."""
    from megarl.trainer.courses.rl import run_job
    from megarl.trainer.preflight.prepare import prepare
    from megarl.trainer.stopping import Stop

    stop, job = Stop(time.time()), prepare(recipe, progress.notice)
    with ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(asyncio.run, run_job(job, progress, stop)).result()
        except KeyboardInterrupt:
            stop.request("SIGINT")
            raise
