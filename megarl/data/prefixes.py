"""Finding the prefixes that samples share.

Sorted by their tokens, samples lie in the depth-first order of their prefix tree. The tree is then one array: how many
tokens each sample shares with the one before it. Any two samples share the least of the numbers between them.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megarl.images import start_of_image_at
from megarl.sample import Sample
from megarl.trajectory import Ints

Indices = NDArray[np.int64]


class Prefix(NamedTuple):
    """The tokens whose computation a sample can share with other samples."""

    tokens: bytes  # as int32
    routes: tuple[bytes, ...]  # under routing replay, a digest of the experts that were chosen for them


def input_rows(sample: Sample) -> int:
    """Count the tokens that are inputs to the model: all but the response's last, which predicts nothing."""
    return len(sample.prompt) + max(len(sample.response) - 1, 0)


def prefix_of(sample: Sample) -> Prefix:
    """Return all of a sample's inputs or, under routing replay, its prompt.

    An engine may send equal tokens to different experts, and only the prompt's experts have a digest to compare.
    """
    if sample.routes:
        return Prefix(sample.prompt.tobytes(), tuple(routes.opening for routes in sample.routes))
    return Prefix(sample.prompt.tobytes() + sample.response[:-1].tobytes(), ())


def common_prefix(prefixes: Sequence[Prefix]) -> Prefix:
    """Return the longest prefix that all of these begin with."""
    first = prefixes[0]
    length = min(_shared_tokens(first, other) for other in prefixes)
    return first._replace(tokens=first.tokens[: 4 * length])


def tree_order(prefixes: Sequence[Prefix]) -> tuple[list[int], Indices]:
    """Return the prefixes' indices in tree order, and how many tokens each one there shares with the one before it.

    A prefix of another comes after that other, so it adds nothing to the tree.
    """
    order = sorted(range(len(prefixes)), key=prefixes.__getitem__, reverse=True)
    shared = np.zeros(len(order), np.int64)
    for place in range(1, len(order)):
        shared[place] = _shared_tokens(prefixes[order[place - 1]], prefixes[order[place]])
    return order, shared


def count_rows(samples: Iterable[Sample]) -> int:
    """Count the tokens that pass through the model if these samples share a micro-batch."""
    members = list(samples)
    _, shared = tree_order([prefix_of(sample) for sample in members])
    return sum(map(input_rows, members)) - int(shared.sum())


def shared_length(first: Ints, second: Ints) -> int:
    """Count the tokens that two sequences begin with alike. An image is shared whole or not at all."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    position = int(differs.argmax()) if length else 0
    position = position if length and differs[position] else length
    return min(start_of_image_at(first, position), start_of_image_at(second, position))


def _shared_tokens(first: Prefix, second: Prefix) -> int:
    if first.routes != second.routes:
        return 0
    return shared_length(np.frombuffer(first.tokens, np.int32), np.frombuffer(second.tokens, np.int32))
