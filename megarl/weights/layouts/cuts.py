"""Helpers that the layouts of all holders share."""

from collections.abc import Iterable, Mapping

from megarl.models.architecture import TensorSet
from megarl.models.layout import Layout


def whole_layout(model: TensorSet, names: Iterable[str] | None = None) -> Layout:
    """Return the layout of uncut tensors under their own names: a Hugging Face folder or, with `names`, one file."""
    layout = Layout(model.tensors())
    for name in layout.tensors if names is None else names:
        layout.add_whole(name, name)
    return layout


def in_batches(groups: Iterable[list[str]], most: int, sizes: Mapping[str, int]) -> list[list[str]]:
    """Divide groups of tensors' names into batches whose `sizes` add up to at most `most`.

    A group is never split, so one that is larger than that is a batch of its own.
    """
    batches: list[list[str]] = []
    used = 0
    for names in groups:
        size = sum(sizes[name] for name in names)
        if not batches or used + size > most:
            batches.append([])
            used = 0
        batches[-1] += names
        used += size
    return batches


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
