"""Filling a layout from a model folder of either format. A rank reads only the parts that it holds."""

import contextlib
import functools
from collections.abc import Callable, Mapping

import torch
from safetensors import safe_open
from torch import Tensor

from megarl.errors import InputError
from megarl.weights.architecture import EMBEDDING, HEAD, SCORE
from megarl.weights.files.folder import SCALES, ModelFolder
from megarl.weights.files.megatron import ChunkReader, Regions
from megarl.weights.layout import Box, Layout, slices
from megarl.weights.sync.buckets import as_matrix

Loader = Callable[[Layout, Mapping[str, Tensor]], None]


def loader(folder: ModelFolder) -> Loader:
    """For many calls, from any thread; no file stays mapped between them. A critic of a causal model keeps its head."""
    if folder.megatron:
        return functools.partial(_load_chunks, folder, ChunkReader(folder.path))
    return functools.partial(_load_pretrained if folder.architecture.listed else _load_safetensors, folder)


def _load_pretrained(folder: ModelFolder, layout: Layout, parameters: Mapping[str, Tensor]) -> None:
    from megarl.weights.hf_model import pretrained_tensors

    tensors = pretrained_tensors(folder)
    for piece in (piece for piece in layout.pieces if piece.tensor != SCORE or folder.architecture.scalar_head):
        stored = as_matrix(tensors[piece.tensor])[slices(piece.box)]
        parameters[piece.parameter].detach()[slices(piece.locate(piece.box))].copy_(stored)


def _load_chunks(folder: ModelFolder, reader: ChunkReader, layout: Layout, parameters: Mapping[str, Tensor]) -> None:
    regions = Regions(layout, folder.architecture)
    reader.fill(region for name, parameter in parameters.items() for region in regions.of(name, parameter))


def _load_safetensors(folder: ModelFolder, layout: Layout, parameters: Mapping[str, Tensor]) -> None:
    with contextlib.ExitStack() as stack:
        opened = functools.cache(lambda file: stack.enter_context(safe_open(file, framework="pt")))

        def read(name: str, box: Box) -> Tensor:
            stored: Tensor = opened(folder.files[name]).get_slice(name)[slices(box)]
            if folder.fp8_block is None or stored.itemsize > 1:
                return stored
            rows, columns = (torch.arange(*span) // size for span, size in zip(box, folder.fp8_block, strict=True))
            scales = opened(folder.files[name + SCALES]).get_tensor(name + SCALES)
            return stored.float().mul_(scales[:, columns][rows])

        for piece in layout.pieces:
            names = (EMBEDDING, HEAD) if folder.architecture.tied and piece.tensor == EMBEDDING else (piece.tensor,)
            found = [read(name, piece.box) for name in names if name in folder.files]
            if piece.tensor == SCORE and not found:
                continue
            if any(not torch.equal(found[0], copy) for copy in found[1:]):
                raise InputError(
                    f"{folder.path} ties its head to its embedding, but stores different values for them; "
                    "set tie_word_embeddings to false in its config.json"
                )
            parameters[piece.parameter].detach()[slices(piece.locate(piece.box))].copy_(found[0])
