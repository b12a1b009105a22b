"""A packed micro-batch as tensors on the device, and causal attention over its sequences."""

import functools
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from megarl.cluster.transfers import to_device
from megarl.data.packing import ContextShare
from megarl.learners.rows import repeated_but_not_kept

_FLASH_WIDTHS = range(8, 257, 8)  # that flash attention has kernels for, and none in fp32


@dataclass(frozen=True)
class PackedInputs:
    """The arrays of a rank's `ContextShare` as tensors. Lengths stay on the host, so that using them stalls nothing."""

    tokens: Tensor
    positions: Tensor
    key_rows: Tensor
    predictors: Tensor
    labels: Tensor
    places: Tensor
    sampled: int  # in the whole pack
    query_lengths: list[int]
    key_lengths: list[int]
    query_offsets: Tensor  # [segments + 1]
    key_offsets: Tensor  # never the same tensor, or torch 2.15 may take cuDNN's mask, which aligns top-left
    masks: dict[tuple[int, int, int], Tensor] = field(default_factory=dict)  # which all layers share

    @classmethod
    def of(cls, share: ContextShare, device: torch.device) -> Self:
        def offsets(lengths: list[int]) -> Tensor:
            return to_device(np.array([0, *itertools.accumulate(lengths)], np.int32), device)

        return cls(
            tokens=to_device(share.pack.tokens[share.rows], device),
            positions=to_device(share.pack.positions[share.rows], device),
            key_rows=to_device(share.key_rows, device),
            predictors=to_device(share.predictors, device),
            labels=to_device(share.pack.labels[share.places], device),
            places=to_device(share.places, device),
            sampled=len(share.pack.labels),
            query_lengths=share.query_lengths,
            key_lengths=share.key_lengths,
            query_offsets=offsets(share.query_lengths),
            key_offsets=offsets(share.key_lengths),
        )


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, inputs: PackedInputs, scale: float, window: int | None = None
) -> Tensor:
    """Compute causal attention over a pack.

    Each tensor is [rows, heads, width]. A segment's queries are the last of its keys, so masks align bottom-right.

    With a `window`, a query sees that many keys, its own included.
    """
    if (width := value.shape[-1]) != query.shape[-1]:  # the kernels that never hold all scores need equal widths
        widest = max(width, query.shape[-1])
        query, key, value = (
            x if x.shape[-1] == widest else pad(x, (0, widest - x.shape[-1])) for x in (query, key, value)
        )
        return packed_attention(query, key, value, inputs, scale, window)[..., :width]
    with repeated_but_not_kept([key, value], inputs.key_rows) as (keys, values):
        if query.is_cuda and query.dtype != torch.float32 and width in _FLASH_WIDTHS:
            return _flash(query, keys, values, inputs, scale, window)
        queries = query.split(inputs.query_lengths)
        segments = zip(queries, keys.split(inputs.key_lengths), values.split(inputs.key_lengths), strict=True)
        return torch.cat([_attend(*segment, scale, window, inputs.masks) for segment in segments])


def _flash(query: Tensor, key: Tensor, value: Tensor, inputs: PackedInputs, scale: float, window: int | None) -> Tensor:
    lengths = inputs.query_offsets, inputs.key_offsets, max(inputs.query_lengths), max(inputs.key_lengths)
    return _varlen_attention()(
        query.contiguous(), key, value, *lengths, scale=scale, window_size=((window or 0) - 1, 0)
    )


@functools.cache
def _varlen_attention() -> Callable[..., Tensor]:
    """Return torch's variable-length flash attention, set up for grouped-query attention.

    torch 2.13 needs `enable_gqa` for that, and 2.11 has no such argument.
    """
    from torch.nn.attention.varlen import varlen_attn

    options: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
    return cast(Callable[..., Tensor], functools.partial(varlen_attn, **options))


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    masks: dict[tuple[int, int, int], Tensor],
) -> Tensor:
    prefix = len(key) - len(query)
    mask, reach = None, min(window or len(key), len(key))
    if prefix or reach < len(key):
        if (kind := (len(query), len(key), reach)) not in masks:
            seen = query.new_ones(len(query), len(key), dtype=torch.bool).tril_(prefix).triu_(prefix - reach + 1)
            masks[kind] = query.new_zeros(seen.shape).masked_fill_(~seen, -torch.inf)
        mask = masks[kind]
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    output = scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
    return output[0].transpose(0, 1)
