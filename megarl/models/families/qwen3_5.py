"""Qwen3.5 and later, dense and with experts, and Qwen3-Next, which differs in how it stores its projections.

Most layers are Gated DeltaNet, and the others have gated attention that rotates part of each head.
"""

from dataclasses import replace
from typing import Any

from megarl.errors import InputError
from megarl.models.architecture import Architecture, EngineSupport
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.base import FeedForwardBlock, Layer
from megarl.models.blocks.delta_net import GatedDeltaNet
from megarl.models.blocks.experts import Experts
from megarl.models.families.family import Family
from megarl.models.families.settings import (
    FULL,
    Config,
    NotOnMegatronError,
    checked_experts,
    ending_in_full_attention,
    read_attention,
    read_layer_types,
    read_mlp,
    read_size,
)
from megarl.models.rope import NO_ROPE

_LINEAR = "linear_attention"


def _layers(config: Config, mlp: FeedForwardBlock, interleaved: bool = False) -> list[Layer]:
    attention = replace(read_attention(config, qk_norm=True), gated=True, engine_prefix="")
    kinds = {FULL: Layer(attention, mlp), _LINEAR: Layer(_delta_net(config, interleaved), mlp)}
    chosen = read_layer_types(config, ending_in_full_attention(config, "full_attention_interval", _LINEAR), kinds)
    if FULL not in chosen:
        raise NotOnMegatronError("config.json has no full_attention in its layer_types, and Megatron needs one layer")
    return [kinds[kind] for kind in chosen]


def _delta_net(config: Config, interleaved: bool) -> GatedDeltaNet:
    heads, key_heads = read_size(config, "linear_num_value_heads"), read_size(config, "linear_num_key_heads")
    if heads % key_heads:
        raise InputError(f"config.json has linear_num_value_heads={heads}, not a multiple of its {key_heads} key heads")
    return GatedDeltaNet(
        hidden=read_size(config, "hidden_size"),
        heads=heads,
        key_heads=key_heads,
        head_dim=read_size(config, "linear_key_head_dim"),
        value_dim=read_size(config, "linear_value_head_dim"),
        kernel=read_size(config, "linear_conv_kernel_dim", least=2),
        rope=NO_ROPE,
        interleaved=interleaved,
    )


def _experts(config: Config, normalised: bool) -> Experts:
    experts = Experts(
        hidden=read_size(config, "hidden_size"),
        count=read_size(config, "num_experts"),
        chosen=read_size(config, "num_experts_per_tok"),
        width=read_size(config, "moe_intermediate_size"),
        normalised=normalised,
        shared_width=read_size(config, "shared_expert_intermediate_size"),
        shared_gated=True,
        shared_module="mlp.shared_expert",
    )
    return checked_experts(experts)


def _interval(model: Architecture) -> int | None:
    """Return n if exactly every nth layer has full attention. SGLang reads only that, and no `layer_types`."""
    full = [number for number, layer in enumerate(model.layers) if isinstance(layer.attention, Attention)]
    interval = full[0] + 1
    return interval if full == list(range(interval - 1, len(model.layers), interval)) else None


def _sglang_settings(model: Architecture) -> dict[str, Any]:
    attention = next(block for block in model.blocks if isinstance(block, Attention))
    return {
        "full_attention_interval": _interval(model),
        "partial_rotary_factor": attention.rope.width / attention.head_dim,
    }


def _engine_refusal(model: Architecture, engine: str) -> str | None:
    if engine == "sglang" and model.layers_are_exact and _interval(model) is None:
        return "SGLang needs full_attention at even intervals in layer_types; use rollout.engine=transformers"
    return None


def _miniature(model: Architecture, sizes: dict[str, Any]) -> dict[str, Any]:
    """Let the two kinds of layer take turns."""
    return sizes | {"layer_types": None, "full_attention_interval": 2}


_DENSE_DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_MOE_DEFAULTS = _DENSE_DEFAULTS | {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}

DENSE = Family(
    "Qwen3_5ForCausalLM",
    lambda config: _layers(config, read_mlp(config)),
    defaults=_DENSE_DEFAULTS,
    fixed={"attention_bias": (False,), "attn_output_gate": (True,), "output_gate_type": ("silu", "swish")},
    reads=("partial_rotary_factor", "layer_types"),
    zero_centred_norms=True,
    carried=("mtp.", "model.visual."),
    engines=EngineSupport(own_loaders=("vllm",), derived_sglang_settings=_sglang_settings, refusal=_engine_refusal),
    was_generic=True,
    miniature=_miniature,
)
MOE = replace(
    DENSE,
    model_class="Qwen3_5MoeForCausalLM",
    layers=lambda config: _layers(config, _experts(config, normalised=True)),
    defaults=_MOE_DEFAULTS,
)
NEXT = replace(
    DENSE,
    model_class="Qwen3NextForCausalLM",
    layers=lambda config: _layers(config, _experts(config, bool(config["norm_topk_prob"])), interleaved=True),
    defaults=_MOE_DEFAULTS | {"num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True},
    engines=replace(DENSE.engines, sglang_ties_head=False, sglang_ignores_rope_parameters=True),
)
