"""`megarl.train`: a whole training run from Python."""

import os
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.cli.signals import saving_before_fatal_signals
from megarl.cli.view import Lines
from megarl.config.secrets import hiding_in_errors
from megarl.report.files import metric_lines
from megarl.trainer.commands import load, prepared
from megarl.trainer.progress import Progress
from megarl.trainer.stopping import Stop, run_without_exits


@dataclass(frozen=True)
class Result:
    """What a finished run left in its run folder."""

    folder: Path
    model: Path  # a Hugging Face folder
    metrics: list[dict[str, Any]]  # the rows of metrics.jsonl


@hiding_in_errors()
def train(
    recipe: str | os.PathLike[str] | Mapping[str, Any], *overrides: str, progress: Progress | None = None
) -> Result:
    """Start or resume a run, as the command `megarl train` does. Raises InputError, RunError or Stopped.

    On Ctrl-C the last finished step is saved, and KeyboardInterrupt is then raised.
    """
    loaded = load(recipe if isinstance(recipe, Mapping) else os.fspath(recipe), overrides, "train")
    stop = Stop(time.time())
    work = prepared(loaded, "train", Lines() if progress is None else progress, stop)
    # Run on another thread, since in a notebook this one already has an event loop.
    with saving_before_fatal_signals(stop), ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(run_without_exits, work).result()
        except KeyboardInterrupt:
            stop.request("SIGINT")
            raise
    folder = Path(loaded.run.dir)
    try:
        metrics = [row for row, _ in metric_lines(folder) if row]
    except OSError:  # the run has already warned that it cannot use the metrics file
        metrics = []
    return Result(folder, folder / "hf", metrics)
