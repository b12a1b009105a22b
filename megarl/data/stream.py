"""The endless, seeded stream of training prompts: files mixed by weight, a sampler's rows, a generator's problems."""

import contextlib
import itertools
import json
import operator
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from megarl.config.plugins import built_in_or_custom
from megarl.config.schema import DataConfig
from megarl.data.curricula import GENERATORS, SAMPLERS, Generator, Outcome, Sampler
from megarl.errors import InputError, RunError
from megarl.trajectory import Trajectory, by_group

P = TypeVar("P")
_Source = int | dict[str, Any]  # a row's position, or a generated record


class _Epochs:
    """An endless order over a range of rows, in which each epoch visits every row once, shuffled if asked."""

    def __init__(self, rows: range, seed: int, shuffle: bool, salt: int = 0) -> None:
        self._rows, self._seed, self._shuffle, self._salt = rows, seed, shuffle, salt
        self._epoch, self.drawn = -1, 0

    def draw(self, count: int) -> list[int]:
        """Return the next `count` rows. A draw may span epochs, so no row is ever left over."""
        self.drawn += count
        return [self.row(number) for number in range(self.drawn - count, self.drawn)]

    def row(self, number: int) -> int:
        epoch, position = divmod(number, len(self._rows))
        if self._shuffle and epoch != self._epoch:
            random = np.random.default_rng([self._seed, epoch, 0, self._salt])
            self._epoch, self._order = epoch, random.permutation(len(self._rows))
        return self._rows[int(self._order[position]) if self._shuffle else position]


class PromptStream(Generic[P]):
    """Supplies each step's prompts in a seeded order that a checkpoint can resume. Every draw has a running number.

    `sizes` counts each file's prompts. `make` turns a generated record into a prompt, or None if it is too long.
    """

    def __init__(
        self,
        prompts: Sequence[P],
        sizes: Sequence[int],
        config: DataConfig,
        seed: int,
        make: Callable[[dict[str, Any]], P | None] = lambda _: None,
    ) -> None:
        self.drawn, self.untrained = 0, set[int]()  # the draw numbers below `drawn` that no step has used up
        self._prompts, self._seed, self._to_repeat = prompts, seed, deque[int]()
        self._unmixed = _Epochs(range(len(prompts)), seed, config.shuffle)  # for a draw whose source is not recorded
        edges = [0, *itertools.accumulate(sizes if config.weights else [len(prompts)])]
        self._parts = [range(start, stop) for start, stop in itertools.pairwise(edges)]
        self._shares = np.array(config.weights or [1.0]) / sum(config.weights or [1.0])
        self._orders = [_Epochs(rows, seed, config.shuffle, salt=i) for i, rows in enumerate(self._parts)]
        self._credit = np.zeros(len(self._parts))  # the draws that each file is owed under `data.weights`
        self._config, self._make = config, make
        self._sources: dict[int, _Source] = {}  # the row or generated record behind each untrained draw
        self._sampler: Sampler | None = _build("sampler", config.sampler, SAMPLERS, config.sampler_args, prompts)
        self._generator: Generator | None = _build("generator", config.generator, GENERATORS, config.generator_args)

    def resume(self, drawn: int, untrained: Iterable[int], state: Mapping[str, Any]) -> None:
        """Restore the stream from a checkpoint. The draws in `untrained` are handed out again first.

        A mixture, sampler or generator that the recipe has since added or changed starts afresh.
        """
        self.drawn, self.untrained = drawn, set(untrained)
        self._to_repeat = deque(sorted(self.untrained))
        state = json.loads(json.dumps(state))  # a copy, since a plug-in may change its part in place
        positions = state.get("positions", [drawn])
        if len(positions) == len(self._parts):
            self._credit += state.get("credit", 0)
            for order, position in zip(self._orders, positions, strict=True):
                order.drawn = position
        self._sources = {int(number): source for number, source in state.get("sources", {}).items()}
        for key, plugin in self._plugins():
            if self._label(key) in state:
                plugin.state = state[self._label(key)]

    def state(self) -> dict[str, Any]:
        """Return the mixture's, the sampler's and the generator's state as JSON data, for a checkpoint."""
        if self._config.weights is None and not self._plugins():
            return {}
        sources = {str(number): source for number, source in self._sources.items()}
        mixture = {"positions": [o.drawn for o in self._orders], "credit": self._credit.tolist(), "sources": sources}
        plugins = {self._label(key): getattr(plugin, "state", None) for key, plugin in self._plugins()}
        copy: dict[str, Any] = _as_json(mixture | plugins, "the `state` of data.sampler and data.generator")
        return copy

    def draw(self, count: int) -> dict[int, P]:
        """Return the next `count` prompts by draw number, beginning with any that a resumed run had not trained on."""
        numbers = [self._to_repeat.popleft() for _ in range(min(count, len(self._to_repeat)))]
        new = range(self.drawn, self.drawn + count - len(numbers))
        self.drawn = new.stop
        self.untrained.update(new)
        self._choose(new)
        return {number: self._prompt(number) for number in (*numbers, *new)}

    def put_back(self, numbers: Iterable[int]) -> None:
        """Return drawn prompts, by draw number, so that `draw` gives them again before any new prompt."""
        self._to_repeat = deque(sorted([*self._to_repeat, *numbers]))

    def observe(self, trajectories: Iterable[Trajectory]) -> None:
        """Tell the sampler and the generator the rewards of a step's prompts. Call this before `mark_consumed`."""
        if not self._plugins():
            return
        results = []
        for group in by_group(t for t in trajectories if t.reward is not None):
            source, rewards = self._sources.get(group[0].group), [t.reward or 0.0 for t in group]
            results.append(Outcome(source if isinstance(source, int) else None, group[0].prompt, rewards))
        for key, plugin in self._plugins():
            with _reporting_errors_of(key):
                plugin.observe(results)

    def mark_consumed(self, numbers: Iterable[int]) -> None:
        """Mark these draws as consumed, so that a resumed run does not repeat them."""
        self.untrained.difference_update(numbers)
        self._sources = {number: source for number, source in self._sources.items() if number in self.untrained}

    def _choose(self, numbers: range) -> None:
        random = np.random.default_rng([self._seed, numbers.start, 1])
        records = self._generated(len(numbers), random)
        parts = [self._next_part() for _ in numbers[len(records) :]]
        rows = {part: iter(self._rows(part, parts.count(part), random)) for part in sorted(set(parts))}
        sources: list[_Source] = [*records, *(next(rows[part]) for part in parts)]
        self._sources.update(zip(numbers, sources, strict=True))

    def _prompt(self, number: int) -> P:
        source = self._sources.get(number)
        if isinstance(source, int):
            return self._prompts[source % len(self._prompts)]  # the files may have shrunk since a checkpoint
        made = None if source is None else self._make(source)
        return self._prompts[self._unmixed.row(number)] if made is None else made

    def _next_part(self) -> int:
        """Return the index of the file furthest behind its weight, so that every step keeps the mixture."""
        self._credit += self._shares
        part = int(self._credit.argmax())
        self._credit[part] -= 1
        return part

    def _rows(self, part: int, count: int, random: np.random.Generator) -> list[int]:
        if self._sampler is None:
            return self._orders[part].draw(count)
        with _reporting_errors_of("sampler"):
            rows = list(map(operator.index, np.asarray(self._sampler.choose(self._parts[part], count, random))))
        if len(rows) != count or any(row not in self._parts[part] for row in rows):
            raise InputError(f"data.sampler was asked for {count} of {self._parts[part]}, and chose {rows!r:.200}")
        return rows

    def _generated(self, count: int, random: np.random.Generator) -> list[dict[str, Any]]:
        if self._generator is None or not count:
            return []
        with _reporting_errors_of("generator"):
            records = list(self._generator.generate(count, random))
        if len(records) > count or not all(isinstance(record, dict) for record in records):
            raise InputError(f"data.generator was asked for up to {count} rows as dicts, and gave {records!r:.200}")
        return [record for record in _as_json(records, "the rows of data.generator") if self._make(record) is not None]

    def _label(self, key: str) -> str:
        """Return the checkpoint key for a plug-in's state.

        It has the class's name, so another class does not get it.
        """
        return f"{key} {getattr(self._config, key).rpartition(':')[2]}"

    def _plugins(self) -> list[tuple[str, Sampler | Generator]]:
        both = (("sampler", self._sampler), ("generator", self._generator))
        return [(key, plugin) for key, plugin in both if plugin is not None]


