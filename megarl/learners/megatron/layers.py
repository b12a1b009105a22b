"""The layer spec: Megatron's own layers, Transformer Engine's where it is installed, and attention over packs."""

import copy
import importlib.util
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig, multi_latent_attention
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor, nn

from megarl.learners.attention import PackedInputs, packed_attention
from megarl.learners.learner import LearnerSpec
from megarl.learners.megatron.operators import rms_norm, rotate, swiglu
from megarl.learners.megatron.router import Routing
from megarl.models.architecture import Architecture

# Transformer Engine folds a norm into the next linear layer, where there is only one. Layouts use its names.
FUSED_NAMES = {
    "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
    "pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
    "q_layernorm.weight": "linear_q_up_proj.layer_norm_weight",
    "kv_layernorm.weight": "linear_kv_up_proj.layer_norm_weight",
}
_LATENT_NORM_EPS = 1e-6  # DeepSeek's model does not give these norms its `rms_norm_eps`


@dataclass(kw_only=True)
class PackCarrier(PackedSeqParams):  # type: ignore[misc]
    """Takes a pack to every layer, also on recomputation. With no `qkv_format`, Megatron leaves it alone."""

    inputs: PackedInputs
    angles: Tensor  # [rows, 1, 1, rotated]
    rotation: tuple[Tensor, Tensor] | None  # cos and sin of half of those. Latent attention makes its own
    amplitude: float  # of what latent attention rotates
    scale: float  # of the attention scores
    routing: Routing | None


class PackedAttention(nn.Module):
    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: PackCarrier, **__: Any
    ) -> Tensor:
        """[rows, 1, heads, head_dim] to [rows, 1, heads * value_dim]. Context ranks see all of each other's keys."""
        if rotation := packed_seq_params.rotation:
            query, key = rotate(query, *rotation), rotate(key, *rotation)
        if (group := parallel_state.get_context_parallel_group()).size() > 1:
            gather = tensor_parallel.gather_from_sequence_parallel_region
            key, value = (gather(own.contiguous(), group=group) for own in (key, value))
        inputs, scale = packed_seq_params.inputs, packed_seq_params.scale
        output = packed_attention(query.squeeze(1), key.squeeze(1), value.squeeze(1), inputs, scale)
        return output.reshape(len(output), 1, -1)


class RMSNorm(nn.Module):
    """Megatron's fallback norm refuses sequence parallelism. This one marks its gradient to be summed over ranks."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self.weight, self.eps)


class LatentAttention(multi_latent_attention.MLASelfAttention):  # type: ignore[misc]
    """Megatron's, at a pack's own positions.

    Its downward projections are replicated, as Transformer Engine's are. When Megatron cuts them, the gradient of the
    rotated key is not summed over the tensor ranks.
    """

    def __init__(self, config: TransformerConfig, *args: Any, **kwargs: Any) -> None:
        if not isinstance(multi_latent_attention.TELinear, type):  # 0.16.1 believes that it has Transformer Engine
            multi_latent_attention.HAVE_TE = False
            multi_latent_attention.QuantizedTensor = ()  # 0.21.0 would hand None to `isinstance`
        super().__init__(config, *args, **kwargs)
        self.config, self.rotary_pos_emb = copy.copy(config), _GivenAngles()
        self.config.rope_type = "yarn"  # whose embedding gives an amplitude beside the angles
        self.linear_kv_down_proj = _Replicated(config, config.kv_lora_rank + config.qk_pos_emb_head_dim)
        self.kv_layernorm = RMSNorm(config, config.kv_lora_rank, _LATENT_NORM_EPS)
        if config.q_lora_rank is not None:
            self.linear_q_down_proj = _Replicated(config, config.q_lora_rank)
            self.q_layernorm = RMSNorm(config, config.q_lora_rank, _LATENT_NORM_EPS)

    def forward(self, *args: Any, packed_seq_params: PackCarrier, **kwargs: Any) -> Any:
        self.rotary_pos_emb.given = packed_seq_params.angles, packed_seq_params.amplitude
        return super().forward(*args, packed_seq_params=packed_seq_params, **kwargs)

    def get_query_key_value_tensors(self, hidden: Tensor, *_: Any, **__: Any) -> Any:
        return super().get_query_key_value_tensors(hidden)  # given any pack, it would take the positions from offsets


class _GivenAngles(nn.Module):
    given: tuple[Tensor, float]

    def get_rotary_seq_len(self, *_: Any) -> int:
        return len(self.given[0])

    def forward(self, *_: Any, **__: Any) -> tuple[Tensor, float]:
        return self.given


class _Replicated(nn.Module):
    def __init__(self, config: TransformerConfig, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width, config.hidden_size, dtype=config.params_dtype))
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        return nn.functional.linear(hidden, self.weight), None


def use_lean_swiglu(mlp: Any) -> None:
    """With this switch, a dense MLP hands its activation both halves. The switch is not for the experts."""
    mlp.config, mlp.activation_func = copy.copy(mlp.config), swiglu
    mlp.config.use_te_activation_func = True


def uses_transformer_engine(spec: LearnerSpec) -> bool:
    """Its linear layers hide their normalised input, which an adapter needs."""
    return spec.device == "cuda" and not spec.config.lora and importlib.util.find_spec("transformer_engine") is not None


def block_spec(model: Architecture, fused: bool, layers: range) -> TransformerBlockSubmodules:
    final_norm: type = RMSNorm
    if fused:
        from megatron.core.extensions.transformer_engine import TENorm

        final_norm = TENorm
    specs = [layer_spec(model, layer, fused) for layer in layers]
    for attention in (spec.submodules.self_attention for spec in specs):
        attention.submodules.core_attention = PackedAttention
        if model.latent:
            attention.module = LatentAttention
    return TransformerBlockSubmodules(specs, layer_norm=final_norm)


def layer_spec(model: Architecture, layer: int, fused: bool) -> Any:
    experts = model.experts_in(layer)
    options = {
        "num_experts": experts.count if experts else None,
        "moe_grouped_gemm": fused,
        "qk_layernorm": model.qk_norm,
        "multi_latent_attention": model.latent is not None,
    }
    if fused:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**options)
    else:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(**options, normalization="RMSNorm")
        spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = RMSNorm
    attention = spec.submodules.self_attention.submodules
    if model.qk_norm and not fused:
        attention.q_layernorm = attention.k_layernorm = RMSNorm
    if model.output_bias:
        attention.linear_proj = _with_bias(attention.linear_proj)
    return spec


def _with_bias(linear: type) -> type:
    """Megatron's one switch for the attention output's bias would also give the MLP biases."""

    class Biased(linear):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "bias": True})

    return Biased
