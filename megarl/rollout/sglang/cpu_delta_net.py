"""Plain versions of the kernels that SGLang's Qwen3.5 and Qwen3-Next call, for a CPU. They take SGLang's arguments.

SGLang keeps a request's last inputs as [channels, width - 1], and its state as [heads, value width, key width].
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from megarl.operators.delta_rule import DeltaInputs, convolve, delta_rule, delta_rule_step, log_decay

Split = tuple[Tensor, Tensor, Tensor, Tensor]  # queries, keys and values together; the gate; b; a


def replacements() -> dict[str, Any]:
    """Return each function, by the name of the kernel whose place it takes."""
    kernel, operators = "sglang.srt.layers.attention.linear.kernels.gdn_triton.TritonGDNKernel", "sglang.kernels.ops"
    return {
        f"{operators}.attention.triton_gdn_fused_proj.fused_qkvzba_split_reshape_cat_contiguous": _split,
        f"{operators}.attention.triton_gdn_fused_proj.fused_qkvzba_split_reshape_cat": _split_interleaved,
        f"{operators}.mamba.causal_conv1d_triton.causal_conv1d_fn": _convolve_prompts,
        f"{operators}.mamba.causal_conv1d_triton.causal_conv1d_update": _convolve_tokens,
        f"{operators}.attention.linear.fused_gdn_gating.fused_gdn_gating": _gates,
        f"{kernel}.extend": _recur_over_prompts,
        f"{kernel}.packed_decode": _recur_once,
        f"{operators}.attention.fla.fused_norm_gate.FusedRMSNormGated.forward": _gated_norm,
        f"{operators}.elementwise.elementwise.fused_sigmoid_mul": _times_sigmoid,
        f"{operators}.elementwise.elementwise.fused_gate_sigmoid_mul_add": _add_gated_expert,
    }


def _split(qkvz: Tensor, ba: Tensor, key_heads: int, heads: int, key_width: int, value_width: int) -> Split:
    mixed, gate = qkvz.split([2 * key_heads * key_width + heads * value_width, heads * value_width], 1)
    b, a = ba.chunk(2, 1)
    return mixed, gate.unflatten(1, (heads, value_width)), b, a


def _split_interleaved(qkvz: Tensor, ba: Tensor, key_heads: int, heads: int, key_width: int, value_width: int) -> Split:
    values = heads // key_heads * value_width
    *mixed, gate = qkvz.unflatten(1, (key_heads, -1)).split([key_width, key_width, values, values], 2)
    b, a = (part.flatten(1) for part in ba.unflatten(1, (key_heads, -1)).chunk(2, 2))
    return torch.cat([part.flatten(1) for part in mixed], 1), gate.reshape(-1, heads, value_width), b, a


def _convolve_prompts(
    inputs: Tensor,
    weight: Tensor,
    _bias: None,
    *,
    conv_states: Tensor,
    has_initial_state: Tensor,
    cache_indices: Tensor,
    query_start_loc: Tensor,
    **_: Any,
) -> Tensor:
    """`inputs` is [channels, tokens]."""
    outputs, prompts = [], inputs.split(query_start_loc.diff().tolist(), 1)
    for prompt, slot, continued in zip(prompts, cache_indices.tolist(), has_initial_state.tolist(), strict=True):
        history = conv_states[slot] if continued else torch.zeros_like(conv_states[slot])
        extended = torch.cat([history.to(inputs.dtype), prompt], 1)
        conv_states[slot] = extended[:, -history.shape[1] :]
        outputs.append(convolve(extended.T, weight))
    return torch.cat(outputs).T


def _convolve_tokens(inputs: Tensor, states: Tensor, weight: Tensor, *_: Any, conv_state_indices: Tensor) -> Tensor:
    extended = torch.cat([states[conv_state_indices].to(inputs.dtype), inputs[..., None]], 2)
    states[conv_state_indices] = extended[..., 1:].to(states.dtype)
    return convolve(extended.mT, weight).squeeze(1)


def _gates(a_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    return log_decay(a, a_log, dt_bias)[None], b.sigmoid()[None]


def _recur_over_prompts(
    _kernel: Any, *inputs: Tensor, ssm_states: Tensor, cache_indices: Tensor, query_start_loc: Tensor, **_: Any
) -> tuple[Tensor, None, None]:
    rows, lengths = DeltaInputs(*(tensor[0] for tensor in inputs)), query_start_loc.diff().tolist()
    output, final = delta_rule(rows, lengths, ssm_states[cache_indices].mT.float())
    ssm_states[cache_indices] = final.mT.to(ssm_states.dtype)
    return output[None], None, None


def _recur_once(
    _kernel: Any, mixed: Tensor, a: Tensor, b: Tensor, *, ssm_states: Tensor, cache_indices: Tensor, **layer: Any
) -> Tensor:
    _, heads, value_width, key_width = ssm_states.shape
    query_and_key, value = mixed.tensor_split([-heads * value_width], 1)
    query, key = query_and_key.unflatten(1, (2, -1, key_width)).unbind(1)
    decay, states = log_decay(a, layer["A_log"], layer["dt_bias"]), ssm_states[cache_indices].float()
    output = delta_rule_step(DeltaInputs(query, key, value.unflatten(1, (heads, -1)), decay, b.sigmoid()), states.mT)
    ssm_states[cache_indices] = states.to(ssm_states.dtype)
    return output[None]


def _gated_norm(norm: Any, hidden: Tensor, gate: Tensor) -> Tensor:
    return rms_norm(hidden, norm.weight.shape, norm.weight, norm.eps) * silu(gate)


def _times_sigmoid(values: Tensor, gate: Tensor, **_: Any) -> Tensor:
    return values * gate.sigmoid().reshape(values.shape)


def _add_gated_expert(hidden: Tensor, gate_weight: Tensor, shared_output: Tensor, total: Tensor) -> None:
    total.addcmul_(shared_output, (hidden @ gate_weight).sigmoid()[:, None])
