"""A cache of keys, values and recurrent states that is written in place, with rows of different lengths.

transformers' own cache copies itself for every token, and repeats the keys for every query head under a mask.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from megarl.cluster.transfers import to_device
from megarl.operators.delta_rule import DeltaInputs, convolve, delta_rule, delta_rule_step
from megarl.operators.sinks import attend_with_sinks, weigh_values

_GROWTH_TOKENS = 64


class Span(NamedTuple):
    """A range of positions up to whose end the prompts of some rows are equal, so that it is computed once for all."""

    rows: slice
    start: int
    stop: int


class Twins(NamedTuple):
    """Which rows have equal tokens so far. A pass computes one of each kind, and every row keeps its own cache."""

    distinct: Tensor  # one row of each kind
    kinds: Tensor  # [rows]: each row's place in `distinct`


class AttentionOptions(NamedTuple):
    scale: float
    window: int | None
    sinks: Tensor | None


class KVCache:
    def __init__(self, lengths: list[int], device: torch.device, shifts: list[int] | None = None) -> None:
        """`shifts` say how far each row's RoPE positions are from its places in the cache, as they are after images."""
        self._lengths = np.array(lengths)  # of each live row
        self._shifts = None if shifts is None else to_device(np.array(shifts), device)
        self._device = device
        self._positions = to_device(self._lengths - 1, device)  # of each one's latest token
        self._capacity = max(lengths) + _GROWTH_TOKENS
        self._layers: dict[int, Tensor] = {}  # each [2, rows, kv_heads, capacity, head_dim]
        # For recurrent layers, by layer and kind: the convolution's last inputs, and the state. Each is [rows, ...].
        self._recurrent: dict[tuple[int, str], Tensor] = {}
        self._spans: list[Span] = []
        self._twins: Twins | None = None
        self._rotation: tuple[Tensor, tuple[Tensor, Tensor]] | None = None  # which a pass's layers share

    def start_prefill(self, spans: list[Span]) -> None:
        """Prepare for a forward pass over these spans' tokens, concatenated into one sequence."""
        self._spans = spans

    def start_step(self, twins: Twins | None = None) -> Tensor:
        """Prepare for a forward pass over one new token for each row, or for each distinct one.

        Return the positions of those tokens.
        """
        self._twins = twins
        self._spans, self._lengths, self._positions = [], self._lengths + 1, self._positions + 1
        width = int(self._lengths.max())
        self._ages = (self._positions[:, None] - torch.arange(width, device=self._device))[:, None, None]
        self._masks: dict[int | None, Tensor] = {}  # by window
        self._places: dict[torch.Size, Tensor] = {}  # where the new keys go, by their shape
        if width > self._capacity:
            self._capacity += _GROWTH_TOKENS
            for layer, stored in self._layers.items():
                self._layers[layer] = pad(stored, (0, 0, 0, _GROWTH_TOKENS))
        return self._distinct(self._positions if self._shifts is None else self._positions + self._shifts)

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
        for key, stored in self._recurrent.items():
            stored[gaps] = stored[fillers]
            self._recurrent[key] = stored[: len(live)]
        self._lengths, self._positions = self._lengths[order], self._positions[index]
        self._shifts = None if self._shifts is None else self._shifts[index]
        return order, index

    def extend(self, other: "KVCache") -> None:
        """Append the rows of another cache, which is emptied a layer at a time."""
        self._lengths = np.append(self._lengths, other._lengths)
        self._positions = torch.cat([self._positions, other._positions])
        if self._shifts is not None and other._shifts is not None:
            self._shifts = torch.cat([self._shifts, other._shifts])
        self._capacity = int(self._lengths.max()) + _GROWTH_TOKENS
        for layer, stored in self._layers.items():
            parts = stored, other._layers.pop(layer)
            self._layers[layer] = torch.cat([pad(x, (0, 0, 0, self._capacity - x.shape[3])) for x in parts], 1)
        for key, stored in self._recurrent.items():
            self._recurrent[key] = torch.cat([stored, other._recurrent.pop(key)])

    def rotation(self, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Return a pass's RoPE factors, [batch, tokens, 1, dim], for a head and for its swapped halves."""
        if self._rotation is None or self._rotation[0] is not cos:
            first, second = sin.chunk(2, -1)
            self._rotation = cos, (cos[:, :, None], torch.cat([-first, second], -1)[:, :, None])
        return self._rotation[1]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Cache a layer's keys and values, and attend: [batch, heads, tokens, dim] to [batch, tokens, heads, dim]."""
        (_, kv_heads, _, head_dim), (scale, window, sinks) = key.shape, options
        if layer not in self._layers:
            self._layers[layer] = key.new_zeros(2, len(self._lengths), kv_heads, self._capacity, head_dim)
        keys, values = stored = self._layers[layer]
        if self._spans:
            lengths = self._span_lengths()
            parts = zip(self._spans, query.split(lengths, 2), torch.stack([key, value]).split(lengths, 3), strict=True)
            return torch.cat([_prefill(stored, *part, options) for part in parts], 1)
        query, key, value = map(self._for_each_row, (query, key, value))
        if key.shape not in self._places:
            self._places[key.shape] = self._positions[:, None, None, None].expand(key.shape)
        keys.scatter_(2, self._places[key.shape], key)
        values.scatter_(2, self._places[key.shape], value)
        if window not in self._masks:
            hidden = (self._ages < 0) | (self._ages >= window) if window else self._ages < 0
            self._masks[window] = query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        seen = slice(max(int(self._lengths.min()) - window, 0) if window else 0, self._ages.shape[-1])
        keys, values, mask = keys[:, :, seen], values[:, :, seen], self._masks[window][..., seen]
        if sinks is not None:
            return self._distinct(weigh_values(query, keys, values, sinks, mask[:, None] == 0, scale).transpose(1, 2))
        grouped = query.reshape(len(query), kv_heads, -1, head_dim)  # the heads that share keys act as several queries
        output = scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
        return self._distinct(output.reshape(len(query), 1, -1, head_dim))

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor) -> Tensor:
        """Convolve a recurrent layer's inputs, [tokens, channels], and keep each row's last ones."""
        channels, width = weight.shape
        if (layer, "inputs") not in self._recurrent:
            self._recurrent[layer, "inputs"] = inputs.new_zeros(len(self._lengths), width - 1, channels)
        history = self._recurrent[layer, "inputs"]
        if not self._spans:
            extended = torch.cat([history, self._for_each_row(inputs)[:, None]], 1)
            history.copy_(extended[:, 1:])
            return self._distinct(convolve(extended, weight).squeeze(1))
        outputs = []
        for span, rows in zip(self._spans, inputs.split(self._span_lengths()), strict=True):
            extended = torch.cat([history[span.rows.start], rows])
            history[span.rows] = extended[1 - width :]
            outputs.append(convolve(extended, weight))
        return torch.cat(outputs)

    def recur(self, layer: int, inputs: DeltaInputs) -> Tensor:
        """Run the delta rule on from each row's state, and keep the new states."""
        if (layer, "states") not in self._recurrent:
            self._recurrent[layer, "states"] = inputs.zero_states(len(self._lengths))
        states = self._recurrent[layer, "states"]
        if not self._spans:
            return self._distinct(delta_rule_step(DeltaInputs(*map(self._for_each_row, inputs)), states))
        outputs = []
        for span, *parts in zip(self._spans, *(part.split(self._span_lengths()) for part in inputs), strict=True):
            output, final = delta_rule(DeltaInputs(*parts), [span.stop - span.start], states[span.rows.start, None])
            states[span.rows] = final
            outputs.append(output)
        return torch.cat(outputs)

    def _for_each_row(self, tensor: Tensor) -> Tensor:
        return tensor if self._twins is None else tensor.index_select(0, self._twins.kinds)

    def _distinct(self, tensor: Tensor) -> Tensor:
        return tensor if self._twins is None else tensor.index_select(0, self._twins.distinct)

    def _span_lengths(self) -> list[int]:
        return [span.stop - span.start for span in self._spans]


