"""Copying the tensors that a run does not train, such as a vision tower, into an export or a Megatron folder."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from megarl.models.stored_form import usual_form
from megarl.weights.files.folder import ModelFolder
from megarl.weights.files.megatron import ChunkReader, Region
from megarl.weights.files.origin import write_origin
from megarl.weights.files.reading import open_stored
from megarl.weights.files.writing import save_tensors
from megarl.weights.layouts.cuts import in_batches

_FILE_ELEMENTS = 1 << 28  # a file's tensors are in memory together


def carried_batches(model: ModelFolder) -> list[list[str]]:
    """Divide the names of the carried tensors into a list for each file."""
    sizes = {name: math.prod(tensor.shape) for name, tensor in model.carried.items()}
    return in_batches([[name] for name in sorted(sizes)], _FILE_ELEMENTS, sizes)


@contextlib.contextmanager
def open_carried(model: ModelFolder) -> Iterator[Callable[[str], Tensor]]:
    """Yield a function that reads a carried tensor by its stored name. A tower that was trained is read as trained."""
    keys = {stored: name for name, stored in model.tower_names.items()} if model.has_trained_tower else {}
    chunks = ChunkReader(model.chunks or model.path) if keys else None

    def read(name: str) -> Tensor:
        if chunks is None or name not in keys:
            return reader.whole(name)
        indexed = chunks.tensors[keys[name]]
        matrix = torch.empty(indexed.shape, dtype=getattr(torch, indexed.dtype))
        chunks.fill([Region(keys[name], tuple((0, size) for size in indexed.shape), matrix)])
        return matrix.view(model.carried[name].shape)

    with open_stored(model.carried_files, model.quantisation) as reader:
        yield read


def write_carried(model: ModelFolder, folder: Path, files: Mapping[str, Sequence[str]]) -> int:
    """Write these carried tensors, by file name, and return their bytes. Only a quantised one changes: to bfloat16."""
    total = 0
    for file, names in files.items():
        with open_carried(model) as read:
            tensors = {name: read(name) for name in names}
            total += sum(tensor.nbytes for tensor in tensors.values())
            save_tensors(tensors, folder / file)
    return total


def remember_origin(model: ModelFolder, folder: Path, earlier: Path | None = None) -> None:
    """Give a Megatron folder what converting it back needs beside the trained weights, if it needs anything.

    The files of an `earlier` such folder of the same model are linked, and not written again.
    """
    if model.form is None or (model.form == usual_form(model.architecture) and not model.carried):
        return
    files = {f"carried-{number:05}.safetensors": names for number, names in enumerate(carried_batches(model), 1)}
    missing = {file: names for file, names in files.items() if not (earlier and _linked(earlier / file, folder))}
    write_carried(model, folder, missing)
    write_origin(folder, model.form, list(files))


def _linked(file: Path, folder: Path) -> bool:
    try:
        os.link(file, folder / file.name)
    except OSError:  # the file has been deleted, or the file system has no hard links
        return False
    return True
