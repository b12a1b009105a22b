"""Mixtral: Mistral's attention, and experts with a softmax router, which its files store under names of their own."""

from typing import Any

from megarl.models.architecture import Architecture, EngineSupport
from megarl.models.blocks.base import Layer
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.mlp import MlpTensors
from megarl.models.families.family import Family
from megarl.models.families.settings import Config, checked_experts, identical_layers, read_attention, read_size
from megarl.models.miniature import expert_width_as_intermediate_size


def _layers(config: Config) -> list[Layer]:
    attention = read_attention(config)
    experts = Experts(
        hidden=attention.hidden,
        count=read_size(config, "num_local_experts"),
        chosen=read_size(config, "num_experts_per_tok"),
        width=read_size(config, "intermediate_size"),
        normalised=True,
        module="block_sparse_moe",
        matrices=MlpTensors(gate="w1", up="w3", down="w2"),
    )
    return identical_layers(config, attention, checked_experts(experts))


def _engine_refusal(model: Architecture, engine: str) -> str | None:
    attention = model.layers[0].attention
    heads_fill_width = attention.query_width == model.hidden
    if engine == "sglang" and (attention.rope.scaling or not heads_fill_width):
        return "SGLang's Mixtral ignores head_dim and RoPE scaling; use rollout.engine=transformers"
    if engine == "vllm" and not heads_fill_width:
        return "vLLM's Mixtral needs heads that fill its width; use rollout.engine=transformers"
    return None


def _miniature(model: Architecture, sizes: dict[str, Any]) -> dict[str, Any]:
    """The engines derive the head size from the hidden size, and the experts' width is `intermediate_size`."""
    sizes = sizes | {"hidden_size": model.hidden * sizes["num_attention_heads"] // model.heads}
    return expert_width_as_intermediate_size(sizes)


FAMILY = Family(
    "MixtralForCausalLM",
    _layers,
    defaults={
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    sliding_window=lambda config: config.get("sliding_window"),
    engines=EngineSupport(sglang_ties_head=False, refusal=_engine_refusal),
    expert_count_key="num_local_experts",
    miniature=_miniature,
)
