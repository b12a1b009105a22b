"""Logging to Weights & Biases."""

import contextlib
import secrets
import sys
from collections.abc import Iterator, Mapping

from megarl.config.trackers import WandbConfig
from megarl.trainer.logs.tracker import Tracker

_LOGIN_TIMEOUT_S = 30


class WandbLog(Tracker[WandbConfig]):
    NAME, TITLE, PACKAGES = "wandb", "Weights & Biases", "wandb"

    def _start(self, run_id: str | None) -> tuple[str, str]:
        with _without_arguments():
            import wandb

            self._run = wandb.init(
                project=self._config.project,
                name=self._run_name,
                entity=self._config.entity,
                id=run_id or secrets.token_hex(8),
                resume="allow",
                dir=self._folder.parent,
                config=self._recipe,
                # Saved code includes the script and git's diff, and either may hold a recipe with its secrets.
                settings=wandb.Settings(
                    console="off", silent=True, login_timeout=_LOGIN_TIMEOUT_S, save_code=False, disable_code=True
                ),
            )
        self._run.define_metric("*", step_metric="step")  # its own counter would refuse steps that are done again
        return self._run.id, self._run.url or f"offline, in {self._folder}"

    def _send(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({**metrics, "step": step})

    def _finish(self, failed: bool) -> None:
        self._run.finish(int(failed))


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
