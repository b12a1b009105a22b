"""`megarl.train` and its kin: a whole run from Python."""

import contextvars
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.api.notebook import NotebookView, in_notebook
from megarl.api.objects import PythonObjects, with_rows_set_apart
from megarl.cli.signals import saving_before_fatal_signals
from megarl.cli.view import Lines
from megarl.config.checks import Command
from megarl.config.schema import Recipe
from megarl.config.secrets import hiding_in_errors
from megarl.errors import InputError
from megarl.report.files import metric_lines
from megarl.trainer.commands import load, prepared
from megarl.trainer.progress import Progress
from megarl.trainer.stopping import Stop, run_without_exits

RecipeSource = str | os.PathLike[str] | Mapping[str, Any]
Function = Callable[..., Any] | str  # or its name, as a recipe would have it
Reward = Function | Sequence[Function] | Mapping[str, Any]
Tools = Sequence[Function | Mapping[str, Any]]
Rows = Any  # a list of dicts, an Arrow table, a data frame, a Hugging Face `Dataset`, a path, or a list of those


@dataclass(frozen=True)
class Result:
    """What a finished run left in its run folder."""

    folder: Path
    model: Path  # a Hugging Face folder
    metrics: list[dict[str, Any]]  # the rows of metrics.jsonl


def train(
    recipe: RecipeSource,
    *overrides: str,
    reward: Reward | None = None,
    train: Rows = None,
    val: Rows = None,
    tools: Tools | None = None,
    env: Function | None = None,
    progress: Progress | None = None,
) -> Result:
    """Start or resume a run, as the command `megarl train` does. Raises InputError, RunError or Stopped.

        rows = [{"prompt": "What is 4 + 9?", "answer": "13"}]
        megarl.train("quickstart", train=rows, reward=lambda completion, answer: answer in completion)

    Each keyword replaces what the recipe has. On Ctrl-C the last finished step is saved, and KeyboardInterrupt is then
    raised.
    """
    given = {"reward": reward, "train": train, "val": val, "tools": tools, "env": env}
    return _result(_run("train", recipe, overrides, given, progress))


def sft(
    recipe: RecipeSource,
    *overrides: str,
    train: Rows = None,
    val: Rows = None,
    tools: Tools | None = None,
    progress: Progress | None = None,
) -> Result:
    """Fine-tune a model on conversations, as the command `megarl sft` does. The arguments are those of `train`."""
    return _result(_run("sft", recipe, overrides, {"train": train, "val": val, "tools": tools}, progress))


def dpo(
    recipe: RecipeSource, *overrides: str, train: Rows = None, val: Rows = None, progress: Progress | None = None
) -> Result:
    """Train a model on chosen and rejected answers, as the command `megarl dpo` does."""
    return _result(_run("dpo", recipe, overrides, {"train": train, "val": val}, progress))


def evaluate(
    recipe: RecipeSource,
    *overrides: str,
    reward: Reward | None = None,
    val: Rows = None,
    tools: Tools | None = None,
    env: Function | None = None,
    progress: Progress | None = None,
) -> dict[str, float]:
    """Generate and score answers to the validation rows, as the command `megarl eval` does. Return the metrics."""
    from megarl.trainer.loops.evaluation import evaluation_metrics

    given = {"reward": reward, "val": val, "tools": tools, "env": env}
    return evaluation_metrics(_run("eval", recipe, overrides, given, progress))


@hiding_in_errors()
def _run(
    command: Command,
    recipe: RecipeSource,
    overrides: Sequence[str],
    given: Mapping[str, Any],
    progress: Progress | None,
) -> Recipe:
    if strays := [override for override in overrides if not isinstance(override, str)]:
        kind = type(strays[0]).__name__
        raise InputError(f"after the recipe come overrides as text, and not a {kind}; write {', '.join(given)} by name")
    source = with_rows_set_apart(recipe) if isinstance(recipe, Mapping) else os.fspath(recipe)
    if progress is None:
        progress = NotebookView() if in_notebook() else Lines()
    objects, stop, outcome = PythonObjects(given, trains=command != "eval"), Stop(time.time()), "stopped"
    try:
        with objects.removed_if_refused():
            loaded = load(source, overrides, command, objects.store)
            work = prepared(loaded, command, progress, stop)
        # Run on another thread, since in a notebook this one already has an event loop. The context names the cell.
        with saving_before_fatal_signals(stop), ThreadPoolExecutor(1) as thread:
            try:
                thread.submit(contextvars.copy_context().run, run_without_exits, work).result()
            except KeyboardInterrupt:
                stop.request("SIGINT")
                raise
        outcome = "done"
    finally:
        if isinstance(progress, NotebookView):
            progress.end(outcome)
    return loaded


def _result(recipe: Recipe) -> Result:
    folder = Path(recipe.run.dir)
    try:
        metrics = [row for row, _ in metric_lines(folder) if row]
    except OSError:  # the run has already warned that it cannot use the metrics file
        metrics = []
    return Result(folder, folder / "hf", metrics)
