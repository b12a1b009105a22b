"""The `megarl` command. Heavy imports wait until the recipe has passed, so help and mistakes are quick."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from megarl.cli.terminal import exit_statuses, printable
from megarl.errors import InputError

if TYPE_CHECKING:
    from megarl.cli.signals import StopSignals
    from megarl.config.checks import Command
    from megarl.config.schema import Recipe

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


@app.command()
def plan(
    recipe: RecipeName,
    overrides: Overrides = None,
    device: Annotated[str | None, typer.Option(help="A GPU such as h100, a memory size such as 48GiB, or cpu.")] = None,
    host_memory: Annotated[
        str | None, typer.Option(help="A node's, such as 2TiB. Otherwise it is not checked.")
    ] = None,
    search: Annotated[bool, typer.Option("--search", help="Rank the layouts that fit, and print the best.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say whether a run fits its devices, and how it is laid out. Starts nothing."""
    import json

    from megarl.cli.plan import plan_lines
    from megarl.planner.hardware import likely_device, memory_size, named_device
    from megarl.planner.layouts import suggesting_layouts
    from megarl.planner.plan import make_plan
    from megarl.trainer.commands import load

    loaded = load(recipe, overrides or [], "plan")
    hardware = likely_device(loaded.cluster) if device is None else named_device(device)
    with suggesting_layouts():
        made = make_plan(
            loaded, hardware, memory_size(host_memory, "--host-memory takes") if host_memory else None, search
        )
    print(json.dumps(made, indent=2) if as_json else printable("\n".join(plan_lines(made))))


@app.command(context_settings={"ignore_unknown_options": True})
def verl(
    arguments: Annotated[list[str], typer.Argument(metavar="KEY=VALUE...", help="Those of verl.trainer.main_ppo.")],
    print_only: Annotated[bool, typer.Option("--print", help="Write the equal recipe, and run nothing.")] = False,
) -> None:
    """Run a verl command line."""
    from megarl.cli.verl import print_recipe, recipe_to_run

    if print_only:
        print_recipe(arguments)
    else:
        _start(*recipe_to_run(arguments))


@app.command()
def report(run_dir: Annotated[Path, typer.Argument(help="The folder of a run, which may still be going.")]) -> None:
    """Write report.html in a run folder."""
    from megarl.report.page import write_report

    try:
        file, trouble = write_report(run_dir.expanduser())
    except OSError as error:
        raise InputError(f"cannot report on {run_dir}: {error}") from None
    print(printable("\n".join([*(f"Warning: {own.finding} {own.advice}" for own in trouble), f"Wrote {file}"])))


@app.command()
def doctor() -> None:
    """Check this machine and installation, and say how to fix what is wrong."""
    from megarl.cli.doctor import examine

    problems = 0
    for finding in examine():
        print(printable(str(finding)), flush=True)
        problems += finding.level == "problem"
    print(f"\n{problems or 'No'} problem{'' if problems == 1 else 's'} found.")
    raise typer.Exit(min(problems, 1))


def _run(name: str, overrides: list[str], command: "Command") -> None:
    from megarl.trainer.commands import load

    _start(load(name, overrides, command), command)


def _start(recipe: "Recipe", command: "Command") -> None:
    from megarl.cli.signals import StopSignals

    with StopSignals(resumable=command != "eval") as signals:
        run_recipe(recipe, command, signals)


def run_recipe(recipe: "Recipe", command: "Command", signals: "StopSignals") -> None:
    import asyncio

    from megarl.cli.view import open_view
    from megarl.trainer.commands import prepared

    with open_view() as view:
        view.phase("loading the data and the model")
        work = prepared(recipe, command, view, signals.stop)
        signals.working = True
        asyncio.run(work)


def main() -> None:
    with exit_statuses():
        app(prog_name="megarl")
