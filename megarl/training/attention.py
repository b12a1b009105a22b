"""A pack on the device, and causal attention over its segments."""

import itertools
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from megarl.data.packing import Pack
from megarl.training.rows import repeated_but_not_kept


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Without waiting for the device."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


@dataclass(frozen=True)
class PackedInputs:
    """The arrays of a `Pack` as tensors. Lengths stay on the host, so that using them stalls nothing."""

    tokens: Tensor
    positions: Tensor
    key_rows: Tensor
    predictors: Tensor
    labels: Tensor
    query_lengths: list[int]
    key_lengths: list[int]
    query_offsets: Tensor  # [segments + 1]
    key_offsets: Tensor  # [segments + 1]

    @classmethod
    def of(cls, pack: Pack, device: torch.device) -> Self:
        def offsets(lengths: list[int]) -> Tensor:
            return to_device(np.array([0, *itertools.accumulate(lengths)], np.int32), device)

        return cls(
            tokens=to_device(pack.tokens, device),
            positions=to_device(pack.positions, device),
            key_rows=to_device(pack.key_rows, device),
            predictors=to_device(pack.predictors, device),
            labels=to_device(pack.labels, device),
            query_lengths=pack.query_lengths,
            key_lengths=pack.key_lengths,
            query_offsets=offsets(pack.query_lengths),
            key_offsets=offsets(pack.key_lengths),
        )


def packed_attention(query: Tensor, key: Tensor, value: Tensor, inputs: PackedInputs) -> Tensor:
    """Each is [rows, heads, head_dim]. A segment's queries are the last of its keys, so masks align bottom-right."""
    with repeated_but_not_kept([key, value], inputs.key_rows) as (keys, values):
        if query.is_cuda and query.dtype != torch.float32:  # flash attention has no fp32 kernel
            return _flash(query, keys, values, inputs)
        queries = query.split(inputs.query_lengths)
        segments = zip(queries, keys.split(inputs.key_lengths), values.split(inputs.key_lengths), strict=True)
        return torch.cat([_attend(*segment) for segment in segments])


def _flash(query: Tensor, key: Tensor, value: Tensor, inputs: PackedInputs) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    offsets = inputs.query_offsets, inputs.key_offsets
    longest = max(inputs.query_lengths), max(inputs.key_lengths)
    output = varlen_attn(query.contiguous(), key, value, *offsets, *longest, window_size=(-1, 0), enable_gqa=True)
    assert isinstance(output, Tensor)
    return output


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    prefix = len(key) - len(query)
    mask = query.new_ones(len(query), len(key), dtype=torch.bool).tril_(prefix) if prefix else None
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    output = scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=True)
    return output[0].transpose(0, 1)
