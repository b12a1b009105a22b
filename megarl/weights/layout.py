"""Layouts: which box of which canonical tensor each of a holder's parameters contains. They hold no tensors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from megarl.errors import RunError
from megarl.weights.architecture import Shape

Range = tuple[int, int]  # start, stop
Box = tuple[Range, ...]


def extent(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def volume(box: Box) -> int:
    return math.prod(stop - start for start, stop in box)


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(start, stop) for start, stop in box)


def intersect(a: Box, b: Box) -> Box | None:
    box = tuple((max(x[0], y[0]), min(x[1], y[1])) for x, y in zip(a, b, strict=True))
    return box if all(start < stop for start, stop in box) else None


def part(length: int, index: int, parts: int) -> Range:
    """The `index`th of `parts` equal ranges."""
    return length * index // parts, length * (index + 1) // parts


class Piece(NamedTuple):
    """`box` of the canonical `tensor` lies in `parameter`, starting at `origin`."""

    parameter: str
    origin: tuple[int, ...]
    tensor: str
    box: Box

    def locate(self, inner: Box) -> Box:
        """Where a part of this piece, given in the tensor's coordinates, lies in the parameter."""
        shifts = (origin - start for origin, (start, _) in zip(self.origin, self.box, strict=True))
        return tuple((start + shift, stop + shift) for (start, stop), shift in zip(inner, shifts, strict=True))


@dataclass(eq=False)
class Layout:
    """One holder's parameters. Rows that no piece covers are padding, which is last and is kept at zero."""

    tensors: Mapping[str, Shape]  # the model's canonical tensors
    shapes: dict[str, Shape] = field(default_factory=dict)
    pieces: list[Piece] = field(default_factory=list)

    def add_whole(self, parameter: str, tensor: str) -> None:
        self.add_rows(parameter, [(tensor, (0, self.tensors[tensor][0]))])

    def add_columns(self, parameter: str, tensor: str, index: int, parts: int) -> None:
        rows, columns = self.tensors[tensor]
        box = ((0, rows), part(columns, index, parts))
        self.shapes[parameter] = extent(box)
        self.pieces.append(Piece(parameter, (0, 0), tensor, box))

    def add_rows(self, parameter: str, stack: Sequence[tuple[str, Range]], window: Range | None = None) -> None:
        """Stack row ranges of tensors, and keep the rows in `window`, which may run past the end as padding."""
        first, last = window or (0, sum(stop - start for _, (start, stop) in stack))
        trailing = self.tensors[stack[0][0]][1:]
        self.shapes[parameter] = (last - first, *trailing)
        top = 0
        for tensor, (start, stop) in stack:
            low, high = max(top, first), min(top + stop - start, last)
            if low < high:
                box = ((start + low - top, start + high - top), *((0, size) for size in trailing))
                self.pieces.append(Piece(parameter, (low - first, *(0 for _ in trailing)), tensor, box))
            top += stop - start

    def filled(self) -> dict[str, int]:
        """How many elements of each parameter hold weights."""
        counts = dict.fromkeys(self.shapes, 0)
        for piece in self.pieces:
            counts[piece.parameter] += volume(piece.box)
        return counts


def check_shapes(expected: Mapping[str, Sequence[int]], live: Mapping[str, Sequence[int]], holder: str) -> None:
    """Hold a layout against the parameters that its holder really has."""
    for name in sorted(expected.keys() | live.keys()):
        if name not in expected:
            raise RunError(f"{holder} has the parameter {name}, which its layout does not cover")
        if name not in live:
            raise RunError(f"{holder} lacks the parameter {name}, which its layout expects")
        if tuple(live[name]) != tuple(expected[name]):
            raise RunError(f"{holder} has {name} as {tuple(live[name])}, and its layout as {tuple(expected[name])}")
