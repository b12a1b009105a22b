"""Dividing trajectories among data-parallel ranks and micro-batches, keeping answers beside their prompt."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from megarl.trajectory import Trajectory

MicroBatch = list[Trajectory]  # an empty one is a weightless dummy


def by_prompt(trajectories: Iterable[Trajectory]) -> list[list[Trajectory]]:
    """The trajectories that can share one pass over their prompt: it has the same tokens, and the same routes."""
    families: dict[tuple[bytes, ...], list[Trajectory]] = {}
    for trajectory in trajectories:
        key = trajectory.prompt.tokens.tobytes(), *(routes.opening for routes in trajectory.routes)
        families.setdefault(key, []).append(trajectory)
    return list(families.values())


def response_rows(trajectory: Trajectory) -> int:
    """The last token predicts nothing, so it is not an input."""
    return max(len(trajectory.response) - 1, 0)


def count_rows(trajectories: Iterable[Trajectory]) -> int:
    """The tokens that pass through the model if these trajectories share a micro-batch."""
    return sum(len(family[0].prompt.tokens) + sum(map(response_rows, family)) for family in by_prompt(trajectories))


def split_batch(
    trajectories: Sequence[Trajectory], ranks: int, max_tokens: int, multiple: int, wave: int = 1
) -> list[list[MicroBatch]]:
    """Equally many micro-batches for each rank, none above `max_tokens` once padded to `multiple`.

    Their number is a multiple of `wave`, as an interleaved pipeline demands.
    """
    trajectories = [segment for trajectory in trajectories for segment in trajectory.segments()]
    cap = max_tokens // multiple * multiple
    fair_share = -(-count_rows(trajectories) // ranks)
    units = [unit for family in by_prompt(trajectories) for unit in _cut(family, min(cap, fair_share))]
    if (largest := max((unit.rows for unit in units), default=0)) > cap:
        raise ValueError(f"a trajectory of {largest} tokens does not fit a micro-batch of {cap}")

    shares: list[list[_Bin]] = [[] for _ in range(ranks)]
    for rank, unit in sorted(_deal(units, ranks), key=lambda dealt: -dealt[1].rows):
        _first_fit(shares[rank], unit.trajectories, unit.rows, cap)
    count = -(-max(1, *map(len, shares)) // wave) * wave
    return [[part.trajectories for part in share] + [[] for _ in range(count - len(share))] for share in shares]


def one_by_one(trajectories: Sequence[Trajectory], ranks: int) -> list[list[MicroBatch]]:
    """For a model that cannot be packed. Ranks move in step, so those that run together have similar lengths."""
    alone = sorted(([segment] for own in trajectories for segment in own.segments()), key=count_rows, reverse=True)
    alone += [[] for _ in range(-len(alone) % ranks if alone else ranks)]
    return [alone[rank::ranks] for rank in range(ranks)]


@dataclass
class _Bin:
    rows: int
    trajectories: list[Trajectory] = field(default_factory=list)


def _deal(units: list[_Bin], ranks: int) -> Iterator[tuple[int, _Bin]]:
    """The largest first, each to the rank with the least.

    A group's routes are fetched as one, so a group that has any goes to one rank while that stays within its share.
    """

    def rows(together: list[_Bin]) -> int:
        return sum(unit.rows for unit in together)

    loads, share = [(0, rank) for rank in range(ranks)], rows(units) / ranks
    groups, loose = defaultdict[int, list[_Bin]](list), list[_Bin]()
    for unit in units:
        (groups[unit.trajectories[0].group] if unit.trajectories[0].routes else loose).append(unit)

    def give(together: list[_Bin]) -> list[tuple[int, _Bin]]:
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + rows(together), rank))
        return [(rank, unit) for unit in together]

    for group in sorted(groups.values(), key=rows, reverse=True):
        if loads[0][0] + rows(group) <= share:
            yield from give(group)
        else:
            loose += group
    for unit in sorted(loose, key=lambda unit: -unit.rows):
        yield from give([unit])


def _cut(family: list[Trajectory], cap: int) -> list[_Bin]:
    """Cut a prompt's answers into few parts, since each part computes the prompt again."""
    bins: list[_Bin] = []
    for trajectory in sorted(family, key=response_rows, reverse=True):
        _first_fit(bins, [trajectory], response_rows(trajectory), cap, overhead=len(trajectory.prompt.tokens))
    return bins


def _first_fit(bins: list[_Bin], trajectories: list[Trajectory], rows: int, cap: int, overhead: int = 0) -> None:
    chosen = next((candidate for candidate in bins if candidate.rows + rows <= cap), None)
    if chosen is None:
        bins.append(chosen := _Bin(overhead))
    chosen.rows += rows
    chosen.trajectories += trajectories