def _prefill(stored: Tensor, span: Span, query: Tensor, new: Tensor, options: AttentionOptions) -> Tensor:
    scale, window, sinks = options
    stored[:, span.rows, :, span.start : span.stop] = new
    keys, values = stored[:, span.rows.start, None, :, : span.stop]
    if sinks is None and (window is None or window >= span.stop) and 2 * span.start > span.stop:
        visible = query.new_ones(query.shape[2], span.stop, dtype=torch.bool).tril_(span.start)
        return scaled_dot_product_attention(query, keys, values, visible, scale=scale, enable_gqa=True).transpose(1, 2)
    if sinks is None and (window is None or window >= span.stop):
        query = pad(query, (0, 0, span.start, 0))  # the causal kernels, which need no mask, want a query for each key
        output = scaled_dot_product_attention(query, keys, values, is_causal=True, scale=scale, enable_gqa=True)
        return output[:, :, span.start :].transpose(1, 2)
    if sinks is None:  # a sink of minus infinity takes nothing, and only the window remains
        sinks = query.new_full((query.shape[1],), -torch.inf)
    query, keys, values = (tensor[0].transpose(0, 1) for tensor in (query, keys, values))
    return attend_with_sinks(query, keys, values, sinks, scale, window)[None]


def cached_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, *, kv_cache: KVCache, **given: Any
) -> tuple[Tensor, None]:
    """Attend through `KVCache`, for transformers' `AttentionInterface`. The cache is a keyword of the model's call."""
    if (width := value.shape[-1]) != key.shape[-1]:  # as in latent attention
        query, key, value = (
            pad(tensor, (0, max(width, key.shape[-1]) - tensor.shape[-1])) for tensor in (query, key, value)
        )
    options = AttentionOptions(given["scaling"], given.get("sliding_window") or None, given.get("s_aux"))
    return kv_cache.attend(module.layer_idx, query, key, value, options)[..., :width], None
