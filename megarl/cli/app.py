"""The `megarl` command. Heavy imports wait until the recipe has passed, so help and mistakes are quick."""

import io
import os
import signal
import sys
from typing import Annotated

import typer

from megarl.cli.text import printable
from megarl.errors import InputError, RunError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def commands() -> None:
    """RL post-training for language models on Megatron-Core, SGLang and Ray."""


@app.command()
def train(
    recipe: Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped recipe such as quickstart.")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="As in run.steps=10.")] = None,
) -> None:
    """Train a model with reinforcement learning."""
    from megarl.config.loading import load_recipe

    checked = load_recipe(recipe, overrides or [])

    import asyncio

    from megarl.cli.view import open_view
    from megarl.trainer.preflight import prepare

    try:
        with open_view() as view:
            view.phase("loading the data and the model")
            job = prepare(checked, view.notice)

            from megarl.trainer.run import run_job

            asyncio.run(run_job(job, view))
    except KeyboardInterrupt:
        raise RunError("interrupted before the last step, so no model was written") from None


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
