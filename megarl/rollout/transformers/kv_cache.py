"""A KV cache that is written in place, with rows of different lengths.

transformers' own cache copies itself for every token, and repeats the keys for every query head under a mask.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from megarl.cluster.transfers import to_device

_GROWTH_TOKENS = 64


class Span(NamedTuple):
    """A range of positions up to whose end the prompts of some rows are equal, so that it is computed once for all."""

    rows: slice
    start: int
    stop: int


class KVCache:
    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self._lengths = np.array(lengths)  # of each live row
        self._device = device
        self._positions = to_device(self._lengths - 1, device)  # of each one's latest token
        self._capacity = max(lengths) + _GROWTH_TOKENS
        self._layers: dict[int, Tensor] = {}  # each [2, rows, kv_heads, capacity, head_dim]
        self._spans: list[Span] = []

    def start_prefill(self, spans: list[Span]) -> None:
        """Prepare for a forward pass over these spans' tokens, concatenated into one sequence."""
        self._spans = spans

    def start_step(self) -> Tensor:
        """Prepare for a forward pass over one new token for each row. Return their positions, [rows]."""
        self._spans, self._lengths, self._positions = [], self._lengths + 1, self._positions + 1
        self._rows, width = torch.arange(len(self._lengths), device=self._device), int(self._lengths.max())
        self._visible = (torch.arange(width, device=self._device) <= self._positions[:, None])[:, None, None]
        if width > self._capacity:
            self._capacity += _GROWTH_TOKENS
            for layer, stored in self._layers.items():
                self._layers[layer] = pad(stored, (0, 0, 0, _GROWTH_TOKENS))
        return self._positions

    def keep(self, live: list[int]) -> tuple[list[int], Tensor]:
        """Drop all rows but the `live` ones, filling the gaps from the end so that few move.

        Returns each new row's old index, on the host and on the device.
        """
        spare, alive = [row for row in live if row >= len(live)], set(live)
        order = [row if row in alive else spare.pop() for row in range(len(live))]
        index = to_device(np.array(order), self._device)
        gaps = to_device(np.flatnonzero(order != np.arange(len(order))), self._device)
        fillers = index[gaps]
        for layer, stored in self._layers.items():
            stored[:, gaps] = stored[:, fillers]
            self._layers[layer] = stored[:, : len(live)]
        self._lengths, self._positions = self._lengths[order], self._positions[index]
        return order, index

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Cache a layer's keys and values, and attend: [batch, heads, tokens, dim] to [batch, tokens, heads, dim]."""
        _, kv_heads, _, head_dim = key.shape
        if layer not in self._layers:
            self._layers[layer] = key.new_zeros(2, len(self._lengths), kv_heads, self._capacity, head_dim)
        keys, values = stored = self._layers[layer]
        if self._spans:
            lengths = [span.stop - span.start for span in self._spans]
            parts = zip(self._spans, query.split(lengths, 2), torch.stack([key, value]).split(lengths, 3), strict=True)
            return torch.cat([_prefill(stored, *part, scale) for part in parts], 1)
        keys[self._rows, :, self._positions], values[self._rows, :, self._positions] = key[:, :, 0], value[:, :, 0]
        width = self._visible.shape[-1]
        grouped = query.reshape(len(query), kv_heads, -1, head_dim)  # the heads that share keys act as several queries
        output = scaled_dot_product_attention(
            grouped, keys[:, :, :width], values[:, :, :width], self._visible, scale=scale
        )
        return output.reshape(len(query), 1, -1, head_dim)


def _prefill(stored: Tensor, span: Span, query: Tensor, new: Tensor, scale: float) -> Tensor:
    stored[:, span.rows, :, span.start : span.stop] = new
    keys, values = stored[:, span.rows.start, None, :, : span.stop]
    query = pad(query, (0, 0, span.start, 0))  # the causal kernels, which need no mask, want a query for each key
    output = scaled_dot_product_attention(query, keys, values, is_causal=True, scale=scale, enable_gqa=True)
    return output[:, :, span.start :].transpose(1, 2)


def cached_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, *, scaling: float, kv_cache: KVCache, **_: Any
) -> tuple[Tensor, None]:
    """Attend through `KVCache`, for transformers' `AttentionInterface`. The cache is a keyword of the model's call."""
    if (width := value.shape[-1]) != key.shape[-1]:  # as in latent attention
        query, key, value = (
            pad(tensor, (0, max(width, key.shape[-1]) - tensor.shape[-1])) for tensor in (query, key, value)
        )
    return kv_cache.attend(module.layer_idx, query, key, value, scaling)[..., :width], None
