"""The endless, seeded order in which training prompts are drawn."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

P = TypeVar("P")


class PromptStream(Generic[P]):
    """Each epoch visits every prompt once. `drawn` and `untrained` are the whole state."""

    def __init__(self, prompts: Sequence[P], seed: int, shuffle: bool, salt: int = 0) -> None:
        self._prompts, self._seed, self._shuffle, self._salt = prompts, seed, shuffle, salt
        self._epoch, self._order = -1, np.arange(len(prompts))
        self.drawn, self.untrained = 0, set[int]()  # the draw numbers below `drawn` that no step has used up
        self._again = deque[int]()

    def resume(self, drawn: int, untrained: Iterable[int], state: Mapping[str, Any]) -> None:
        self.drawn, self.untrained = drawn, set(untrained)
        self._again = deque(sorted(self.untrained))

    def draw(self, count: int) -> dict[int, P]:
        """The next prompts by draw number, beginning with any that an earlier attempt drew and did not train on.

        A draw may span epochs, so no row is ever left over.
        """
        numbers = [self._again.popleft() for _ in range(min(count, len(self._again)))]
        new = range(self.drawn, self.drawn + count - len(numbers))
        self.drawn = new.stop
        self.untrained.update(new)
        self._choose(new)
        return {number: self._prompt(number) for number in (*numbers, *new)}

    def use_up(self, numbers: Iterable[int]) -> None:
        self.untrained.difference_update(numbers)

    def _choose(self, numbers: range) -> None:
        """Here a draw's number alone decides its prompt."""

    def _prompt(self, number: int) -> P:
        epoch, position = divmod(number, len(self._prompts))
        if self._shuffle and epoch != self._epoch:
            random = np.random.default_rng([self._seed, epoch, 0, self._salt])
            self._epoch, self._order = epoch, random.permutation(len(self._prompts))
        return self._prompts[int(self._order[position])]
