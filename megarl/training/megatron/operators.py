"""The work between a layer's matrix products, with gradients that make few passes over memory and keep little."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu


def swiglu(both: Tensor) -> Tensor:
    """[..., 2 * width], the gate first, to [..., width]."""
    output: Tensor = _SwiGLU.apply(both)  # type: ignore[no-untyped-call]
    return output


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on [..., width], whose two halves form the pairs. `cos` and `sin` are [..., width / 2]."""
    output: Tensor = _Rotate.apply(heads, cos, sin)  # type: ignore[no-untyped-call]
    return output


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    """torch has a kernel for this on a GPU only."""
    if hidden.is_cuda or hidden.dtype != torch.float32:
        return torch.nn.functional.rms_norm(hidden, weight.shape, weight, eps)
    output: Tensor = _RMSNorm.apply(hidden, weight, eps)  # type: ignore[no-untyped-call]
    return output


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        gate, up = both.chunk(2, -1)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        (both,), (grad,) = ctx.saved_tensors, grads
        both_grad = torch.empty_like(both)
        (gate, up), (gate_grad, up_grad) = both.chunk(2, -1), both_grad.chunk(2, -1)
        torch.ops.aten.silu_backward.grad_input(torch.mul(grad, up, out=gate_grad), gate, grad_input=gate_grad)
        torch.ops.aten.silu.out(gate, out=up_grad).mul_(grad)
        return both_grad


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned(heads, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turned(grads[0], cos, sin, -1), None, None


def _turned(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    output = heads.new_empty(heads.shape)
    (x, y), (new_x, new_y) = heads.chunk(2, -1), output.chunk(2, -1)
    torch.mul(x, cos, out=new_x).addcmul_(y, sin, value=-direction)
    torch.mul(y, cos, out=new_y).addcmul_(x, sin, value=direction)
    return output


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = (torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).square() / len(weight) + eps).rsqrt()
        ctx.save_for_backward(hidden, weight, scale)
        output: Tensor = (hidden * scale).mul_(weight)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        (hidden, weight, scale), (grad,) = ctx.saved_tensors, grads
        product = grad * hidden
        weight_grad = scale.flatten() @ product.flatten(0, -2)
        along = (product @ weight)[..., None] * scale.square() / len(weight)
        hidden_grad = torch.mul(grad, weight, out=product).addcmul_(hidden, along, value=-1).mul_(scale)
        return hidden_grad, weight_grad, None
