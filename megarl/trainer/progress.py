"""The interface through which a run reports its progress."""

from collections.abc import Mapping
from typing import Protocol

from megarl.config.secrets import hide, hide_in_name

AFTER_A_FAILURE = "saving after a failure"  # the phase in which a run that has failed keeps its last finished step


class Progress(Protocol):
    """A receiver of a run's notices, phases and step metrics, such as the terminal's display."""

    def notice(self, message: str) -> None:
        """Show a message that should stay on the screen, such as a warning."""

    def phase(self, name: str) -> None:
        """Show what the run is doing, such as generating or training."""

    def step(self, step: int, total: int, metrics: Mapping[str, float]) -> None:
        """Report that a step has ended, with its metrics. Step 0 is the validation before training."""


class SecretsHidden:
    """A `Progress` that hides the recipe's secrets, and passes everything on to another one."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def notice(self, message: str) -> None:
        self._progress.notice(hide(message))

    def phase(self, name: str) -> None:
        self._progress.phase(hide(name))

    def step(self, step: int, total: int, metrics: Mapping[str, float]) -> None:
        self._progress.step(step, total, {hide_in_name(name): value for name, value in metrics.items()})
