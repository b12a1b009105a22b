"""Making transformers' Gated DeltaNet layers take several sequences in one row of tokens, as its attention can."""

import functools
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from megarl.operators.delta_rule import DeltaInputs, log_decay


class Sequences(Protocol):
    """Knows which rows continue which others. A trainer's pack does, and so does an engine's cache."""

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor) -> Tensor:
        """Convolve [rows, channels], with what came before each row in its own sequence."""

    def recur(self, layer: int, inputs: DeltaInputs) -> Tensor:
        """Run the delta rule, from the state that each sequence has so far."""


def take_sequences_from(keyword: str, model: nn.Module) -> None:
    """Make the model's Gated DeltaNet layers ask the `Sequences` that the model is called with under `keyword`."""
    for name, module in model.named_modules():
        if name.endswith(".linear_attn"):
            module.forward = functools.partial(_forward, module, keyword)


def _forward(module: Any, keyword: str, hidden_states: Tensor, **arguments: Any) -> Tensor:
    sequences: Sequences = arguments[keyword]
    mixed, gate, b, a = _projections(module, hidden_states.flatten(0, 1))
    mixed = sequences.convolve(module.layer_idx, mixed, module.conv1d.weight.squeeze(1))
    query, key, value = mixed.split([module.key_dim, module.key_dim, module.value_dim], -1)
    query, key = (x.unflatten(1, (-1, module.head_k_dim)) for x in (query, key))
    value, gate = (x.unflatten(1, (-1, module.head_v_dim)) for x in (value, gate))
    inputs = DeltaInputs(query, key, value, log_decay(a, module.A_log, module.dt_bias), b.sigmoid())
    output: Tensor = module.out_proj(module.norm(sequences.recur(module.layer_idx, inputs), gate).flatten(1))
    return output.view_as(hidden_states)


def _projections(module: Any, rows: Tensor) -> tuple[Tensor, ...]:
    """Return the queries, keys and values side by side, the gate, `b` and `a`. Each is [rows, width]."""
    if hasattr(module, "in_proj_qkv"):
        return module.in_proj_qkv(rows), module.in_proj_z(rows), module.in_proj_b(rows), module.in_proj_a(rows)
    parts = module.fix_query_key_value_ordering(module.in_proj_qkvz(rows)[None], module.in_proj_ba(rows)[None])
    query, key, value, *others = (part[0].flatten(1) for part in parts)
    return torch.cat([query, key, value], 1), *others
