"""Dividing samples among data-parallel ranks and micro-batches, keeping relatives together and ranks level.

The whole batch starts as one run of samples in tree order. The costliest run goes where it adds the least work: into
the micro-batch of its nearest relatives, or to the lightest rank. A run that is too large for a micro-batch, or for
what is left of a rank's share, is first cut in two where its samples share the least.
"""

import bisect
import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from megarl.data.prefixes import Prefix, common_prefix, count_rows, input_rows, prefix_of, tree_order
from megarl.errors import InputError
from megarl.images import image_keys
from megarl.sample import Sample

MicroBatch = list[Sample]  # an empty one only keeps its rank in step with the others

# Attention copies a shared prefix's keys for each branch, one layer at a time. A micro-batch's copies may have this
# many times the rows that the micro-batch may have.
MAX_KEY_COPIES = 32


class Work(NamedTuple):
    """What a model's passes cost, in any unit."""

    of_sequence: Callable[[int], int]  # of a sequence with this many tokens
    of_prediction: int  # of the head, for each trained token


_ROWS = Work(int, 0)


def split_batch(
    samples: Sequence[Sample], ranks: int, max_tokens: int, multiple: int, wave: int = 1, work: Work = _ROWS
) -> list[list[MicroBatch]]:
    """Divide samples into equally many micro-batches for each rank, with about equal `work` on each rank.

    No micro-batch is above `max_tokens` once padded to `multiple`, and their number is a multiple of `wave`.
    Raises InputError for a sample or a bundle that cannot fit.
    """
    cap = max_tokens // multiple * multiple
    leaves = [_leaf_of([sample], work) for sample in samples if sample.bundle is None]
    leaves += [_leaf_of(bundle, work) for bundle in bundles_of(samples)]
    for leaf in leaves:
        if leaf.rows > cap:
            bundle = leaf.samples[0].bundle
            what = "a sample" if bundle is None else f"bundle {bundle!r}"
            raise InputError(
                f"{what} of {leaf.rows} tokens does not fit a micro-batch of {cap}; raise max_tokens_per_microbatch"
            )
    shares = _Dealer(_Tree(leaves, work), ranks, cap).deal()
    count = -(-max(1, *map(len, shares)) // wave) * wave
    return [share + [[] for _ in range(count - len(share))] for share in shares]


def one_by_one(samples: Sequence[Sample], ranks: int) -> list[list[MicroBatch]]:
    """Give each sample a micro-batch of its own, for a model that cannot be packed.

    Ranks move in step, so the longest samples come first on each. Samples with the same images follow each other on
    one rank, as far as they fit, so that it encodes those images once.
    """
    for bundle in bundles_of(samples):
        if len(bundle) > 1:
            raise InputError(f"bundle {bundle[0].bundle!r} cannot share a micro-batch: this model cannot be packed")
    relatives = defaultdict[Hashable, list[Sample]](list)
    for sample in sorted(samples, key=input_rows, reverse=True):
        relatives[image_keys(sample.prompt) or sample].append(sample)
    count, shares = max(1, -(-len(samples) // ranks)), [list[MicroBatch]() for _ in range(ranks)]
    for waiting in relatives.values():
        while waiting:
            share = min(shares, key=len)
            room = count - len(share)
            share += [[sample] for sample in waiting[:room]]
            waiting = waiting[room:]
    return [share + [[] for _ in range(count - len(share))] for share in shares]


def bundles_of(samples: Iterable[Sample]) -> list[list[Sample]]:
    bundles = defaultdict[Hashable, list[Sample]](list)
    for sample in samples:
        if sample.bundle is not None:
            bundles[sample.bundle].append(sample)
    return list(bundles.values())


class _Leaf(NamedTuple):
    """Samples that are never separated: one alone, or a bundle."""

    samples: list[Sample]
    prefix: Prefix  # what other leaves can share with all of them
    rows: int
    cost: int


def _leaf_of(samples: list[Sample], work: Work) -> _Leaf:
    head = work.of_prediction * sum(sample.trained_tokens for sample in samples)
    prefixes = [prefix_of(sample) for sample in samples]
    if len(samples) == 1:
        rows = input_rows(samples[0])
        return _Leaf(samples, prefixes[0], rows, work.of_sequence(rows) + head)
    unshared = sum(work.of_sequence(input_rows(sample)) for sample in samples)
    saved = sum(map(work.of_sequence, tree_order(prefixes)[1].tolist()))
    return _Leaf(samples, common_prefix(prefixes), count_rows(samples), unshared - saved + head)


class _Size(NamedTuple):
    cost: int
    rows: int
    keys: int  # the rows that attention gathers


class _Tree:
    """Leaves in tree order. A run of them is a `range` of their places."""

    def __init__(self, leaves: list[_Leaf], work: Work) -> None:
        order, self._shared = tree_order([leaf.prefix for leaf in leaves])
        self.leaves, self._work = [leaves[index] for index in order], work
        pairs = list(zip(self.leaves, self._shared.tolist(), strict=True))
        # Running totals of what each leaf adds to those before it.
        self._costs = [0, *itertools.accumulate(leaf.cost - work.of_sequence(shared) for leaf, shared in pairs)]
        self._rows = [0, *itertools.accumulate(leaf.rows - shared for leaf, shared in pairs)]
        self._keys = [0, *itertools.accumulate(leaf.rows if leaf.rows > shared else 0 for leaf, shared in pairs)]

    def own_cost(self, run: range) -> int:
        """Return what the run would cost if the whole batch were one micro-batch."""
        return self._costs[run.stop] - self._costs[run.start]

    def size(self, run: range, before: int | None = None, after: int | None = None) -> _Size:
        """Return what the run adds to a micro-batch, in which the leaves nearest to it are `before` and `after`."""
        # The prefixes that the run shares with these two are already there, and overlap in what the two share.
        first, left, right = run.start, self._common(before, run.start), self._common(run[-1], after)
        both, own_prefix, cost_of = self._common(before, after), int(self._shared[first]), self._work.of_sequence
        cost = self.own_cost(run) + cost_of(own_prefix) - cost_of(left) - cost_of(right) + cost_of(both)
        rows = self._rows[run.stop] - self._rows[first] + own_prefix - left - right + both
        return _Size(cost, rows, self.leaves[first].rows + self._keys[run.stop] - self._keys[first + 1])

    def halves(self, run: range) -> tuple[range, range]:
        """Cut a run where its leaves share the least, and among such places nearest to its middle."""
        links = self._shared[run.start + 1 : run.stop]
        weakest = np.flatnonzero(links == links.min()) + 1
        cut = int(weakest[np.abs(2 * weakest - len(run)).argmin()])
        return run[:cut], run[cut:]

    def _common(self, first: int | None, second: int | None) -> int:
        return 0 if first is None or second is None else int(self._shared[first + 1 : second + 1].min())


@dataclass(eq=False)
class _Bin:
    """A micro-batch that is being filled."""

    rank: int
    leaves: list[int] = field(default_factory=list)  # their places in the tree, in order
    rows: int = 0
    keys: int = 0


class _Dealer:
    """Assigns a tree's samples to micro-batches and data-parallel ranks, the costliest run of samples first."""

    def __init__(self, tree: _Tree, ranks: int, cap: int) -> None:
        self._tree, self._cap = tree, cap
        self._loads = [0] * ranks
        self._bins: list[list[_Bin]] = [[] for _ in range(ranks)]  # each rank's, the emptiest last
        self._dealt: list[int] = []  # the first leaf of each run that has a place, in order
        self._bin_of: dict[int, _Bin] = {}  # by that leaf

    def deal(self) -> list[list[MicroBatch]]:
        tree, everything = self._tree, range(len(self._tree.leaves))
        total = tree.own_cost(everything)  # it grows with each prefix that has to be computed again
        waiting = [(-total, 0, everything)] if everything else []
        while waiting:
            _, _, run = heapq.heappop(waiting)
            if place := self._best_place(run, total / len(self._loads)):
                self._put(run, *place)
                total += place[1].cost - tree.own_cost(run)
            else:
                for half in tree.halves(run):
                    heapq.heappush(waiting, (-tree.size(half).cost, half.start, half))
        return [
            [[sample for leaf in part.leaves for sample in tree.leaves[leaf].samples] for part in bins]
            for bins in self._bins
        ]

    def _best_place(self, run: range, share: float) -> tuple[_Bin, _Size] | None:
        """Choose a micro-batch for a run of samples, and return it with the size that they add to it.

        Return None if the run is too large for any micro-batch within a rank's `share` of the work, and can be halved.
        """
        sized = ((part, self._tree.size(run, *_around(part.leaves, run.start))) for part in self._candidates(run))
        places = [(part, size) for part, size in sized if self._fits(part, size)]
        if within_share := [(part, size) for part, size in places if self._loads[part.rank] + size.cost <= share]:
            return min(within_share, key=lambda place: place[1].cost)
        if len(run) > 1:
            return None
        return min(places, key=lambda place: self._loads[place[0].rank] + place[1].cost)

    def _candidates(self, run: range) -> list[_Bin]:
        """Return the micro-batches to consider for a run. Among equally cheap ones, the first is taken."""
        lightest = self._loads.index(min(self._loads))
        relatives = [self._bin_of[leaf] for leaf in _around(self._dealt, run.start) if leaf is not None]
        return [*self._bins[lightest][-1:], *relatives, _Bin(lightest)]

    def _fits(self, part: _Bin, size: _Size) -> bool:
        return part.rows + size.rows <= self._cap and part.keys + size.keys <= MAX_KEY_COPIES * self._cap

    def _put(self, run: range, part: _Bin, size: _Size) -> None:
        bins = self._bins[part.rank]
        if part.leaves:
            del bins[bins.index(part, bisect.bisect_left(bins, -part.rows, key=_fullest_first))]
        place = bisect.bisect(part.leaves, run.start)
        part.leaves[place:place] = run
        part.rows, part.keys = part.rows + size.rows, part.keys + size.keys
        bisect.insort(bins, part, key=_fullest_first)
        bisect.insort(self._dealt, run.start)
        self._bin_of[run.start] = part
        self._loads[part.rank] += size.cost


def _fullest_first(part: _Bin) -> int:
    return -part.rows


def _around(places: list[int], place: int) -> tuple[int | None, int | None]:
    """Return the nearest of these sorted places before and after `place`, each None if there is none."""
    index = bisect.bisect(places, place)
    return places[index - 1] if index else None, places[index] if index < len(places) else None
