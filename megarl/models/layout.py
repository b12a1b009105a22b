"""Layouts: which box of which canonical tensor each of a holder's parameters contains. They hold no tensors."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from megarl.errors import RunError

Shape = tuple[int, ...]
Range = tuple[int, int]  # start, stop
Box = tuple[Range, ...]


def extent(box: Box) -> Shape:
    """Return the shape of a box."""
    return tuple(stop - start for start, stop in box)


@functools.lru_cache(1024)  # layers and experts repeat a few boxes
def volume(box: Box) -> int:
    return math.prod(stop - start for start, stop in box)


def slices(box: Box, within: Box | None = None) -> tuple[slice, ...]:
    """Return the index of `box` in a whole tensor, or in a tensor that holds only the box `within`."""
    origin = (start for start, _ in within) if within else (0 for _ in box)
    return tuple(slice(start - first, stop - first) for (start, stop), first in zip(box, origin, strict=True))


def shifted(box: Box, old: Box, new: Box) -> Box:
    """Return where `box`, a part of the box `old`, lies once `old` has moved to `new`."""
    return tuple((a + n[0] - o[0], b + n[0] - o[0]) for (a, b), o, n in zip(box, old, new, strict=True))


def row_blocks(box: Box, elements: int) -> Iterator[Box]:
    """Cut a box along its first axis that is longer than 1, into boxes of at most `elements`, or of one row."""
    axis = next((axis for axis, size in enumerate(extent(box)) if size > 1), 0)
    rows, (start, stop) = max(elements // volume(box[axis + 1 :]), 1), box[axis]
    for first in range(start, stop, rows):
        yield (*box[:axis], (first, min(first + rows, stop)), *box[axis + 1 :])


def flat_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Yield the contiguous boxes that make up the elements `start:stop` of a flattened tensor, in order."""
    row = math.prod(shape[1:])
    while start < stop:
        index, offset = divmod(start, row)
        if not offset and (rows := (stop - start) // row):
            yield ((index, index + rows), *((0, size) for size in shape[1:]))
            start += rows * row
        else:
            length = min(row - offset, stop - start)
            yield from (((index, index + 1), *inner) for inner in flat_boxes(shape[1:], offset, offset + length))
            start += length


@functools.lru_cache(4096)
def intersect(a: Box, b: Box) -> Box | None:
    box = tuple((max(x[0], y[0]), min(x[1], y[1])) for x, y in zip(a, b, strict=True))
    return box if all(start < stop for start, stop in box) else None


def part(length: int, index: int, parts: int) -> Range:
    """Return the `index`th of `parts` equal ranges that make up `length`."""
    return length * index // parts, length * (index + 1) // parts


def transposed_matrix(parameter: str, index: int) -> str:
    """Return the name under which a layout lists the transpose of one matrix of a parameter with three axes."""
    return f"{parameter}[{index}].T"


def source_of_transposed(name: str) -> str | None:
    """Return the parameter `w` of a layout's name such as `w[3].T`, or None for a name of any other form."""
    return name.rpartition("[")[0] if name.endswith("].T") else None


class Piece(NamedTuple):
    """A record that says: this `box` of the canonical `tensor` lies in `parameter`, starting at `origin`."""

    parameter: str
    origin: tuple[int, ...]
    tensor: str
    box: Box

    def locate(self, inner: Box) -> Box:
        """Return where a part of this piece, given in the tensor's coordinates, lies in the parameter."""
        shifts = (origin - start for origin, (start, _) in zip(self.origin, self.box, strict=True))
        return tuple((start + shift, stop + shift) for (start, stop), shift in zip(inner, shifts, strict=True))


@dataclass(eq=False)
class Layout:
    """The parameters of one holder of weights, such as a trainer rank, an engine rank or a file, and what is in them.

    What no piece covers is padding, which is kept at zero.
    """

    tensors: Mapping[str, Shape]  # the model's canonical tensors
    shapes: dict[str, Shape] = field(default_factory=dict)
    pieces: list[Piece] = field(default_factory=list)

    def add_whole(self, parameter: str, tensor: str) -> None:
        """Add a parameter that is all of a tensor."""
        self.add_rows(parameter, [(tensor, (0, self.tensors[tensor][0]))])

    def add_columns(self, parameter: str, tensor: str, index: int, parts: int) -> None:
        """Add the `index`th of `parts` shares of a tensor's columns, below any rows that the parameter has already."""
        rows, columns = self.tensors[tensor]
        top, (start, stop) = self.shapes.get(parameter, (0,))[0], part(columns, index, parts)
        self.shapes[parameter] = (top + rows, stop - start)
        self.pieces.append(Piece(parameter, (top, 0), tensor, ((0, rows), (start, stop))))

    def add_rows(self, parameter: str, stack: Sequence[tuple[str, Range]], window: Range | None = None) -> None:
        """Add a parameter that stacks these ranges of tensors' rows.

        With `window`, it has only those rows of the stack, and any past its end are padding.
        """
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
        """Return how many elements of each parameter hold weights, and not padding."""
        counts = dict.fromkeys(self.shapes, 0)
        for piece in self.pieces:
            counts[piece.parameter] += volume(piece.box)
        return counts

    @functools.cached_property
    def by_tensor(self) -> dict[str, list[Piece]]:
        """The pieces, grouped by canonical tensor. It is cached, so read it only once the layout is complete."""
        pieces = defaultdict(list)
        for piece in self.pieces:
            pieces[piece.tensor].append(piece)
        return dict(pieces)

    def by_parameter(self) -> dict[str, "Layout"]:
        layouts = {name: Layout(self.tensors, {name: shape}) for name, shape in self.shapes.items()}
        for piece in self.pieces:
            layouts[piece.parameter].pieces.append(piece)
        return layouts

    def cropped(self, parameter: str, box: Box) -> "Layout":
        """Return the layout of a holder that has only this box of this parameter."""
        layout = Layout(self.tensors, {parameter: extent(box)})
        for piece in (piece for piece in self.pieces if piece.parameter == parameter):
            if kept := intersect(whole := piece.locate(piece.box), box):
                origin = tuple(index.start for index in slices(kept, box))
                layout.pieces.append(Piece(parameter, origin, piece.tensor, shifted(kept, whole, piece.box)))
        return layout


class Overlap(NamedTuple):
    """`box` of one layout's parameter holds the same weights as `other_box` of another's parameter `other`."""

    box: Box
    other: str
    other_box: Box


def overlaps(ours: Layout, theirs: Layout) -> dict[str, list[Overlap]]:
    """Return, for each of our parameters, the boxes whose weights the other layout has too.

    Rows that follow each other on both sides are joined into one box.
    """
    found: dict[str, list[Overlap]] = defaultdict(list)
    for piece in ours.pieces:
        for other in theirs.by_tensor.get(piece.tensor, ()):
            if box := intersect(piece.box, other.box):
                found[piece.parameter].append(Overlap(piece.locate(box), other.parameter, other.locate(box)))
    return {parameter: _joined(boxes) for parameter, boxes in found.items()}


def _joined(found: list[Overlap]) -> list[Overlap]:
    def join(a: Box, b: Box) -> Box | None:
        return ((a[0][0], b[0][1]), *a[1:]) if a[0][1] == b[0][0] and a[1:] == b[1:] else None

    joined = found[:1]
    for overlap in found[1:]:
        box, other_box = join(joined[-1].box, overlap.box), join(joined[-1].other_box, overlap.other_box)
        if box and other_box and joined[-1].other == overlap.other:
            joined[-1] = Overlap(box, overlap.other, other_box)
        else:
            joined.append(overlap)
    return joined


def check_shapes(expected: Mapping[str, Sequence[int]], live: Mapping[str, Sequence[int]], holder: str) -> None:
    """Raise RunError unless the parameters that a holder really has are those of its layout."""
    for name in sorted(expected.keys() | live.keys()):
        if name not in expected:
            raise RunError(f"{holder} has the parameter {name}, which its layout does not cover")
        if name not in live:
            raise RunError(f"{holder} lacks the parameter {name}, which its layout expects")
        if tuple(live[name]) != tuple(expected[name]):
            raise RunError(f"{holder} has {name} as {tuple(live[name])}, and its layout as {tuple(expected[name])}")
