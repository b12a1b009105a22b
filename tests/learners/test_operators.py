from functools import partial

import pytest
import torch
from torch.nn import functional
from transformers.models.llama.modeling_llama import rotate_half

from megarl.learners.megatron.operators import rms_norm, rotate, swiglu

ANGLES = torch.arange(20.0).view(5, 1, 1, 4)
WHOLE = ANGLES.repeat(1, 1, 1, 2)


@pytest.mark.parametrize("rows", [5, 0])
@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (lambda x, w: swiglu(x * w), lambda x, w: functional.silu((x * w)[..., :4]) * (x * w)[..., 4:]),
        (partial(rms_norm, eps=0.1), lambda x, w: functional.rms_norm(x, (8,), w, 0.1)),
        (
            lambda x, w: rotate(x, ANGLES[: len(x)].cos(), ANGLES[: len(x)].sin()) * w,
            lambda x, w: (x * WHOLE[: len(x)].cos() + rotate_half(x) * WHOLE[: len(x)].sin()) * w,
        ),
    ],
    ids=["swiglu", "rms_norm", "rotate"],
)
def test_values_and_gradients_equal_autograds_on_strided_inputs(ours, plain, rows):
    torch.manual_seed(0)
    inputs = torch.randn(rows, 1, 3, 16, requires_grad=True), torch.randn(8, requires_grad=True)
    found, expected = (function(inputs[0][..., 4:12], inputs[1]) for function in (ours, plain))
    grad = torch.randn_like(expected)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, inputs, grad), torch.autograd.grad(expected, inputs, grad))
