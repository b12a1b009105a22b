"""Weights & Biases. The run folder has the same metrics, so a failure here is a warning and training goes on."""

import contextlib
import secrets
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from megarl.config.schema import Recipe

_LOGIN_TIMEOUT_S = 30
_PRIVATE_SECTIONS = ("agent", "reward")  # they may hold a secret under a key that does not look like one


class WandbLog:
    """Sends a run's metrics to Weights & Biases. Without `run.wandb` it does nothing."""

    def __init__(self, recipe: Recipe, notice: Callable[[str], None]) -> None:
        self._recipe, self._notice = recipe, notice
        self._run: Any = None

    def open(self) -> None:
        """Start the Weights & Biases run or, if the run folder holds the id of one, resume that."""
        config, folder = self._recipe.run.wandb, Path(self._recipe.run.dir)
        if config is None or self._run is not None:
            return
        shown = self._recipe.without_secrets()
        with self._disabled_on_failure(), _without_arguments():
            import wandb

            if not (file := folder / "wandb" / "id").exists():
                file.parent.mkdir(exist_ok=True)
                file.write_text(secrets.token_hex(8))
            self._run = wandb.init(
                project=config.project,
                name=config.name or folder.name,
                entity=config.entity,
                id=file.read_text().strip(),
                resume="allow",
                dir=folder,
                config={name: section for name, section in shown.items() if name not in _PRIVATE_SECTIONS},
                # Saved code includes the script and git's diff, and either may hold a recipe with its secrets.
                settings=wandb.Settings(
                    console="off", silent=True, login_timeout=_LOGIN_TIMEOUT_S, save_code=False, disable_code=True
                ),
            )
            self._run.define_metric("*", step_metric="step")  # its own counter would refuse steps that are done again
            self._notice(f"Weights & Biases: {self._run.url or f'offline, in {file.parent}'}")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._run is not None:
            with self._disabled_on_failure():
                self._run.log({**metrics, "step": step})

    def close(self, failed: bool) -> None:
        if self._run is not None:
            with self._disabled_on_failure():
                self._run.finish(int(failed))

    @contextlib.contextmanager
    def _disabled_on_failure(self) -> Iterator[None]:
        """Turn an exception in the block into a warning, and stop logging to Weights & Biases."""
        try:
            yield
        except Exception as error:  # wandb's errors, and those of its service and the network
            self._run, hint = None, "; run `pip install wandb`" if isinstance(error, ImportError) else ""
            self._notice(f"Warning: going on without Weights & Biases: {error}{hint}")


@contextlib.contextmanager
def _without_arguments() -> Iterator[None]:
    """Hide the command-line arguments for the block.

    wandb 0.32 records `sys.argv`, and has no setting to turn off only that. The recipe that it is sent has the same
    information.
    """
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    finally:
        sys.argv = arguments
