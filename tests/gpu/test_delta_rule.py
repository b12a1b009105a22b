"""flash-linear-attention's kernels, as megarl calls them, against megarl's plain delta rule."""

import builtins
import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from megarl.operators import delta_rule

pytestmark = pytest.mark.gpu
needs_fla = pytest.mark.skipif(not importlib.util.find_spec("fla"), reason="fla-core is not installed")

LENGTHS = [70, 3]


def largest_error(device, dtype):
    """Of the outputs, the final states and every gradient, each relative to its largest element."""
    torch.manual_seed(0)
    rows = sum(LENGTHS)
    query, key, value, strength = *torch.randn(2, rows, 1, 16), torch.randn(rows, 2, 16), torch.rand(rows, 2)
    given = query.to(dtype), key.to(dtype), value.to(dtype), -0.1 * torch.rand(rows, 2), strength.to(dtype)
    states, grads = torch.randn(2, 2, 16, 16), (torch.randn(rows, 2, 16).to(dtype), torch.randn(2, 2, 16, 16))

    def results(rule, place):
        leaves = [place(tensor).clone().requires_grad_() for tensor in (*given, states)]
        found = rule(delta_rule.DeltaInputs(*leaves[:-1]), LENGTHS, leaves[-1])
        return [
            x.detach().float().cpu() for x in (*found, *torch.autograd.grad(found, leaves, list(map(place, grads))))
        ]

    pairs = results(delta_rule._fused, lambda x: x.to(device)), results(delta_rule.delta_rule, torch.Tensor.float)
    return max(float((ours - exact).abs().max() / exact.abs().max()) for ours, exact in zip(*pairs, strict=True))


@needs_fla
def test_the_kernels_agree_in_bf16():
    assert largest_error("cuda", torch.bfloat16) < 2**-5


@needs_fla
def test_the_real_kernels_agree_in_tritons_interpreter(figure):
    """In a process of its own, without the rehearsal's stand-ins."""
    environment = {key: value for key, value in os.environ.items() if key != "CUDA_REHEARSAL"}
    environment |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    error = float(subprocess.check_output([sys.executable, "-W", "ignore", __file__], env=environment))
    figure("relative error", error)
    assert error < 1e-5


def test_without_the_library_a_gpu_warns(monkeypatch):
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", None)
    with pytest.warns(UserWarning, match="much slower without fla-core"):
        assert delta_rule._fused_kernel.__wrapped__() is None


if __name__ == "__main__":
    import triton.language
    from fla.ops.common import chunk_delta_h
    from triton.runtime.autotuner import Autotuner

    # The interpreter cannot time a kernel, and its loops count in Python's integers, which these kernels cast.
    Autotuner.prune_configs, Autotuner._bench = lambda self, _: self.configs[:1], lambda *_, **__: [0, 0, 0]
    chunk_delta_h.range = lambda *ends: (triton.language.cast(i, triton.language.int32) for i in builtins.range(*ends))
    print(largest_error("cpu", torch.float32))
