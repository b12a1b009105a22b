"""The kernels in torch's operators, with few passes over memory and few temporaries."""

import torch
from torch import Tensor
from torch.nn.functional import silu


def swiglu(both: Tensor) -> Tensor:
    """Return `silu(gate) * up`, [..., width], from [..., 2 * width] with the gate first."""
    gate, up = both.chunk(2, -1)
    return silu(gate).mul_(up)


def swiglu_grad(both: Tensor, grad: Tensor) -> Tensor:
    """The gradient of `swiglu`'s input, given that of its output."""
    both_grad = torch.empty_like(both)
    (gate, up), (gate_grad, up_grad) = both.chunk(2, -1), both_grad.chunk(2, -1)
    torch.ops.aten.silu_backward.grad_input(torch.mul(grad, up, out=gate_grad), gate, grad_input=gate_grad)
    torch.ops.aten.silu.out(gate, out=up_grad).mul_(grad)
    return both_grad


def rotate(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """RoPE on [rows, 1, heads, width], whose two halves form the pairs. A `direction` of -1 turns them back.

    `cos` and `sin` are [rows, 1, 1, width / 2].
    """
    output = heads.new_empty(heads.shape)
    (x, y), (new_x, new_y) = heads.chunk(2, -1), output.chunk(2, -1)
    torch.mul(x, cos, out=new_x).addcmul_(y, sin, value=-direction)
    torch.mul(y, cos, out=new_y).addcmul_(x, sin, value=direction)
    return output


def fp32_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for two matrices, as fp32."""
    return (left @ right).float()


def logit_summary(logits: Tensor, columns: Tensor, temperature: float) -> Tensor:
    """[3, tokens]: the log-sum-exp of `logits / temperature`, their expected value, and the label's.

    `logits` is [tokens, width] in fp32, and may be overwritten. `columns` holds each label's column. A label outside
    the width gives 0.
    """
    places, inside = _places(columns, logits.shape[1])
    chosen = logits.div_(temperature).gather(1, places)[:, 0] * inside
    peak = logits.amax(1)
    masses = logits.sub_(peak[:, None]).exp()
    mass = masses.sum(1)
    return torch.stack([peak + mass.log(), peak + masses.mul_(logits).sum(1) / mass, chosen])


def logit_grad(
    logits: Tensor,
    columns: Tensor,
    temperature: float,
    normaliser: Tensor,
    mean: Tensor,
    by_log_prob: Tensor,
    by_entropy: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """`by_log_prob * d log_prob / dz + by_entropy * d entropy / dz` at `z = logits / temperature`, in `dtype`.

    The first derivative is `onehot - p`, and the second is `-p (z - mean)`. `normaliser` and `mean` are the first two
    rows of the whole vocabulary's `logit_summary`.
    """
    logits.div_(temperature)
    factor = -by_log_prob[:, None]
    if by_entropy is not None:
        factor = (logits - mean[:, None]).mul_(-by_entropy[:, None]).add_(factor)
    grad = logits.sub_(normaliser[:, None]).exp_().mul_(factor)
    places, inside = _places(columns, logits.shape[1])
    return grad.scatter_add_(1, places, (by_log_prob * inside)[:, None]).to(dtype)


def _places(columns: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The columns as a valid index, [tokens, 1], and whether each was inside the width, [tokens]."""
    inside = (columns >= 0) & (columns < width)
    return (columns * inside)[:, None], inside
