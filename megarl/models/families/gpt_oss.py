"""gpt-oss: attention with sinks, a sliding window in every other layer, and clamped experts with biases."""

from dataclasses import replace
from typing import Any

from megarl.models.architecture import Architecture, EngineSupport
from megarl.models.blocks.base import Layer
from megarl.models.blocks.clamped_experts import ClampedExperts
from megarl.models.families.family import Family
from megarl.models.families.settings import (
    FULL,
    SLIDING,
    Config,
    checked_experts,
    no_window_left_out,
    read_attention,
    read_layer_types,
    read_number,
    read_size,
)
from megarl.models.miniature import expert_width_as_intermediate_size

_USUAL_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def _layers(config: Config) -> list[Layer]:
    if not (config.get("rope_parameters") or config.get("rope_scaling")):
        config = {**config, "rope_parameters": _USUAL_ROPE}
    bias = bool(config["attention_bias"])
    attention = replace(read_attention(config, qkv_bias=bias, output_bias=bias), sinks=True)
    experts = ClampedExperts(
        hidden=attention.hidden,
        count=read_size(config, "num_local_experts"),
        chosen=read_size(config, "num_experts_per_tok"),
        width=read_size(config, "intermediate_size"),
        normalised=True,
        alpha=read_number(config, "swiglu_alpha"),
        limit=read_number(config, "swiglu_limit"),
    )
    windowed = replace(attention, window=read_size(config, "sliding_window"))
    kinds = {FULL: Layer(attention, checked_experts(experts)), SLIDING: Layer(windowed, experts)}
    return [kinds[kind] for kind in read_layer_types(config, [SLIDING, FULL], kinds)]


def _sglang_settings(model: Architecture) -> dict[str, Any]:
    """SGLang has a name of its own for `swiglu_alpha`."""
    experts = model.layers[0].mlp
    assert isinstance(experts, ClampedExperts)
    return {"hidden_act_alpha": experts.alpha}


FAMILY = Family(
    "GptOssForCausalLM",
    _layers,
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "attention_bias": True,
        "sliding_window": 128,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    },
    sliding_window=no_window_left_out,
    stacks_experts=True,
    engines=EngineSupport(own_loaders=("vllm",), sglang_ties_head=False, derived_sglang_settings=_sglang_settings),
    was_generic=True,
    expert_count_key="num_local_experts",
    miniature=lambda _, sizes: expert_width_as_intermediate_size(sizes),
)
