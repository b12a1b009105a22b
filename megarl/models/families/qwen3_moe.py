"""Qwen3-MoE: Qwen3's attention, and experts with a softmax router in every layer."""

from megarl.models.architecture import EngineSupport
from megarl.models.blocks.base import Layer
from megarl.models.blocks.experts import Experts
from megarl.models.families import qwen2
from megarl.models.families.family import Family
from megarl.models.families.settings import Config, checked_experts, identical_layers, read_attention, read_size


def _layers(config: Config) -> list[Layer]:
    bias = bool(config.get("attention_bias"))
    attention = read_attention(config, qkv_bias=bias, output_bias=bias, qk_norm=True)
    experts = Experts(
        hidden=attention.hidden,
        count=read_size(config, "num_local_experts" if "num_local_experts" in config else "num_experts"),
        chosen=read_size(config, "num_experts_per_tok"),
        width=read_size(config, "moe_intermediate_size"),
        normalised=bool(config.get("norm_topk_prob")),
    )
    return identical_layers(config, attention, checked_experts(experts))


FAMILY = Family(
    "Qwen3MoeForCausalLM",
    _layers,
    defaults={
        **qwen2.FAMILY.defaults,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    engines=EngineSupport(dp_attention=True, sglang_ties_head=False),
)
