"""What a run tells whoever is watching it."""

from collections.abc import Mapping
from typing import Protocol

from megarl.config.secrets import hide, hide_in_name


class Progress(Protocol):
    def notice(self, message: str) -> None:
        """Something worth keeping on the screen."""

    def phase(self, name: str) -> None:
        """What the run is doing now."""

    def step(self, step: int, total: int, metrics: Mapping[str, float]) -> None:
        """A step has ended. Step 0 is the first validation."""


class SecretsHidden:
    """Passes everything on to another `Progress`, without the recipe's secrets."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def notice(self, message: str) -> None:
        self._progress.notice(hide(message))

    def phase(self, name: str) -> None:
        self._progress.phase(hide(name))

    def step(self, step: int, total: int, metrics: Mapping[str, float]) -> None:
        self._progress.step(step, total, {hide_in_name(name): value for name, value in metrics.items()})
