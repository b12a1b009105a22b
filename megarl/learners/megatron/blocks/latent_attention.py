"""Latent attention (MLA) on Megatron."""

import copy
from typing import Any

from megatron.core.transformer import MLATransformerConfig, TransformerConfig, multi_latent_attention
from torch import Tensor, nn

from megarl.learners.megatron.blocks.attention import PackedAttention
from megarl.learners.megatron.blocks.builder import BlockBuilder
from megarl.learners.megatron.layers import PackCarrier, ReplicatedLinear, RMSNorm
from megarl.models.blocks.latent_attention import LatentAttention
from megarl.models.rope import Rope

_LATENT_NORM_EPS = 1e-6  # DeepSeek's model does not give these norms its `rms_norm_eps`


class LatentAttentionBuilder(BlockBuilder[LatentAttention]):
    config_class = MLATransformerConfig

    def settings(self) -> dict[str, Any]:
        block = self.block
        return {
            "num_attention_heads": block.heads,
            "num_query_groups": block.heads,
            "kv_channels": block.head_dim,
            "add_qkv_bias": False,
            "qk_layernorm": False,  # `PackedLatentAttention` supplies the latents' norms
            "q_lora_rank": block.query_rank,
            "kv_lora_rank": block.kv_rank,
            "qk_head_dim": block.head_dim - block.rope.width,
            "qk_pos_emb_head_dim": block.rope.width,
            "v_head_dim": block.value_dim,
            "rope_type": "rope",  # `PackedLatentAttention` supplies the angles
            "apply_rope_fusion": False,
            "sequence_parallel": self.spec.config.parallel.tp > 1,
        }

    def layer_spec_options(self) -> dict[str, Any]:
        return {"multi_latent_attention": True}

    def adapt_to_packs(self, submodules: Any) -> None:
        submodules.self_attention.module = PackedLatentAttention
        submodules.self_attention.submodules.core_attention = PackedAttention

    def finish(self, layer: Any, number: int, config: TransformerConfig) -> None:
        layer.self_attention.rope = self.block.rope
        layer.self_attention.core_attention.scale = self.block.softmax_scale


class PackedLatentAttention(multi_latent_attention.MLASelfAttention):  # type: ignore[misc]
    """Megatron's latent attention, with RoPE at the positions that the pack gives.

    Its downward projections are replicated, as Transformer Engine's are. When Megatron divides them, the gradient of
    the rotated key is not summed over the tensor-parallel ranks.
    """

    rope: Rope  # set by the builder

    def __init__(self, config: TransformerConfig, *args: Any, **kwargs: Any) -> None:
        if not isinstance(multi_latent_attention.TELinear, type):  # 0.16.1 believes that it has Transformer Engine
            multi_latent_attention.HAVE_TE = False
            multi_latent_attention.QuantizedTensor = ()  # 0.21.0 would hand None to `isinstance`
        super().__init__(config, *args, **kwargs)
        self.config, self.rotary_pos_emb = copy.copy(config), _GivenAngles()
        self.config.rope_type = "yarn"  # whose embedding gives an amplitude beside the angles
        self.linear_kv_down_proj = ReplicatedLinear(config, config.kv_lora_rank + config.qk_pos_emb_head_dim)
        self.kv_layernorm = RMSNorm(config, config.kv_lora_rank, _LATENT_NORM_EPS)
        if config.q_lora_rank is not None:
            self.linear_q_down_proj = ReplicatedLinear(config, config.q_lora_rank)
            self.q_layernorm = RMSNorm(config, config.q_lora_rank, _LATENT_NORM_EPS)

    def forward(self, *args: Any, packed_seq_params: PackCarrier, **kwargs: Any) -> Any:
        self.rotary_pos_emb.given = packed_seq_params.rotations[self.rope].angles, self.rope.amplitude
        return super().forward(*args, packed_seq_params=packed_seq_params, **kwargs)

    def get_query_key_value_tensors(self, hidden: Tensor, *_: Any, **__: Any) -> Any:
        return super().get_query_key_value_tensors(hidden)  # given any pack, it would take the positions from offsets


class _GivenAngles(nn.Module):
    """Stands in for Megatron's rotary embedding, and returns the angles and the amplitude that it was last given."""

    given: tuple[Tensor, float]

    def get_rotary_seq_len(self, *_: Any) -> int:
        return len(self.given[0])

    def forward(self, *_: Any, **__: Any) -> tuple[Tensor, float]:
        return self.given
