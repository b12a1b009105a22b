"""Filling a layout from a model folder of either format. A rank reads only the parts that it holds."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from megarl.errors import InputError
from megarl.weights.architecture import EMBEDDING, HEAD, SCORE
from megarl.weights.folder import ModelFolder
from megarl.weights.layout import Layout, slices
from megarl.weights.megatron_files import ChunkReader, Regions

Loader = Callable[[Layout, Mapping[str, Tensor]], None]


def load_weights(folder: ModelFolder, layout: Layout, parameters: Mapping[str, Tensor]) -> None:
    """A critic that is made from a causal model keeps its new head."""
    loader(folder)(layout, parameters)


def loader(folder: ModelFolder) -> Loader:
    """`load_weights` for many calls, from any thread. No file stays mapped between them."""
    if folder.megatron:
        return partial(_load_chunks, folder, ChunkReader(folder.path))
    return partial(_load_safetensors, folder)


def _load_chunks(folder: ModelFolder, reader: ChunkReader, layout: Layout, parameters: Mapping[str, Tensor]) -> None:
    regions = Regions(layout, folder.architecture)
    reader.fill(region for name, parameter in parameters.items() for region in regions.of(name, parameter))


def _load_safetensors(folder: ModelFolder, layout: Layout, parameters: Mapping[str, Tensor]) -> None:
    with contextlib.ExitStack() as stack:
        files: dict[Path, Any] = {}
        for piece in layout.pieces:
            names = (EMBEDDING, HEAD) if folder.architecture.tied and piece.tensor == EMBEDDING else (piece.tensor,)
            stored = {name: folder.files[name] for name in names if name in folder.files}
            if piece.tensor == SCORE and not stored:
                continue
            for file in set(stored.values()) - files.keys():
                files[file] = stack.enter_context(safe_open(file, framework="pt"))
            first, *copies = (files[file].get_slice(name)[slices(piece.box)] for name, file in stored.items())
            if any(not torch.equal(first, copy) for copy in copies):
                raise InputError(
                    f"{folder.path} ties its head to its embedding, but stores different values for them; "
                    "set tie_word_embeddings to false in its config.json"
                )
            parameters[piece.parameter].detach()[slices(piece.locate(piece.box))].copy_(first)
