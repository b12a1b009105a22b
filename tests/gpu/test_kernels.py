"""The Triton kernels against autograd in fp64, on a GPU and in the interpreter. Compiling them needs no GPU."""

import os
import subprocess
import sys

import pytest
import torch
from torch.nn.functional import silu

from megarl.learners import kernels

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
on_a_gpu = (lambda test: test) if INTERPRETED else pytest.mark.gpu
# The interpreter cuts bf16 off where a GPU rounds it.
each_type = pytest.mark.parametrize("dtype", [torch.float32] if INTERPRETED else [torch.float32, torch.bfloat16])


@pytest.fixture
def fused():
    from megarl.learners.kernels import fused

    torch.manual_seed(0)
    return fused


def random(*shape, dtype=torch.float32, spread=1.0):
    return (spread * torch.randn(*shape, device=DEVICE)).to(dtype)


def assert_rounded_once(found, exact, dtype):
    assert found.dtype == dtype
    relative = 2**-8 if dtype == torch.bfloat16 else 1e-5
    torch.testing.assert_close(found.double(), exact.detach(), rtol=relative, atol=1e-5)


@on_a_gpu
@each_type
@pytest.mark.parametrize(("rows", "width"), [(3, 2500), (2, 7), (0, 16)])
def test_swiglu_and_its_gradient(fused, rows, width, dtype):
    both = random(rows, 1, 2 * width + 3, dtype=dtype, spread=3)[..., 3:]
    both[..., :2] = torch.tensor([-200.0, 200.0], device=DEVICE)  # their exponentials leave fp32's range
    grad = random(rows, 1, 1, dtype=dtype).expand(rows, 1, width)
    leaf = both.double().requires_grad_()
    exact = silu(leaf[..., :width]) * leaf[..., width:]
    assert_rounded_once(fused.swiglu(both), exact, dtype)
    assert_rounded_once(fused.swiglu_grad(both, grad), *torch.autograd.grad(exact, leaf, grad.double()), dtype)


@on_a_gpu
@each_type
@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize(("rows", "heads", "half", "step"), [(3, 20, 64, 1), (2, 1, 6, 2), (0, 2, 8, 1)])
def test_rotation_is_a_complex_product(fused, rows, heads, half, step, direction, dtype):
    given = random(rows, 1, heads, 6 * half, dtype=dtype)[..., 2 * half :: step][..., : 2 * half]
    cos, sin = random(2, rows, 1, 1, half, dtype=dtype)
    exact = torch.complex(*given.double().chunk(2, -1)) * torch.complex(cos.double(), direction * sin.double())
    assert_rounded_once(fused.rotate(given, cos, sin, direction), torch.cat([exact.real, exact.imag], -1), dtype)


@on_a_gpu
@each_type
@pytest.mark.parametrize("with_entropy", [False, True])
@pytest.mark.parametrize("width", [1, 1024, 2501])
def test_the_summary_of_logits_and_their_gradient(fused, width, with_entropy, dtype):
    logits = random(5, width, spread=2)
    logits[1] = logits[1].sort().values  # its peak rises in every block
    logits[2, -1] = 150  # the exponential of this is not finite
    columns = torch.tensor([0, width - 1, width // 2, -1, width], device=DEVICE)
    inside = torch.tensor([1, 1, 1, 0, 0], device=DEVICE)
    z = (logits.double() / 0.7).requires_grad_()
    normaliser, mean = z.logsumexp(1), (z.softmax(1) * z).sum(1)
    chosen = z.gather(1, (columns * inside)[:, None])[:, 0] * inside
    summary = fused.logit_summary(logits.clone(), columns, 0.7)
    assert_rounded_once(summary, torch.stack([normaliser, mean, chosen]), torch.float32)

    by_log_prob, by_entropy = random(5), random(5, spread=0.1) if with_entropy else None
    loss = by_log_prob * (chosen - normaliser) + (by_entropy * (normaliser - mean) if with_entropy else 0)
    found = fused.logit_grad(logits, columns, 0.7, summary[0], summary[1], by_log_prob, by_entropy, dtype)
    assert_rounded_once(found, *torch.autograd.grad(loss.sum(), z), dtype)


@on_a_gpu
@each_type
def test_a_product_is_not_rounded_to_its_factors_type(fused, dtype):
    left, right = random(24, 16, dtype=dtype), random(40, 16, dtype=dtype).T
    assert_rounded_once(fused.fp32_product(left, right), left.double() @ right.double(), torch.float32)


@pytest.mark.gpu
def test_a_gpu_takes_the_fused_kernels_and_warns_if_they_cannot_be_built(fused, monkeypatch):
    def without_a_compiler(_):
        raise RuntimeError("Failed to find C compiler")

    assert kernels.kernels_for(random(1)) is fused
    monkeypatch.setattr(fused, "swiglu", without_a_compiler)
    with pytest.warns(UserWarning, match="Triton cannot build its kernels here: Failed to find C compiler"):
        assert kernels._gpu_kernels.__wrapped__() is kernels.plain


@pytest.mark.slow
@pytest.mark.skipif(INTERPRETED, reason="this is the run that it starts")
def test_the_kernels_pass_in_the_interpreter():
    """In a process of its own, since Triton reads the variable when it is imported."""
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", __file__, "-q", "-m", "not gpu", "-p", "no:cacheprovider"]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0 and "16 passed" in done.stdout, done.stdout


@pytest.mark.slow
@pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
@pytest.mark.parametrize(
    ("name", "types", "constants"),
    [
        ("_swiglu", "*bf16 *bf16 i32", {}),
        ("_swiglu_grad", "*bf16 *bf16 *bf16 i32", {}),
        ("_rotate", "*bf16 *bf16 *bf16 *bf16 i32 i32 i32 i32 fp32", {"HALF": 48, "BLOCK": 64, "HEADS": 16}),
        ("_logit_summary", "*fp32 *i64 *fp32 i32 fp32", {}),
        ("_logit_grad", "*fp32 *i64 *fp32 *fp32 *fp32 *fp32 *bf16 i32 fp32", {}),
    ],
)
def test_each_kernel_compiles_for_hopper(name, types, constants, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from megarl.learners.kernels import fused

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel, constants = getattr(fused, name), {"BLOCK": 1024} | constants
    signature = dict(zip(kernel.arg_names, [*types.split(), *["constexpr"] * len(constants)], strict=True))
    source = triton.compiler.ASTSource(kernel, signature, constants)
    assert "sm_90" in triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32)).asm["ptx"]
