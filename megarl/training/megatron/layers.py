"""The layer spec: Megatron's own layers, Transformer Engine's where it is installed, and attention over packs."""

import importlib.util
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from torch import Tensor, nn

from megarl.training.attention import PackedInputs, packed_attention
from megarl.weights.architecture import Architecture

# Transformer Engine folds each layer norm into the next linear layer. Layouts use its names.
FUSED_NAMES = {
    "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
    "pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
}


@dataclass
class PackCarrier(PackedSeqParams):  # type: ignore[misc]
    """Takes a pack to every attention layer, also on recomputation. With no `qkv_format`, RoPE stays as given."""

    inputs: PackedInputs | None = None


class PackedAttention(nn.Module):
    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: PackCarrier, **__: Any
    ) -> Tensor:
        """[rows, 1, heads, head_dim] to [rows, 1, heads * head_dim]."""
        assert packed_seq_params.inputs is not None
        output = packed_attention(query.squeeze(1), key.squeeze(1), value.squeeze(1), packed_seq_params.inputs)
        return output.reshape(len(output), 1, -1)


class RMSNorm(nn.Module):
    """Megatron's fallback norm refuses sequence parallelism. This one marks its gradient to be summed over ranks."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, hidden: Tensor) -> Tensor:
        return nn.functional.rms_norm(hidden, self.weight.shape, self.weight, self.eps)


def block_spec(
    config: TransformerConfig, model: Architecture, device: str, chunk: int | None
) -> TransformerBlockSubmodules:
    if device == "cuda" and importlib.util.find_spec("transformer_engine") is not None:
        from megatron.core.extensions.transformer_engine import TENorm

        layer, final_norm = (
            gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(qk_layernorm=model.qk_norm),
            TENorm,
        )
    else:
        layer, final_norm = _plain_layer(model), RMSNorm
    attention = layer.submodules.self_attention.submodules
    attention.core_attention = PackedAttention
    if model.output_bias:
        attention.linear_proj = _with_bias(attention.linear_proj)
    return TransformerBlockSubmodules([layer] * get_num_layers_to_build(config, chunk), layer_norm=final_norm)


def _plain_layer(model: Architecture) -> Any:
    layer = gpt_layer_specs.get_gpt_layer_local_spec(qk_layernorm=model.qk_norm, normalization="RMSNorm")
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = RMSNorm
    if model.qk_norm:
        attention = layer.submodules.self_attention.submodules
        attention.q_layernorm = attention.k_layernorm = RMSNorm
    return layer


def _with_bias(linear: type) -> type:
    """Megatron's one switch for the attention output's bias would also give the MLP biases."""

    class Biased(linear):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "bias": True})

    return Biased
