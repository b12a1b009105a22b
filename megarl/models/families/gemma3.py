"""Gemma 3: mostly sliding windows, two kinds of RoPE, a GELU MLP, and a norm on each side of each block."""

from dataclasses import replace
from typing import Any

from megarl.models.architecture import Architecture, EngineSupport
from megarl.models.blocks.base import Layer
from megarl.models.families.family import Family
from megarl.models.families.settings import (
    FULL,
    SLIDING,
    Config,
    NotOnMegatronError,
    ending_in_full_attention,
    no_window_left_out,
    read_attention,
    read_layer_types,
    read_mlp,
    read_number,
    read_rope,
    read_size,
)
from megarl.models.rope import Rope


def _layers(config: Config) -> list[Layer]:
    bias, without_rope = bool(config.get("attention_bias")), {**config, "rope_parameters": None, "rope_scaling": None}
    attention = replace(
        read_attention(without_rope, qkv_bias=bias, output_bias=bias, qk_norm=True),
        scale=read_number(config, "query_pre_attn_scalar") ** -0.5,
        output_norm=True,
    )
    mlp = replace(read_mlp(config), activation="gelu_tanh", output_norm=True)
    kinds = {
        kind: Layer(replace(attention, window=window, rope=_rope(config, kind, attention.head_dim)), mlp)
        for kind, window in ((FULL, None), (SLIDING, read_size(config, "sliding_window")))
    }
    usual = ending_in_full_attention(config, "sliding_window_pattern", SLIDING)
    return [kinds[kind] for kind in read_layer_types(config, usual, kinds)]


def _rope(config: Config, kind: str, width: int) -> Rope:
    """Return the RoPE of one kind of layer. Older configs have a key for each theta, and scale only full attention."""
    older = {"rope_theta": config["rope_theta" if kind == FULL else "rope_local_base_freq"]}
    scaling = config.get("rope_scaling") if kind == FULL else None
    settings = older | ((config.get("rope_parameters") or {}).get(kind) or {}) | (scaling or {})
    if settings.get("partial_rotary_factor", 1) != 1:
        raise NotOnMegatronError.of_setting("partial_rotary_factor", settings["partial_rotary_factor"])
    return read_rope({**config, "rope_scaling": settings}, width, linear=True)


def _engine_refusal(model: Architecture, engine: str) -> str | None:
    if engine == "sglang" and any(layer.attention.window and layer.attention.rope.scaling for layer in model.layers):
        return "SGLang's Gemma 3 ignores RoPE scaling in sliding_attention; use rollout.engine=transformers"
    if engine == "sglang" and not model.tied:
        return (
            "SGLang's Gemma 3 takes the embedding as its head, and this one's differs; use rollout.engine=transformers"
        )
    return None


def _miniature(model: Architecture, sizes: dict[str, Any]) -> dict[str, Any]:
    """Let the two kinds of layer take turns."""
    return sizes | {"layer_types": None, "sliding_window_pattern": 2}


FAMILY = Family(
    "Gemma3ForCausalLM",
    _layers,
    # Gemma 3's multimodal configs leave out every size that has its default.
    defaults={
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 10000.0,
    },
    fixed={"hidden_activation": ("gelu_pytorch_tanh",), "final_logit_softcapping": (), "attn_logit_softcapping": ()},
    reads=("hidden_act", "rope_parameters"),
    sliding_window=no_window_left_out,
    zero_centred_norms=True,
    scales_embedding=True,
    engines=EngineSupport(own_loaders=("vllm",), sglang_divides_embedding=False, refusal=_engine_refusal),
    was_generic=True,
    miniature=_miniature,
)
