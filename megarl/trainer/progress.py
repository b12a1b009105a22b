"""What a run tells whoever is watching it."""

from collections.abc import Mapping
from typing import Protocol


class Progress(Protocol):
    def notice(self, message: str) -> None:
        """Something worth keeping on the screen."""

    def phase(self, name: str) -> None:
        """What the run is doing now."""

    def step(self, step: int, total: int, metrics: Mapping[str, float]) -> None:
        """A step has ended. Step 0 is the first validation."""
