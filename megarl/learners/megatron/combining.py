"""Adding up the experts' outputs for each row, in fp32 and in a fixed order.

Unless it is fused, Megatron's `unpermute` adds with `scatter_add_` in the run's type. On a GPU those additions come in
any order, so two passes over one batch would differ, and a later layer might choose other experts. The gradient of its
`permute` is the same kind of sum.
"""

from typing import Any

import torch
from megatron.core.transformer.moe import moe_utils, token_dispatcher
from torch import Tensor
from torch.nn.functional import embedding_bag


def use_ordered_sums() -> None:
    """For every token dispatcher of this process."""
    token_dispatcher.permute, token_dispatcher.unpermute = permute, unpermute


def permute(hidden: Tensor, *args: Any, fused: bool = False, **options: Any) -> Any:
    """Copies each row for each of its experts."""
    if fused:
        return moe_utils.permute(hidden, *args, fused=True, **options)
    copies, weights, rows, *others = moe_utils.permute(hidden.detach(), *args, **options)
    return _Copied.apply(hidden, copies, rows), weights, rows, *others  # type: ignore[no-untyped-call]


def unpermute(copies: Tensor, rows: Tensor, restore_shape: torch.Size, **options: Any) -> Any:
    """`copies` is [copies, hidden], and `rows` says which row each belongs to."""
    if options.get("fused") or any(options.get(name) is not None for name in ("probs", "batch_invariant_inverse_map")):
        return moe_utils.unpermute(copies, rows, restore_shape, **options)
    return _Summed.apply(copies, rows, restore_shape[0])  # type: ignore[no-untyped-call]


def _sum_by_row(copies: Tensor, rows: Tensor, row_count: int) -> Tensor:
    """`embedding_bag` sums each bag in order, in fp32, in one kernel that never waits for the host."""
    sorted_rows, order = rows.sort(stable=True)
    starts = torch.searchsorted(sorted_rows, torch.arange(row_count, device=rows.device))
    return embedding_bag(order, copies.detach().contiguous(), starts, mode="sum")


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, copies: Tensor, rows: Tensor, row_count: int) -> Tensor:
        ctx.save_for_backward(rows)
        return _sum_by_row(copies, rows, row_count)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return grads[0].index_select(0, *ctx.saved_tensors), None, None


class _Copied(torch.autograd.Function):
    """Gives the gradient to `copies`, which are `hidden[rows]` and were made without one."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, copies: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.row_count = len(hidden)
        return copies.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        (rows,) = ctx.saved_tensors
        return _sum_by_row(grads[0], rows, ctx.row_count), None, None
