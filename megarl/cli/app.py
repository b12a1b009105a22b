"""The `megarl` command. Heavy imports wait until the recipe has been checked, so help and errors come quickly."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
import typer.core

from megarl.cli import convert
from megarl.cli.arguments import Overrides, RecipeName
from megarl.cli.plan import plan
from megarl.cli.preview import preview
from megarl.cli.terminal import exit_statuses, printable
from megarl.errors import InputError

if TYPE_CHECKING:
    from megarl.cli.signals import StopSignals
    from megarl.config.checks import Command
    from megarl.config.schema import Recipe

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        print(f"megarl {metadata.version('megarl')}")
        raise typer.Exit


@app.callback()
def commands(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print megarl's version and exit.")
    ] = False,
) -> None:
    """RL post-training for language models on Megatron-Core, SGLang and Ray."""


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
def dpo(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Train a model on chosen and rejected answers, with DPO, IPO or SimPO."""
    _run(recipe, overrides or [], "dpo")


@app.command("reward-model")
def reward_model(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Train a reward model on chosen and rejected answers."""
    _run(recipe, overrides or [], "reward-model")


app.command()(preview)
app.command()(plan)
app.add_typer(convert.app, name="convert")


class _Verbatim(typer.core.TyperCommand):
    """A command that takes its arguments as they were typed. The usual parser would drop a `--` among them."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.args = args
        return args


@app.command(cls=_Verbatim)
def slurm(context: typer.Context) -> None:
    """Check a recipe, and queue it on Slurm."""
    script = Path(__file__).with_name("slurm_submit.sh")
    python = os.environ.get("MEGARL_PYTHON") or sys.executable
    os.execvpe("bash", ["bash", str(script), *context.args], os.environ | {"MEGARL_PYTHON": python})


@app.command(context_settings={"ignore_unknown_options": True})
def verl(
    arguments: Annotated[
        list[str], typer.Argument(metavar="KEY=VALUE...", help="Those of verl's main_ppo or sft_trainer.")
    ],
    print_only: Annotated[bool, typer.Option("--print", help="Write the equal recipe, and run nothing.")] = False,
) -> None:
    """Run a verl command line."""
    from megarl.cli.verl import print_recipe, recipe_to_run

    if print_only:
        print_recipe(arguments)
    else:
        _start(*recipe_to_run(arguments))


@app.command()
def report(
    run_dirs: Annotated[
        list[Path], typer.Argument(metavar="RUN_DIR...", help="The folders of runs, which may still be going.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(help="The page to write. Default: RUN_DIR/report.html or, for several runs, comparison.html."),
    ] = None,
) -> None:
    """Write an HTML report on a run, or one that compares several."""
    from megarl.cli.report import report_on

    report_on([folder.expanduser() for folder in run_dirs], output and output.expanduser())


@app.command()
def doctor(
    recipe: Annotated[str | None, typer.Argument(help="A recipe to try out. Without one, check the machine.")] = None,
    overrides: Overrides = None,
    sft: Annotated[bool, typer.Option("--sft", help="Try `megarl sft`, and not `megarl train`.")] = False,
    devices: Annotated[
        int | None, typer.Option(min=1, help="Use at most so many devices of a node. On a CPU they are processes.")
    ] = None,
) -> None:
    """Check this machine, or train a miniature of a recipe's model and check the result."""
    if recipe is None:
        if sft or devices:
            raise InputError("--sft and --devices have no effect without a recipe")
        from megarl.cli.doctor import examine

        problems = 0
        for finding in examine():
            print(printable(str(finding)), flush=True)
            if finding.level == "problem":
                problems += 1
        print(f"\n{problems or 'No'} problem{'' if problems == 1 else 's'} found.")
        raise typer.Exit(min(problems, 1))

    from megarl.cli.signals import StopSignals
    from megarl.trainer.commands import load

    command: Command = "sft" if sft else "train"
    loaded = load(recipe, overrides or [], command)
    with StopSignals(resumable=False) as signals:
        try_recipe(loaded, command, signals, devices)


def try_recipe(recipe: "Recipe", command: "Command", signals: "StopSignals", devices: int | None = None) -> None:
    """Run `megarl doctor RECIPE`, printing each check. Exit with status 1 at the first that fails."""
    from megarl.doctor.examination import examine_recipe

    signals.working = True
    if not examine_recipe(recipe, command, lambda line: print(printable(str(line)), flush=True), signals.stop, devices):
        raise typer.Exit(1)
    untried = "the real weights and their memory, the data, any images, the rewards and any agent"
    print(f"\nNo problems found. Not tried: {untried}.")


def _run(name: str, overrides: list[str], command: "Command") -> None:
    from megarl.trainer.commands import load

    _start(load(name, overrides, command), command)


def _start(recipe: "Recipe", command: "Command") -> None:
    from megarl.cli.signals import StopSignals

    with StopSignals(resumable=command != "eval") as signals:
        run_recipe(recipe, command, signals)


def run_recipe(recipe: "Recipe", command: "Command", signals: "StopSignals") -> None:
    """Prepare and run a loaded recipe, showing its progress on the terminal."""
    from megarl.cli.view import open_view
    from megarl.trainer.commands import prepared
    from megarl.trainer.stopping import run_without_exits

    with open_view() as view:
        view.phase("loading the data and the model")
        work = prepared(recipe, command, view, signals.stop)
        signals.working = True
        run_without_exits(work)


def main() -> None:
    with exit_statuses():
        app(prog_name="megarl")
