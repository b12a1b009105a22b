"""A stand-in for flash-linear-attention's chunked delta rule. The library still checks the arguments first."""

import itertools

import torch

from rehearsal.kernels import kernel

_DEFAULTS = (None, True, False, None, None, False, False, None, 64, False, False, False)  # as megarl leaves the options


def _by_the_librarys_reference(query, key, value, decay, strength, states, offsets, scale):
    from fla.ops.gated_delta_rule.naive import naive_recurrent_gated_delta_rule

    repeats = value.shape[2] // key.shape[2]
    unit = (x.float() * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    inputs = [*(x.to(value.dtype).repeat_interleave(repeats, 2) for x in unit), value, strength, decay]
    results = [
        naive_recurrent_gated_delta_rule(*(x[:, start:stop] for x in inputs), scale, state[None], True)
        for (start, stop), state in zip(itertools.pairwise(offsets), states, strict=True)
    ]
    outputs, final_states = zip(*results, strict=True)
    return torch.cat(outputs, 1).to(value.dtype), torch.cat(final_states)


@kernel
def _forward(tensors, device_offsets, offsets, scale):
    query, key, value, *_, states = tensors
    conditions = {
        "needs one 16-bit type for queries, keys and values": query.dtype == key.dtype == value.dtype != torch.float32,
        "needs its states in fp32": states.dtype == torch.float32,
        "needs heads of at most 256 elements": key.shape[-1] <= 256,
        "needs the same offsets on the host and the device": device_offsets.tolist() == offsets,
        "needs offsets that cover all rows": offsets[0] == 0 and offsets[-1] == query.shape[1],
    }
    for condition, holds in conditions.items():
        if not holds:
            raise RuntimeError(f"flash-linear-attention {condition}")
    return _by_the_librarys_reference(*tensors, offsets, scale)


@kernel
def _backward(tensors, grads, offsets, scale):
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        return torch.autograd.grad(_by_the_librarys_reference(*leaves, offsets, scale), leaves, grads)


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx, device_offsets, offsets, scale, *tensors):
        ctx.save_for_backward(*tensors)
        ctx.settings = offsets, scale
        return _forward(list(tensors), device_offsets, offsets, scale)

    @staticmethod
    def backward(ctx, *grads):
        return None, None, None, *_backward(list(ctx.saved_tensors), list(grads), *ctx.settings)


def _apply(query, key, value, decay, strength, scale, states, with_final, transposed, offsets, host_offsets, *options):
    if options != _DEFAULTS or transposed or not with_final:
        raise NotImplementedError(f"the rehearsal's delta rule does not have the options {options}")
    return _DeltaRule.apply(offsets, host_offsets.tolist(), scale, query, key, value, decay, strength, states)


def install(chunk):
    """`chunk` is the library's module."""
    chunk.ChunkGatedDeltaRuleFunction.apply = _apply
