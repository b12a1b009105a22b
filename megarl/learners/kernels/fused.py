"""GPU versions of the functions in `plain.py`: SwiGLU, RoPE, and the log-prob and entropy terms of logits.

Each Triton kernel reads its inputs once, computes in fp32, and rounds once.

Token indices are 64 bits wide, since a long micro-batch has more than 2**31 elements in its MLP.
"""

# Triton reads a kernel's annotations as its own types, and has none for a pointer.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 1024  # that one program takes at a time
_HEADS = 16  # that one program rotates


def swiglu(both: Tensor) -> Tensor:
    width = both.shape[-1] // 2
    output = both.new_empty(*both.shape[:-1], width)
    _swiglu[_tiles(output)](both.contiguous(), output, width, _COLUMNS)
    return output


def swiglu_grad(both: Tensor, grad: Tensor) -> Tensor:
    both_grad = both.new_empty(both.shape)
    _swiglu_grad[_tiles(grad)](both.contiguous(), grad.contiguous(), both_grad, grad.shape[-1], _COLUMNS)
    return both_grad


def rotate(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    output, given = heads.new_empty(heads.shape), heads.squeeze(1)
    rows, count, width = given.shape
    angles, half = (cos.contiguous(), sin.contiguous()), width // 2
    _rotate[rows, triton.cdiv(count, _HEADS)](
        given, *angles, output, *given.stride(), count, float(direction), half, triton.next_power_of_2(half), _HEADS
    )
    return output


def fp32_product(left: Tensor, right: Tensor) -> Tensor:
    """Tensor cores add in fp32, and this keeps their sums unrounded."""
    return left @ right if left.dtype == torch.float32 else torch.mm(left, right, out_dtype=torch.float32)


def logit_summary(logits: Tensor, columns: Tensor, temperature: float) -> Tensor:
    tokens, width = logits.shape
    summary = logits.new_empty(tokens, 3)
    _logit_summary[(tokens,)](logits.contiguous(), columns.contiguous(), summary, width, float(temperature), _COLUMNS)
    return summary.T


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
    grad = logits.new_empty(logits.shape, dtype=dtype)
    by_entropy = torch.zeros_like(mean) if by_entropy is None else by_entropy
    inputs = (tensor.contiguous() for tensor in (logits, columns, normaliser, mean, by_log_prob, by_entropy))
    _logit_grad[_tiles(logits)](*inputs, grad, logits.shape[1], float(temperature), _COLUMNS)
    return grad


def _tiles(tensor: Tensor) -> tuple[int, int]:
    """A grid with a program for each `_COLUMNS` of each row."""
    return tensor.shape[:-1].numel(), triton.cdiv(tensor.shape[-1], _COLUMNS)


@triton.jit
def _swiglu(both, output, width, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, gates = column < width, row * 2 * width + column
    gate = tl.load(both + gates, inside).to(tl.float32)
    up = tl.load(both + gates + width, inside).to(tl.float32)
    tl.store(output + row * width + column, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def _swiglu_grad(both, output_grad, both_grad, width, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, gates = column < width, row * 2 * width + column
    gate = tl.load(both + gates, inside).to(tl.float32)
    up = tl.load(both + gates + width, inside).to(tl.float32)
    grad = tl.load(output_grad + row * width + column, inside).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    tl.store(both_grad + gates, grad * up * sigmoid * (1 + gate * (1 - sigmoid)), inside)
    tl.store(both_grad + gates + width, grad * gate * sigmoid, inside)


@triton.jit
def _rotate(
    heads,
    cosines,
    sines,
    output,
    row_stride,
    head_stride,
    column_stride,
    count,
    direction,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS)).to(tl.int64)[:, None]
    inside = (head < count) & (column < HALF)
    cos = tl.load(cosines + row * HALF + column, column < HALF).to(tl.float32)
    sin = tl.load(sines + row * HALF + column, column < HALF).to(tl.float32) * direction
    source = heads + row * row_stride + head * head_stride + column * column_stride
    x, y = tl.load(source, inside).to(tl.float32), tl.load(source + HALF * column_stride, inside).to(tl.float32)
    target = output + (row * count + head) * 2 * HALF + column
    tl.store(target, x * cos - y * sin, inside)
    tl.store(target + HALF, y * cos + x * sin, inside)


@triton.jit
def _logit_summary(logits, columns, summary, width, temperature, BLOCK: tl.constexpr):
    """Compute one token's summary in one pass, as online softmax does.

    `mass` sums exp(z - peak), and `moment` sums exp(z - peak) (z - peak). Both are rebased when the peak rises.
    """
    token = tl.program_id(0).to(tl.int64)
    row = logits + token * width
    peak = tl.load(row) / temperature
    mass, moment = tl.zeros_like(peak), tl.zeros_like(peak)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        z = tl.load(row + column, column < width, -float("inf")) / temperature
        higher = tl.maximum(peak, tl.max(z))
        masses, shrink = tl.exp(z - higher), tl.exp(peak - higher)
        moments = masses * tl.where(column < width, z - higher, 0.0)
        moment = (moment + mass * (peak - higher)) * shrink + tl.sum(moments)
        mass, peak = mass * shrink + tl.sum(masses), higher
    label = tl.load(columns + token)
    tl.store(summary + 3 * token, peak + tl.log(mass))
    tl.store(summary + 3 * token + 1, peak + moment / mass)
    tl.store(summary + 3 * token + 2, tl.load(row + label, (label >= 0) & (label < width), 0.0) / temperature)


@triton.jit
def _logit_grad(
    logits, columns, normalisers, means, by_log_prob, by_entropy, grad, width, temperature, BLOCK: tl.constexpr
):
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    z = tl.load(logits + token * width + column, column < width, 0.0) / temperature
    of_log_prob, of_entropy = tl.load(by_log_prob + token), tl.load(by_entropy + token)
    factor = of_log_prob + of_entropy * (z - tl.load(means + token))
    at_label = tl.where(column == tl.load(columns + token), of_log_prob, 0.0)
    result = at_label - tl.exp(z - tl.load(normalisers + token)) * factor
    tl.store(grad + token * width + column, result, column < width)
