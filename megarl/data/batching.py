"""Dividing samples among data-parallel ranks and micro-batches, keeping answers beside their prompt."""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from megarl.errors import InputError
from megarl.sample import Sample

MicroBatch = list[Sample]  # an empty one only keeps its rank in step with the others


def by_prompt(samples: Iterable[Sample]) -> list[list[Sample]]:
    """Group the samples that can share one pass over their prompt."""
    families = defaultdict[Hashable, list[Sample]](list)
    for sample in samples:
        families[sample.prompt_key].append(sample)
    return list(families.values())


def response_rows(sample: Sample) -> int:
    """Count the response tokens that are inputs to the model: all but the last, which predicts nothing."""
    return max(len(sample.response) - 1, 0)


def count_rows(samples: Iterable[Sample]) -> int:
    """Count the tokens that pass through the model if these samples share a micro-batch."""
    return sum(len(family[0].prompt) + sum(map(response_rows, family)) for family in by_prompt(samples))


def split_batch(
    samples: Sequence[Sample], ranks: int, max_tokens: int, multiple: int, wave: int = 1
) -> list[list[MicroBatch]]:
    """Divide samples into equally many micro-batches for each rank, with about equally many tokens on each rank.

    No micro-batch is above `max_tokens` once padded to `multiple`, and their number is a multiple of `wave`.
    Raises InputError for a sample or a bundle that cannot fit.
    """
    cap = max_tokens // multiple * multiple
    fair_share = -(-count_rows(samples) // ranks)
    unbundled = by_prompt(sample for sample in samples if sample.bundle is None)
    units = [unit for family in unbundled for unit in _cut(family, min(cap, fair_share))]
    units += [_Bin(count_rows(bundle), bundle) for bundle in _bundles(samples)]
    for unit in units:
        if unit.rows > cap:
            bundle = unit.samples[0].bundle
            what = "a sample" if bundle is None else f"bundle {bundle!r}"
            raise InputError(
                f"{what} of {unit.rows} tokens does not fit a micro-batch of {cap}; raise max_tokens_per_microbatch"
            )

    shares: list[list[_Bin]] = [[] for _ in range(ranks)]
    for rank, unit in sorted(_deal(units, ranks), key=lambda dealt: -dealt[1].rows):
        _first_fit(shares[rank], unit.samples, unit.rows, cap)
    count = -(-max(1, *map(len, shares)) // wave) * wave
    return [[part.samples for part in share] + [[] for _ in range(count - len(share))] for share in shares]


def one_by_one(samples: Sequence[Sample], ranks: int) -> list[list[MicroBatch]]:
    """Give each sample a micro-batch of its own, for a model that cannot be packed.

    Ranks move in step, so the samples that run at the same time have similar lengths.
    """
    for bundle in _bundles(samples):
        if len(bundle) > 1:
            raise InputError(f"bundle {bundle[0].bundle!r} cannot share a micro-batch: this model cannot be packed")
    alone = sorted(([sample] for sample in samples), key=count_rows, reverse=True)
    alone += [[] for _ in range(-len(alone) % ranks if alone else ranks)]
    return [alone[rank::ranks] for rank in range(ranks)]


@dataclass
class _Bin:
    """Samples that stay together in one micro-batch, and the rows that they take there."""

    rows: int
    samples: list[Sample] = field(default_factory=list)


def _bundles(samples: Iterable[Sample]) -> list[list[Sample]]:
    bundles = defaultdict[Hashable, list[Sample]](list)
    for sample in samples:
        if sample.bundle is not None:
            bundles[sample.bundle].append(sample)
    return list(bundles.values())


def _deal(units: list[_Bin], ranks: int) -> Iterator[tuple[int, _Bin]]:
    """Assign each unit to a rank: the largest unit first, to the rank with the fewest rows so far.

    The replayed routes of a prompt's answers are fetched as one object, so those answers all go to one rank while
    that keeps the rank within its share.
    """

    def rows(together: list[_Bin]) -> int:
        return sum(unit.rows for unit in together)

    loads, share = [(0, rank) for rank in range(ranks)], rows(units) / ranks
    routed, loose = defaultdict[bytes, list[_Bin]](list), list[_Bin]()
    for unit in units:
        first = unit.samples[0]
        (routed[first.prompt.tobytes()] if first.routes else loose).append(unit)

    def give(together: list[_Bin]) -> list[tuple[int, _Bin]]:
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + rows(together), rank))
        return [(rank, unit) for unit in together]

    for group in sorted(routed.values(), key=rows, reverse=True):
        if loads[0][0] + rows(group) <= share:
            yield from give(group)
        else:
            loose += group
    for unit in sorted(loose, key=lambda unit: -unit.rows):
        yield from give([unit])


def _cut(family: list[Sample], cap: int) -> list[_Bin]:
    """Cut one prompt's answers into few parts of at most `cap` rows, since each part computes the prompt again."""
    bins: list[_Bin] = []
    for sample in sorted(family, key=response_rows, reverse=True):
        _first_fit(bins, [sample], response_rows(sample), cap, overhead=len(sample.prompt))
    return bins


def _first_fit(bins: list[_Bin], samples: list[Sample], rows: int, cap: int, overhead: int = 0) -> None:
    """Put samples that take `rows` tokens into the first bin with room for them, or else into a new one.

    A new bin starts with `overhead` tokens, which are those of the prompt that its samples share.
    """
    chosen = next((candidate for candidate in bins if candidate.rows + rows <= cap), None)
    if chosen is None:
        chosen = _Bin(overhead)
        bins.append(chosen)
    chosen.rows += rows
    chosen.samples += samples
