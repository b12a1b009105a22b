"""Filling a layout from a model folder of either format. A rank reads only the parts that it holds."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager

import torch
from safetensors import safe_open
from torch import Tensor

from megarl.errors import InputError
from megarl.models.architecture import EMBEDDING, HEAD, SCORE
from megarl.models.layout import Box, Layout, extent, slices
from megarl.models.stored_form import Place
from megarl.models.vision import TOWER
from megarl.weights.files.carrying import open_carried
from megarl.weights.files.contents import dequantised
from megarl.weights.files.folder import ModelFolder, untied_error
from megarl.weights.files.headers import read_headers
from megarl.weights.files.megatron import ChunkReader, Regions
from megarl.weights.files.megatron_index import found_format
from megarl.weights.files.merging import Read, merged_part
from megarl.weights.files.reading import open_stored
from megarl.weights.layouts.cuts import whole_layout
from megarl.weights.sync.buckets import as_matrix

Loader = Callable[[Layout, Mapping[str, Tensor]], None]
_Opener = Callable[[], AbstractContextManager[Read]]


def loader(folder: ModelFolder) -> Loader:
    """Return a function that fills a layout's parameters from the folder.

    It may be called many times, from any thread, and keeps no file mapped between calls. A critic's new value head is
    left as it is.
    """
    if folder.megatron and folder.adapter is None:
        return functools.partial(_load_chunks, folder, ChunkReader(folder.chunks or folder.path))
    return functools.partial(_load_pieces, folder, _opener(folder.adapter.base if folder.adapter else folder))


def load_tower(folder: ModelFolder, layout: Layout, parameters: Mapping[str, Tensor]) -> None:
    """Fill the pieces of a layout that belong to the vision tower. `loader` fills the others."""
    with open_carried(folder) as read:
        for piece in (piece for piece in layout.pieces if piece.tensor.startswith(TOWER)):
            part = as_matrix(read(folder.tower_names[piece.tensor]))[slices(piece.box)]
            parameters[piece.parameter].detach()[slices(piece.locate(piece.box))].copy_(part)


def _opener(folder: ModelFolder) -> _Opener:
    if folder.megatron:
        return functools.partial(_open_chunks, folder, ChunkReader(folder.chunks or folder.path))
    return functools.partial(
        _open_pretrained if folder.architecture.converted_by_transformers else _open_safetensors, folder
    )


def _load_pieces(folder: ModelFolder, opener: _Opener, layout: Layout, parameters: Mapping[str, Tensor]) -> None:
    model, changes = folder.architecture, folder.adapter.changes if folder.adapter else {}
    with opener() as read:
        for piece in (piece for piece in layout.pieces if piece.tensor in model.tensors()):
            if change := changes.get(piece.tensor):
                part = merged_part(change, model.tensors()[piece.tensor], piece.box, read)
            else:
                part = read(piece.tensor, piece.box)
            parameters[piece.parameter].detach()[slices(piece.locate(piece.box))].copy_(part)


def _load_chunks(folder: ModelFolder, reader: ChunkReader, layout: Layout, parameters: Mapping[str, Tensor]) -> None:
    regions = Regions(layout, found_format(folder.architecture, reader.tensors))
    reader.fill(region for name, parameter in parameters.items() for region in regions.of(name, parameter))


@contextlib.contextmanager
def _open_chunks(folder: ModelFolder, reader: ChunkReader) -> Iterator[Read]:
    def read(name: str, box: Box) -> Tensor:
        part = torch.empty(extent(box), dtype=getattr(torch, folder.dtypes[name]))
        _load_chunks(folder, reader, whole_layout(folder.architecture, [name]).cropped(name, box), {name: part})
        return part

    yield read


@contextlib.contextmanager
def _open_pretrained(folder: ModelFolder) -> Iterator[Read]:
    from megarl.weights.hf_model import load_pretrained  # importing transformers takes seconds

    model = folder.architecture
    tensors, distinct_parameters, unread = load_pretrained(folder.path, folder.stored_dtype, _read_for_loader(folder))
    if model.tied and distinct_parameters - model.tensors().keys():
        raise untied_error(folder.path)
    if model.scalar_head and SCORE in folder.files:
        with safe_open(folder.files[SCORE], framework="pt") as stored:
            tensors[SCORE] = stored.get_tensor(SCORE)
    for name, shape in model.full_shapes().items():
        if name in unread or name not in tensors or tensors[name].shape != shape:
            raise InputError(f"{folder.path} lacks the tensor {name} of shape {shape}, which its config.json implies")
    yield lambda name, box: as_matrix(tensors[name])[slices(box)]


def _read_for_loader(folder: ModelFolder) -> dict[str, Tensor] | None:
    """Return a generic model's tensors under a text-only model's names, if transformers cannot read its files."""
    if not (folder.architecture.multimodal or folder.quantisation):
        return None
    stored = dequantised(folder.path, read_headers(dict.fromkeys(folder.files.values())), folder.quantisation)
    with open_stored(folder.files, folder.quantisation) as reader:
        return {folder.export_form.text_name(name): reader.whole(name) for name in stored if name not in folder.carried}


@contextlib.contextmanager
def _open_safetensors(folder: ModelFolder) -> Iterator[Read]:
    model, form = folder.architecture, folder.export_form
    places = form.tensors(model).places
    with open_stored(folder.files, folder.quantisation) as reader:

        def read(name: str, box: Box) -> Tensor:
            if not (model.tied and name == EMBEDDING):
                return reader.part(places[name], box)
            pair = map(form.stored_name, (EMBEDDING, HEAD))
            first, *copies = (reader.part(Place(stored), box) for stored in pair if stored in folder.files)
            if any(not torch.equal(first, copy) for copy in copies):
                raise untied_error(folder.path)
            return first

        yield read
