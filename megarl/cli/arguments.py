"""The command-line arguments that several commands share."""

from typing import Annotated

import typer

RecipeName = Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped recipe such as quickstart.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="As in run.steps=10.")]
