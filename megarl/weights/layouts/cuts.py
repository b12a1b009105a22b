"""Helpers that the layouts of all holders share."""

import math
from collections.abc import Iterable, Mapping

from megarl.models.architecture import TensorSet
from megarl.models.layout import Layout


def whole_layout(model: TensorSet, names: Iterable[str] | None = None) -> Layout:
    """Return the layout of uncut tensors under their own names: a Hugging Face folder or, with `names`, one file."""
    layout = Layout(model.tensors())
    for name in layout.tensors if names is None else names:
        layout.add_whole(name, name)
    return layout


def in_batches(model: TensorSet, most: int, sizes: Mapping[str, int] | None = None) -> list[list[str]]:
    """Divide the tensors' names into batches of at most `most` elements or, if `sizes` is given, of those units.

    A conversion group is never split, so one that is larger than `most` is a batch of its own.
    """
    batches: list[list[str]] = []
    used = 0
    for names in model.conversion_groups():
        size = sum(sizes[name] if sizes else math.prod(model.tensors()[name]) for name in names)
        if not batches or used + size > most:
            batches.append([])
            used = 0
        batches[-1] += names
        used += size
    return batches


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
