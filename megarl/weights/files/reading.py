"""Reading parts of the tensors in safetensors files, and dequantising them."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from megarl.models.layout import Box, slices
from megarl.models.quantisation import FP8_SCALES, MXFP4_BLOCKS, MXFP4_GROUP, MXFP4_SCALES, Quantisation
from megarl.models.stored_form import Place

# The numbers that four bits stand for in MXFP4: two bits of exponent and one of mantissa, and then with the sign bit.
_FP4 = torch.tensor([sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
_MXFP4_BIAS = 127


class StoredReader:
    """Reads from mapped files. A quantised tensor goes by the name, and has the shape, of its dequantised form."""

    def __init__(
        self, files: Mapping[str, Path], quantisation: Quantisation | None, stack: contextlib.ExitStack
    ) -> None:
        self._files, self._block = files, quantisation.block if quantisation else None
        self._opened = functools.cache(lambda file: stack.enter_context(safe_open(file, framework="pt")))

    def part(self, place: Place, box: Box) -> Tensor:
        """Return a box of the canonical tensor that lies at `place`."""
        (start, stop), *others = box
        box = ((place.first_row + start, place.first_row + stop), *others)
        if place.transposed:
            return self._box(place.stored, place.matrix, box[::-1]).T
        return self._box(place.stored, place.matrix, box)

    def whole(self, name: str) -> Tensor:
        """Read a whole tensor in its stored type. An FP8 or MXFP4 tensor is dequantised to bfloat16."""
        if self._is_mxfp4(name):
            experts, outputs, groups = self._slicer(name + MXFP4_SCALES).get_shape()
            shape = [experts, groups * MXFP4_GROUP, outputs]
        elif self._is_fp8(name):
            shape = self._slicer(name).get_shape()
        else:
            stored: Tensor = self._opened(self._files[name]).get_tensor(name)
            return stored
        box = (0, shape[-2]), (0, shape[-1])
        if len(shape) == 2:
            return self._box(name, None, box).bfloat16()
        return torch.stack([self._box(name, matrix, box).bfloat16() for matrix in range(shape[0])])

    def _box(self, name: str, matrix: int | None, box: Box) -> Tensor:
        """Return a box of a stored tensor or, if it stacks matrices, of one of them."""
        stack = () if matrix is None else (matrix,)
        if self._is_mxfp4(name):
            return self._from_mxfp4(name, stack, box)
        if len(self._slicer(name).get_shape()) > len(stack) + len(box):  # a convolution's weight, [channels, 1, width]
            return self.whole(name).flatten(0, -2)[slices(box)]
        values: Tensor = self._slicer(name)[(*stack, *slices(box))]
        if not self._is_fp8(name):
            return values
        assert self._block is not None
        rows, columns = (torch.arange(*span) // size for span, size in zip(box, self._block, strict=True))
        scales = self.whole(name + FP8_SCALES)[stack]
        return values.float().mul_(scales[:, columns][rows])

    def _from_mxfp4(self, name: str, stack: tuple[int, ...], box: Box) -> Tensor:
        """Packed, it is [experts, outputs, groups of inputs, bytes]; plain, it is [experts, inputs, outputs]."""
        inputs, outputs = slices(box)
        packed, exponents = (self._slicer(name + part)[(*stack, outputs)] for part in (MXFP4_BLOCKS, MXFP4_SCALES))
        values = _FP4[torch.stack([packed & 15, packed >> 4], -1).flatten(-2).int()]
        return values.ldexp(exponents[..., None].int() - _MXFP4_BIAS).flatten(1)[:, inputs].T

    def _is_mxfp4(self, name: str) -> bool:
        return name not in self._files and name + MXFP4_BLOCKS in self._files

    def _is_fp8(self, name: str) -> bool:
        return self._block is not None and name + FP8_SCALES in self._files

    def _slicer(self, name: str) -> Any:
        return self._opened(self._files[name]).get_slice(name)


@contextlib.contextmanager
def open_stored(files: Mapping[str, Path], quantisation: Quantisation | None) -> Iterator[StoredReader]:
    """Yield a reader of these tensors, by the file of each. No file stays open afterwards."""
    with contextlib.ExitStack() as stack:
        yield StoredReader(files, quantisation, stack)
