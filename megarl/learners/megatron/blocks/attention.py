"""Grouped-query attention on Megatron: its projections, around megarl's attention over packed sequences."""

from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor, nn

from megarl.learners.attention import packed_attention
from megarl.learners.megatron.blocks.builder import BlockBuilder
from megarl.learners.megatron.context import gathered, without_keeping
from megarl.learners.megatron.layers import (
    PackCarrier,
    RMSNorm,
    add_output_norm,
    divided_parameter,
    uses_transformer_engine,
)
from megarl.learners.megatron.operators import rotate
from megarl.models.blocks.attention import Attention
from megarl.models.rope import NO_ROPE, Rope


class AttentionBuilder(BlockBuilder[Attention]):
    def settings(self) -> dict[str, Any]:
        return {
            "num_attention_heads": self.block.heads,
            "num_query_groups": self.block.kv_heads,
            "kv_channels": self.block.head_dim,
            "add_qkv_bias": self.block.qkv_bias,
            "qk_layernorm": self.block.qk_norm,
            "attention_output_gate": self.block.gated,
        }

    def layer_spec_options(self) -> dict[str, Any]:
        return {"qk_layernorm": self.block.qk_norm}

    def adapt_parameters(self, submodules: Any) -> None:
        attention = submodules.self_attention.submodules
        if self.block.qk_norm and not uses_transformer_engine(self.spec):
            attention.q_layernorm = attention.k_layernorm = RMSNorm
        if self.block.output_bias:
            attention.linear_proj = _with_bias(attention.linear_proj)

    def adapt_to_packs(self, submodules: Any) -> None:
        submodules.self_attention.submodules.core_attention = PackedAttention
        if self.block.gated:
            submodules.self_attention.module = _GatedAttention

    def finish(self, layer: Any, number: int, config: TransformerConfig) -> None:
        core = layer.self_attention.core_attention
        core.scale, core.window = self.block.softmax_scale, self.block.window
        core.rope = None if self.block.rope == NO_ROPE else self.block.rope
        if self.block.sinks:
            core.softmax_offset = divided_parameter(config, self.block.heads // config.tensor_model_parallel_size)
        if self.block.output_norm:
            add_output_norm(layer.self_attention, config)


class PackedAttention(nn.Module):
    """Takes the place of Megatron's core attention. The block's builder sets its attributes."""

    scale: float
    rope: Rope | None = None  # None: the queries and keys are used as they arrive
    window: int | None = None
    softmax_offset: Tensor | None  # Megatron's name for the sinks

    def __init__(self, **_: Any) -> None:
        super().__init__()
        self.register_parameter("softmax_offset", None)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: PackCarrier, **__: Any
    ) -> Tensor:
        """Map [rows, 1, heads, head_dim] to [rows, 1, heads * value_dim]. CP ranks gather all keys and values."""
        if self.rope:
            query, key = (_rotated(heads, self.rope, packed_seq_params) for heads in (query, key))
        inputs = packed_seq_params.inputs

        def attend(key: Tensor, value: Tensor) -> Tensor:
            output = packed_attention(
                query.squeeze(1), key.squeeze(1), value.squeeze(1), inputs, self.scale, self.window, self.softmax_offset
            )
            return output.reshape(len(output), 1, -1)

        if parallel_state.get_context_parallel_world_size() == 1:
            return attend(key, value)
        local = torch.stack([key, value], 2)
        return without_keeping(lambda: [gathered(local)], lambda both: attend(*both.unbind(2)))


def _rotated(heads: Tensor, rope: Rope, carrier: PackCarrier) -> Tensor:
    cos, sin = carrier.rotations[rope].cos_and_sin
    if rope.width == heads.shape[-1]:  # the softmax's scale then has RoPE's amplitude
        return rotate(heads, cos, sin)
    turning, still = heads.split([rope.width, heads.shape[-1] - rope.width], -1)
    return torch.cat([rotate(turning, cos, sin) * rope.amplitude, still], -1)


class _GatedAttention(SelfAttention):  # type: ignore[misc]
    def get_query_key_value_tensors(self, *args: Any, **kwargs: Any) -> Any:
        """With fewer KV heads than ranks, megatron-core 0.16.1 divides the queries among them, but not the gates."""
        query, key, value, gate = super().get_query_key_value_tensors(*args, **kwargs)
        shares = gate.chunk(gate.shape[2] // query.shape[2], 2)
        return query, key, value, shares[parallel_state.get_tensor_model_parallel_rank() % len(shares)]


def _with_bias(linear: type) -> type:
    """Return a linear layer that always has a bias. Megatron's one switch for it would also give the MLP biases."""

    class Biased(linear):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "bias": True})

    return Biased
