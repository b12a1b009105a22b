"""Plain stand-ins for the kernels of Transformer Engine 2.21's compiled extension. All of its Python runs as it is.

Transformer Engine names hundreds of kernels and classes on import. Those that are not written here exist, and raise
when they are used.
"""

import enum
import functools
import sys
import types

import torch

from rehearsal.kernels import kernel, rms_norm_backward, rms_norm_forward

DType = enum.IntEnum(
    "DType",
    "kByte kInt32 kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2 kFloat8E8M0 kFloat4E2M1 kFloat8UE5M3",
    start=0,
)
_TORCH_TYPES = {DType.kFloat32: torch.float32, DType.kFloat16: torch.float16, DType.kBFloat16: torch.bfloat16}


def _refuse(**features):
    for name, value in features.items():
        if value:
            raise NotImplementedError(f"the rehearsal's Transformer Engine kernels have no {name}")


def _check_contiguous(*tensors):
    """The kernels are given an address and a shape, and no strides."""
    if not all(tensor.is_contiguous() for tensor in tensors):
        raise RuntimeError("Transformer Engine would read a tensor that is not contiguous as if it were")


def _as_rows(tensor):
    return tensor.flatten(0, -2).float()


def _product(a, transpose_a, b, transpose_b):
    """cuBLAS reads matrices by column, so in torch's terms this is `b @ a`."""
    _check_contiguous(a, b)
    if a.dtype != b.dtype:
        raise RuntimeError(f"cuBLAS has no product of {a.dtype} and {b.dtype}")
    right = _as_rows(a).T if transpose_a else _as_rows(a)
    return _as_rows(b).T @ right if transpose_b else b.float() @ right


def _store(result, out, accumulate):
    _check_contiguous(out)
    return out.add_(result.view_as(out)) if accumulate else out.copy_(result.view_as(out))


@kernel
def generic_gemm(a, transpose_a, b, transpose_b, out, quantizer, out_type, bias, *rest, alpha=1.0, **options):
    _bias_type, gelu, _gelu_input, backward, _workspace, _workspace_size, accumulate, _split_accumulator = rest
    _refuse(quantizer=quantizer, gelu=gelu, overlap=options.get("comm_overlap"))
    result, bias_grad = alpha * _product(a, transpose_a, b, transpose_b), None
    if bias is not None and bias.numel() and backward:
        bias_grad = _as_rows(b).sum(0).to(bias.dtype)
    elif bias is not None and bias.numel():
        result += bias
    if out is None:
        return result.to(a.dtype if out_type is None else _TORCH_TYPES[int(out_type)]), bias_grad, None, None
    return _store(result, out, accumulate), bias_grad, None, None


@kernel
def te_general_grouped_gemm(a, transpose_a, b, transpose_b, outs, out_type, row_counts, biases, *rest):
    _bias_type, one_output, _gelu_input, _backward, _workspaces, _workspace_size, accumulate, *_ = rest
    _refuse(bias=any(bias.numel() for bias in biases))
    if one_output:
        outs = outs[0].flatten(0, -2).split(list(row_counts))
    for one_a, one_b, out in zip(a, b, outs, strict=True):
        _store(_product(one_a, transpose_a, one_b, transpose_b), out, accumulate)
    return biases


def rmsnorm_fwd(hidden, weight, eps, out, quantizer, out_type, margin, zero_centered):
    _refuse(given_output=out is not None, quantizer=quantizer)
    _check_contiguous(hidden, weight)
    output, scale = rms_norm_forward(hidden, weight.float() + zero_centered, eps)
    return output.to(_TORCH_TYPES[int(out_type)]), None, scale.flatten()


def rmsnorm_bwd(grad, hidden, scale, weight, margin, zero_centered):
    gain, scale = weight.float() + zero_centered, scale.view(*hidden.shape[:-1], 1)
    hidden_grad, weight_grad = rms_norm_backward(grad.reshape(hidden.shape), hidden, gain, scale)
    return hidden_grad, weight_grad.to(weight.dtype)


@kernel
def multi_tensor_l2norm(chunk_size, skip_flag, lists, per_tensor):
    _check_contiguous(*lists[0])
    norms = torch.stack([tensor.float().norm() for tensor in lists[0]])
    return norms.norm().view(1), norms if per_tensor else norms.new_empty(0)


@kernel
def multi_tensor_adam(chunk_size, skip_flag, lists, lr, beta1, beta2, eps, step, decoupled, correct_bias, decay):
    _refuse(coupled_decay=not decoupled, uncorrected_moments=not correct_bias)
    for grad, weights, mean, square in zip(*lists, strict=True):
        _check_contiguous(grad, weights, mean, square)
        mean.lerp_(grad, 1 - beta1)
        square.lerp_(grad.square(), 1 - beta2)
        direction = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
        weights.sub_(lr * (direction + decay * weights))


class _AnyMembers(type):
    """For the extension's enumerations and classes, which Transformer Engine only names unless FP8 is on."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(cls, name, len(vars(cls)))
        return getattr(cls, name)


@functools.cache
def _unwritten(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _AnyMembers(name, (), {}) if name[0].isupper() else lambda *_, **__: _refuse(**{name: True})


def install(framework):
    """Takes the place of `transformer_engine.common.load_framework_extension`."""
    if framework != "torch":
        raise ImportError(f"the rehearsal has no {framework} extension")
    extension = sys.modules["transformer_engine_torch"] = types.ModuleType("transformer_engine_torch")
    written = (generic_gemm, te_general_grouped_gemm, rmsnorm_fwd, rmsnorm_bwd, multi_tensor_l2norm, multi_tensor_adam)
    vars(extension).update({function.__name__: function for function in written})
    vars(extension).update({name: _unwritten(name) for name in ("layernorm_fwd", "layernorm_bwd")})  # for `import *`
    vars(extension).update(
        __getattr__=_unwritten,
        DType=DType,
        NVTE_Fused_Attn_Backend=enum.IntEnum("Backend", "NVTE_No_Backend NVTE_F16_arbitrary_seqlen NVTE_FP8", start=-1),
        get_cudnn_version=lambda: 92600,
        get_cublasLt_version=lambda: 130200,
        get_num_cublas_streams=lambda: 4,
    )
