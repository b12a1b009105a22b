"""Filling a layout from safetensors files. They are memory-mapped, so a rank reads only its own slices."""

import contextlib
from collections.abc import Mapping

import torch
from safetensors import safe_open
from torch import Tensor

from megarl.errors import InputError
from megarl.weights.architecture import EMBEDDING, HEAD, SCORE
from megarl.weights.folder import ModelFolder
from megarl.weights.layout import Layout, slices


def load_weights(folder: ModelFolder, layout: Layout, parameters: Mapping[str, Tensor]) -> None:
    with contextlib.ExitStack() as stack:
        files = {file: stack.enter_context(safe_open(file, framework="pt")) for file in set(folder.files.values())}
        for piece in layout.pieces:
            names = (EMBEDDING, HEAD) if folder.architecture.tied and piece.tensor == EMBEDDING else (piece.tensor,)
            stored = [name for name in names if name in folder.files]
            if piece.tensor == SCORE and not stored:
                continue  # a critic made from a causal model keeps its new head
            first, *copies = (files[folder.files[name]].get_slice(name)[slices(piece.box)] for name in stored)
            if any(not torch.equal(first, copy) for copy in copies):
                raise InputError(
                    f"{folder.path} ties its head to its embedding, but stores different values for them; "
                    "set tie_word_embeddings to false in its config.json"
                )
            parameters[piece.parameter].detach()[slices(piece.locate(piece.box))].copy_(first)
