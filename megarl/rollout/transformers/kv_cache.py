"""A KV cache that is written in place, with rows of different lengths.

transformers' own cache copies itself for every token, and repeats the keys for every query head under a mask.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

_GROWTH_TOKENS = 64


class KVCache:
    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths = list(lengths)  # of each live row
        self._device = device
        self._capacity = max(lengths) + _GROWTH_TOKENS
        self._layers: dict[int, Tensor] = {}  # each [2, rows, kv_heads, capacity, head_dim]
        self._prefill_rows: list[int] = []

    def start_prefill(self, rows: list[int]) -> None:
        """The next forward pass is one prompt, which all these rows begin with."""
        self._prefill_rows = rows

    def start_step(self) -> Tensor:
        """The next forward pass is one new token for each row. Returns their positions, [rows]."""
        self._prefill_rows = []
        self._positions = torch.tensor(self.lengths, device=self._device)
        self._rows = torch.arange(len(self.lengths), device=self._device)
        self.lengths = [length + 1 for length in self.lengths]
        self._visible = (torch.arange(max(self.lengths), device=self._device) <= self._positions[:, None])[
            :, None, None
        ]
        if max(self.lengths) > self._capacity:
            self._capacity += _GROWTH_TOKENS
            for layer, stored in self._layers.items():
                self._layers[layer] = pad(stored, (0, 0, 0, _GROWTH_TOKENS))
        return self._positions

    def keep(self, live: list[int]) -> list[int]:
        """Drop all other rows, filling the gaps from the end so that few move. Returns each new row's old index."""
        spare, alive = [row for row in live if row >= len(live)], set(live)
        order = [row if row in alive else spare.pop() for row in range(len(live))]
        gaps = [row for row, old in enumerate(order) if row != old]
        for layer, stored in self._layers.items():
            stored[:, gaps] = stored[:, [order[row] for row in gaps]]
            self._layers[layer] = stored[:, : len(live)]
        self.lengths = [self.lengths[old] for old in order]
        return order

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Takes [batch, heads, tokens, head_dim], and returns [batch, tokens, heads, head_dim]."""
        _, kv_heads, tokens, head_dim = key.shape
        if layer not in self._layers:
            self._layers[layer] = key.new_zeros(2, len(self.lengths), kv_heads, self._capacity, head_dim)
        keys, values = self._layers[layer]
        if self._prefill_rows:
            keys[self._prefill_rows, :, :tokens], values[self._prefill_rows, :, :tokens] = key, value
            output = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
            return output.transpose(1, 2)
        keys[self._rows, :, self._positions], values[self._rows, :, self._positions] = key[:, :, 0], value[:, :, 0]
        width = self._visible.shape[-1]
        grouped = query.reshape(len(query), kv_heads, -1, head_dim)  # the heads that share keys act as several queries
        output = scaled_dot_product_attention(
            grouped, keys[:, :, :width], values[:, :, :width], self._visible, scale=scale
        )
        return output.reshape(len(query), 1, -1, head_dim)


def cached_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, *, scaling: float, kv_cache: KVCache, **_: Any
) -> tuple[Tensor, None]:
    """For transformers' `AttentionInterface`. The cache arrives as a keyword argument of the model's forward pass."""
    if (width := value.shape[-1]) != key.shape[-1]:  # as in latent attention
        query, key, value = (pad(own, (0, max(width, key.shape[-1]) - own.shape[-1])) for own in (query, key, value))
    return kv_cache.attend(module.layer_idx, query, key, value, scaling)[..., :width], None
