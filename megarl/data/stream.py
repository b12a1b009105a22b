"""The endless, seeded order in which training prompts are drawn."""

from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np

P = TypeVar("P")


class PromptStream(Generic[P]):
    """Each epoch visits every prompt once. The count `drawn` is the whole state."""

    def __init__(self, prompts: Sequence[P], seed: int, shuffle: bool, drawn: int = 0) -> None:
        self._prompts, self._seed, self._shuffle = prompts, seed, shuffle
        self._epoch, self._order = -1, np.arange(len(prompts))
        self.drawn = drawn

    def draw(self, count: int) -> dict[int, P]:
        """The next prompts by draw number. A draw may span epochs, so no row is ever left over."""
        numbers = range(self.drawn, self.drawn + count)
        self.drawn += count
        return {number: self._prompt(number) for number in numbers}

    def _prompt(self, number: int) -> P:
        epoch, position = divmod(number, len(self._prompts))
        if self._shuffle and epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.default_rng([self._seed, epoch]).permutation(len(self._prompts))
        return self._prompts[int(self._order[position])]
