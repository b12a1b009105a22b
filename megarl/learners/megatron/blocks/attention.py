"""Grouped-query attention on Megatron: its projections, around megarl's attention over packed sequences."""

from typing import Any

from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from megarl.learners.attention import packed_attention
from megarl.learners.megatron.blocks.builder import BlockBuilder
from megarl.learners.megatron.layers import PackCarrier, RMSNorm, uses_transformer_engine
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

    def finish(self, layer: Any, number: int, config: TransformerConfig) -> None:
        core = layer.self_attention.core_attention
        core.scale = self.block.softmax_scale
        core.rope = None if self.block.rope == NO_ROPE else self.block.rope


class PackedAttention(nn.Module):
    """Takes the place of Megatron's core attention. The block's builder sets `scale` and `rope`."""

    scale: float
    rope: Rope | None = None  # None: the queries and keys are used as they arrive

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: PackCarrier, **__: Any
    ) -> Tensor:
        """Map [rows, 1, heads, head_dim] to [rows, 1, heads * value_dim]. CP ranks gather all keys and values."""
        if self.rope:
            cos, sin = packed_seq_params.rotations[self.rope].cos_and_sin
            query, key = rotate(query, cos, sin), rotate(key, cos, sin)
        group = parallel_state.get_context_parallel_group()
        if group.size() > 1:
            key = tensor_parallel.gather_from_sequence_parallel_region(key.contiguous(), group=group)
            value = tensor_parallel.gather_from_sequence_parallel_region(value.contiguous(), group=group)
        inputs = packed_seq_params.inputs
        output = packed_attention(query.squeeze(1), key.squeeze(1), value.squeeze(1), inputs, self.scale)
        return output.reshape(len(output), 1, -1)


def _with_bias(linear: type) -> type:
    """Return a linear layer that always has a bias. Megatron's one switch for it would also give the MLP biases."""

    class Biased(linear):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "bias": True})

    return Biased
