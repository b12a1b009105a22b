"""A packed micro-batch as tensors on the device, and causal attention over its sequences."""

import functools
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from megarl.cluster.transfers import to_device
from megarl.data.packing import ContextShare
from megarl.learners.recurrence import PackedSequences
from megarl.learners.rows import repeated_but_not_kept
from megarl.learners.tiles import Tiles
from megarl.operators.sinks import attend_with_sinks

FLASH_WIDTHS = range(8, 257, 8)  # that flash attention has kernels for, and none in fp32


@dataclass(frozen=True)
class PackedInputs:
    """The arrays of a rank's `ContextShare` as tensors. Lengths stay on the host, so that using them stalls nothing."""

    tokens: Tensor  # with 0 for an image's, whose embeddings are replaced
    positions: Tensor
    key_rows: Tensor | None  # None: no prefix is shared, so every row is a key once, in order
    predictors: Tensor
    labels: Tensor
    places: Tensor
    predictions: int  # in the whole pack
    query_lengths: list[int]
    key_lengths: list[int]
    query_offsets: Tensor  # [segments + 1]
    key_offsets: Tensor  # never the same tensor, or torch 2.15 may take cuDNN's mask, which aligns top-left
    sequences: PackedSequences  # for recurrent layers
    tiles: Tiles  # for attention without flash attention
    share: ContextShare  # for what only the head reads, and so only the last pipeline stage puts on its device

    @classmethod
    def of(cls, share: ContextShare, device: torch.device) -> Self:
        def offsets(lengths: list[int]) -> Tensor:
            return to_device(np.array([0, *itertools.accumulate(lengths)], np.int32), device)

        return cls(
            tokens=to_device(share.pack.tokens[share.rows].clip(0), device),
            positions=to_device(share.pack.positions[share.rows], device),
            key_rows=None
            if np.array_equal(share.key_rows, np.arange(len(share.gathered)))
            else to_device(share.key_rows, device),
            predictors=to_device(share.predictors, device),
            labels=to_device(share.pack.labels[share.places], device),
            places=to_device(share.places, device),
            predictions=len(share.pack.labels),
            query_lengths=share.query_lengths,
            key_lengths=share.key_lengths,
            query_offsets=offsets(share.query_lengths),
            key_offsets=offsets(share.key_lengths),
            sequences=PackedSequences(share, device),
            tiles=Tiles(share),
            share=share,
        )


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    inputs: PackedInputs,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Compute causal attention over a pack.

    Each tensor is [rows, heads, width]. A segment's queries are the last of its keys, so masks align bottom-right.

    With a `window`, a query sees that many keys, its own included. `sinks` has a further score for each head.
    """
    if (width := value.shape[-1]) != query.shape[-1]:  # the kernels that never hold all scores need equal widths
        widest = max(width, query.shape[-1])
        query, key, value = (
            x if x.shape[-1] == widest else pad(x, (0, widest - x.shape[-1])) for x in (query, key, value)
        )
        return packed_attention(query, key, value, inputs, scale, window, sinks)[..., :width]
    has_flash = query.is_cuda and query.dtype != torch.float32 and width in FLASH_WIDTHS
    if not has_flash and sinks is None:
        return inputs.tiles.attend(query, key, value, scale, window)
    with repeated_but_not_kept([key, value], inputs.key_rows) as (keys, values):
        if sinks is None:
            return _flash(query, keys, values, inputs, scale, window)
        if has_flash:
            output: Tensor = _FlashWithSinks.apply(query.contiguous(), keys, values, sinks, inputs, scale, window)  # type: ignore[no-untyped-call]
            return output
        queries = query.split(inputs.query_lengths)
        segments = zip(queries, keys.split(inputs.key_lengths), values.split(inputs.key_lengths), strict=True)
        return torch.cat([attend_with_sinks(*segment, sinks, scale, window) for segment in segments])


def _flash(query: Tensor, key: Tensor, value: Tensor, inputs: PackedInputs, scale: float, window: int | None) -> Tensor:
    lengths = inputs.query_offsets, inputs.key_offsets, max(inputs.query_lengths), max(inputs.key_lengths)
    return _varlen_attention()(
        query.contiguous(), key, value, *lengths, scale=scale, window_size=((window or 0) - 1, 0)
    )


class _FlashWithSinks(torch.autograd.Function):
    """Flash attention with sinks. A sink only adds to the softmax's denominator, so it scales the output down.

    torch's public `varlen_attn` gives no gradient for that denominator. But the backward kernel derives the weights
    from the denominator that it is handed, and so is exact when it gets the one with the sink.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor,
        inputs: PackedInputs,
        scale: float,
        window: int | None,
    ) -> Tensor:
        longest = max(inputs.query_lengths), max(inputs.key_lengths)
        ctx.arguments = inputs.query_offsets, inputs.key_offsets, *longest, 0.0, window is None  # no dropout; causal
        ctx.options = {"scale": scale, "window_size_left": (window or 0) - 1, "window_size_right": 0}
        output, without_sinks, random_state, unused, _ = torch.ops.aten._flash_attention_forward(
            query, key, value, *ctx.arguments, False, **ctx.options
        )
        log_denominator = torch.logaddexp(without_sinks, sinks.float()[:, None])  # [heads, rows]
        output.mul_((without_sinks - log_denominator).exp().T[..., None])
        ctx.save_for_backward(query, key, value, output, log_denominator, sinks)
        ctx.random_state = random_state, unused
        return cast(Tensor, output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, output, log_denominator, sinks), grad = ctx.saved_tensors, grads[0].contiguous()
        gradients = torch.ops.aten._flash_attention_backward(
            grad, query, key, value, output, log_denominator, *ctx.arguments, *ctx.random_state, **ctx.options
        )
        sink_weights = (sinks.float()[:, None] - log_denominator).exp()
        sinks_grad = -(sink_weights * (grad.float() * output).sum(-1).T).sum(1)
        return *gradients, sinks_grad.to(sinks.dtype), None, None, None


@functools.cache
def _varlen_attention() -> Callable[..., Tensor]:
    """Return torch's variable-length flash attention, set up for grouped-query attention.

    torch 2.13 needs `enable_gqa` for that, and 2.11 has no such argument.
    """
    from torch.nn.attention.varlen import varlen_attn

    options: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
    return cast(Callable[..., Tensor], functools.partial(varlen_attn, **options))
