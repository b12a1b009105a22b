"""Megatron's distributed checkpoint format (`torch_dist`): what is stored under which key, and where.

A key holds one parameter of the uncut Megatron model, with the layers stacked along a first axis and the experts along
the next. Where dense layers come before those with experts, each layer has keys of its own. Chunks lie in `.distcp`
files, and `.metadata` is their index. Tensors outside the weight map, and adapters, keep their own names as keys.
"""

import functools
import io
import pickle
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from megarl.config.limits import MAX_METADATA_BYTES, check_size
from megarl.config.parallel import ParallelConfig
from megarl.errors import DamagedError, InputError
from megarl.models.architecture import Architecture, Shape
from megarl.weights.layout import Box, Layout
from megarl.weights.layouts.cuts import whole_layout
from megarl.weights.layouts.megatron import EXPERT, Coordinates, megatron_layout

METADATA = ".metadata"
OPTIMIZER = "optimizer.state."  # then `param.`, `exp_avg.` or `exp_avg_sq.`, then the parameter's key
_LAYER = re.compile(rf"decoder\.layers\.(\d+)\.(?:{re.escape(EXPERT)}(\d+)\.)?(.*)")


class Chunk(NamedTuple):
    """A box of the tensor under `key`, stored as a `torch.save` archive in a span of a file."""

    key: str
    box: Box
    dtype: str
    file: str
    offset: int
    length: int


@dataclass(frozen=True)
class IndexedTensor:
    shape: Shape
    dtype: str
    chunks: list[Chunk]


@functools.cache
def stored_layout(model: Architecture) -> Layout:
    return whole_layout(model) if model.listed else megatron_layout(model, ParallelConfig(), Coordinates())


def place(model: Architecture, parameter: str, box: Box) -> tuple[str, Box]:
    """The key and box at which a box of one of `stored_layout`'s parameters is stored."""
    if model.listed or not (match := _LAYER.fullmatch(parameter)):
        return parameter, box
    layer, expert, name = match.groups()
    stacked = not (model.experts and model.experts.dense_layers)
    key = f"decoder.layers.{'' if stacked else f'{layer}.'}{'mlp.experts.experts.' if expert else ''}{name}"
    return key, (*((int(index), int(index) + 1) for index in (stacked and layer, expert) if index), *box)


def stored_shapes(model: Architecture) -> dict[str, Shape]:
    shapes = {}
    for parameter, shape in stored_layout(model).shapes.items():
        key, box = place(model, parameter, tuple((0, size) for size in shape))
        shapes[key] = tuple(stop for _, stop in box)  # the last layer's and expert's stands
    return shapes


def read_index(folder: Path) -> dict[str, IndexedTensor]:
    check_size(folder / METADATA, MAX_METADATA_BYTES)
    try:
        content = (folder / METADATA).read_bytes()
    except OSError as error:  # which does not show the folder to be damaged
        raise InputError(f"cannot read {folder / METADATA}: {error}") from None
    try:
        tensors = dict(_tensors(_InertUnpickler(io.BytesIO(content)).load().state))
    except Exception as error:  # a broken pickle can raise anything
        raise DamagedError(f"cannot read {folder / METADATA}: {error!r}") from None
    ends: dict[str, int] = {}
    for chunk in (chunk for tensor in tensors.values() for chunk in tensor.chunks):
        ends[chunk.file] = max(ends.get(chunk.file, 0), chunk.offset + chunk.length)
    for name, end in ends.items():
        if Path(name).name != name:
            raise DamagedError(f"{folder / METADATA} points outside its folder, to {name}")
        if not (folder / name).is_file() or (folder / name).stat().st_size < end:
            raise DamagedError(f"{folder / name} is missing or cut short")
    return tensors


def _tensors(metadata: dict[str, Any]) -> Iterator[tuple[str, IndexedTensor]]:
    spans = {(at.state["fqn"], at.state.get("offset")): span.state for at, span in metadata["storage_data"].items()}
    for key, entry in metadata["state_dict_metadata"].items():
        if "chunks" in entry.state:  # the others are pickled objects, which hold no weights
            dtype, chunks = entry.state["properties"].state[0].__name__, []
            for chunk in (chunk.state for chunk in entry.state["chunks"]):
                box = tuple((start, start + size) for start, size in zip(chunk["offsets"], chunk["sizes"], strict=True))
                span = spans[key, chunk["offsets"]]
                chunks.append(Chunk(key, box, dtype, span["relative_path"], span["offset"], span["length"]))
            yield key, IndexedTensor(entry.state["size"], dtype, chunks)


class _Inert:
    """Stands for any class or function that a pickle names, and only keeps the state that it is given."""

    state: Any = ()

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


class _InertUnpickler(pickle.Unpickler):
    """Runs none of the file's code, so a downloaded folder is safe to open, and needs no torch."""

    def find_class(self, module: str, name: str) -> Any:
        return tuple if (module, name) == ("torch", "Size") else type(name, (_Inert,), {})
