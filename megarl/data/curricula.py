"""Curricula: the protocols for `data.sampler` and `data.generator`, and the built-in ones."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from megarl.trajectory import Prompt


class Outcome(NamedTuple):
    """The rewards that one prompt's responses got in a step, as a sampler or a generator is told them."""

    row: int | None  # its position among the training prompts; None for a generated one
    prompt: Prompt
    rewards: list[float]  # of its answers, less any whose scoring failed; never empty


class Sampler(Protocol):
    """Chooses which training rows each step uses. It is built as `Sampler(prompts, **data.sampler_args)`."""

    state: Any  # all that it must remember, as JSON data. A resumed run assigns it

    def choose(self, rows: range, count: int, random: np.random.Generator) -> ArrayLike:
        """Return `count` row indices from the range `rows`."""

    def observe(self, results: Sequence[Outcome]) -> None:
        """Learn from the outcomes of a step's prompts. This is called once for each step."""


class Generator(Protocol):
    """Makes up new training problems as the run goes. It is built as `Generator(**data.generator_args)`."""

    state: Any

    def generate(self, count: int, random: np.random.Generator) -> Sequence[dict[str, Any]]:
        """Return up to `count` new rows, as dicts with a data file's columns. The data files supply the rest."""

    def observe(self, results: Sequence[Outcome]) -> None: ...


class PassRate:
    """A sampler that prefers rows solved about half of the time, since a group with equal rewards teaches nothing.

    A row's weight is `floor` + 4p(1 - p), for a moving average p of its pass rate. An unseen row has the highest.
    """

    def __init__(self, _prompts: Sequence[Prompt], threshold: float = 0.5, floor: float = 0.05, memory: float = 0.5):
        if not (floor > 0 and 0 <= memory < 1):
            raise ValueError("floor must be above 0, and memory from 0 to below 1")
        self._threshold, self._floor, self._memory = float(threshold), floor, memory
        self.state: dict[str, float] = {}  # each row's pass rate, by its index

    def choose(self, rows: range, count: int, random: np.random.Generator) -> ArrayLike:
        rates = np.full(len(rows), 0.5)
        for row, rate in self.state.items():
            if int(row) in rows:
                rates[int(row) - rows.start] = rate
        weights = self._floor + 4 * rates * (1 - rates)
        return rows.start + random.choice(len(rows), count, replace=count > len(rows), p=weights / weights.sum())

    def observe(self, results: Sequence[Outcome]) -> None:
        for row, _, rewards in results:
            if row is not None:
                rate = fmean(reward >= self._threshold for reward in rewards)
                self.state[str(row)] = self._memory * self.state.get(str(row), rate) + (1 - self._memory) * rate


class HarderSums:
    """A generator of sums of two numbers up to `largest`, which doubles when a step's mean reward reaches `target`."""

    def __init__(self, largest: int = 20, target: float = 0.7, share: float = 0.5, system: str = "Answer briefly."):
        if not (largest >= 1 and 0 < share <= 1):
            raise ValueError("largest must be at least 1, and share above 0 and at most 1")
        self._target, self._share, self._system = float(target), share, system
        self.state = {"largest": int(largest)}

    def generate(self, count: int, random: np.random.Generator) -> Sequence[dict[str, Any]]:
        pairs = random.integers(1, self.state["largest"], (max(round(count * self._share), 1), 2), endpoint=True)
        return [
            {
                "data_source": "sums",
                "prompt": [{"role": "system", "content": self._system}, {"role": "user", "content": f"{a} + {b} ="}],
                "answer": a + b,
                "extra_info": dict(self.state),
            }
            for a, b in pairs.tolist()
        ]

    def observe(self, results: Sequence[Outcome]) -> None:
        current = [
            outcome.rewards for outcome in results if outcome.row is None and outcome.prompt.extra_info == self.state
        ]
        if current and fmean(map(fmean, current)) >= self._target:
            self.state = {"largest": min(2 * self.state["largest"], 10**18)}


SAMPLERS = {"pass_rate": PassRate}
GENERATORS = {"harder_sums": HarderSums}
