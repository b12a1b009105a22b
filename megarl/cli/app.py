"""The `megarl` command. Heavy imports wait until the recipe has passed, so help and mistakes are quick."""

import io
import os
import signal
import sys
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Annotated

import typer

from megarl.cli.text import printable
from megarl.errors import InputError, RunError

if TYPE_CHECKING:
    from megarl.config.checks import Command
    from megarl.config.schema import Recipe
    from megarl.trainer.progress import Progress

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def commands() -> None:
    """RL post-training for language models on Megatron-Core, SGLang and Ray."""


RecipeName = Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped recipe such as quickstart.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="As in run.steps=10.")]


@app.command()
def train(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Train a model with reinforcement learning."""
    _run(recipe, overrides or [], "train")


@app.command("eval")
def evaluate(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Generate and score answers to data.val, without training."""
    _run(recipe, overrides or [], "eval")


@app.command()
def sft(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Fine-tune a model on conversations."""
    _run(recipe, overrides or [], "sft")


def _run(name: str, overrides: list[str], command: "Command") -> None:
    from megarl.config.loading import load_recipe

    recipe = load_recipe(name, overrides, command)

    import asyncio

    from megarl.cli.view import open_view

    try:
        with open_view() as view:
            view.phase("loading the data and the model")
            asyncio.run(_prepared(recipe, command, view))
    except KeyboardInterrupt:
        raise RunError(
            "interrupted before the end" + ("" if command == "eval" else ", so no model was written")
        ) from None


def _prepared(recipe: "Recipe", command: "Command", view: "Progress") -> Coroutine[None, None, None]:
    if command == "sft":
        from megarl.trainer.sft import prepare_sft, run_sft

        return run_sft(prepare_sft(recipe, view.notice), view)

    from megarl.trainer.preflight import prepare

    job = prepare(recipe, view.notice)

    from megarl.trainer.run import evaluate_job, run_job

    return run_job(job, view) if command == "train" else evaluate_job(job, view)


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")  # once set, starting a process draws no warning
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale lacks must not end a run
    signal.signal(signal.SIGTERM, _interrupt)
    try:
        app(prog_name="megarl")
    except InputError as error:
        _fail(str(error), 2)
    except RunError as error:
        _fail(str(error), 1)


def _interrupt(*_: object) -> None:
    """Do what Ctrl-C does, which ends the workers in order."""
    on_ctrl_c = signal.getsignal(signal.SIGINT)
    (on_ctrl_c if callable(on_ctrl_c) else signal.default_int_handler)(signal.SIGINT, None)


def _fail(message: str, status: int) -> None:
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(status)
