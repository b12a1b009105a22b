"""Giving a zero gradient to the parameters that a pass did not use, so that all ranks reduce the same ones.

A short sequence may not reach every parameter of a layer, and FSDP would then hang or add up the wrong tensors.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


def reduce_unused_parameters(unit: Any) -> None:
    """Make a module that `fully_shard` has wrapped reduce a zero gradient for each parameter that a pass skips."""
    if hasattr(unit, "set_reduce_scatter_unused_params"):
        unit.set_reduce_scatter_unused_params(True)
    else:  # torch 2.11. The hook must come before FSDP's own, while the unit's parameters are still whole
        unit.register_forward_hook(_depend_on_all_parameters, prepend=True)


def _depend_on_all_parameters(unit: nn.Module, _: Any, output: Any) -> Any:
    whole = [one for one in unit.parameters() if one.requires_grad and not isinstance(one, DTensor)]
    if not whole or not torch.is_grad_enabled():
        return output
    if isinstance(output, Tensor):
        return _WithZeroGradients.apply(output, *whole)  # type: ignore[no-untyped-call]
    return type(output)([_WithZeroGradients.apply(output[0], *whole), *output[1:]])  # type: ignore[no-untyped-call]


class _WithZeroGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, *parameters: Tensor) -> Tensor:
        ctx.zeros = [parameter.new_zeros(()).expand(parameter.shape) for parameter in parameters]
        return output.detach()  # FSDP wants no view

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return grads[0], *ctx.zeros