def _build(
    key: str, name: str | None, built_in: Mapping[str, Callable[..., Any]], kwargs: Mapping[str, Any], *args: Any
) -> Any:
    if name is None:
        return None
    kind = built_in_or_custom(f"data.{key}", name, built_in)
    try:
        plugin = kind(*args, **kwargs)
    except Exception as error:
        raise InputError(f"data.{key}={name} cannot be built from data.{key}_args: {error}") from None
    for method in ("choose" if key == "sampler" else "generate", "observe"):
        if not callable(getattr(plugin, method, None)):
            raise InputError(f"data.{key}={name} has no method `{method}`")
    return plugin


@contextlib.contextmanager
def _reporting_errors_of(key: str) -> Iterator[None]:
    """Turn an exception from the user's sampler or generator into a RunError that names its recipe key."""
    try:
        yield
    except Exception:
        raise RunError(f"data.{key} failed: {traceback.format_exc().rstrip()}") from None


def _as_json(value: Any, what: str) -> Any:
    """Return a value after a round trip through JSON, so that a run sees the same before and after a resume.

    Raises InputError, which names `what`, if the value is not JSON data.
    """

    def plain(item: Any) -> Any:
        if isinstance(item, np.generic | np.ndarray):
            return item.tolist()
        raise TypeError(f"it holds a {type(item).__name__}")

    def check_keys(item: Any) -> None:
        if isinstance(item, dict) and (other := [key for key in item if not isinstance(key, str)]):
            raise TypeError(f"the key {other[0]!r} would come back as text; make it one")
        if isinstance(item, dict | list | tuple):
            for member in item.values() if isinstance(item, dict) else item:
                check_keys(member)

    try:
        check_keys(value)
        return json.loads(json.dumps(value, default=plain, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must be JSON data, for checkpoints: {error}") from None
