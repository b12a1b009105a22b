"""SmolLM3: Llama's layers, of which some (by default every fourth) have no position embedding (NoPE)."""

from dataclasses import replace
from typing import Any

from megarl.errors import InputError
from megarl.models.architecture import Architecture, EngineSupport
from megarl.models.blocks.base import Layer
from megarl.models.families.family import Family
from megarl.models.families.settings import Config, NotOnMegatronError, read_attention, read_mlp, read_size
from megarl.models.rope import NO_ROPE


def _layers(config: Config) -> list[Layer]:
    windowed = config.get("use_sliding_window") or "sliding_attention" in (config.get("layer_types") or ())
    if windowed and config.get("sliding_window"):
        raise NotOnMegatronError.of_setting("sliding_window", config["sliding_window"])
    bias = bool(config.get("attention_bias"))
    rotated = read_attention(config, qkv_bias=bias, output_bias=bias)
    unrotated, mlp = replace(rotated, rope=NO_ROPE), read_mlp(config)
    return [Layer(rotated if has_rope else unrotated, mlp) for has_rope in _has_rope(config)]


def _has_rope(config: Config) -> list[bool]:
    """Return whether each layer has RoPE. In spite of its name, `no_rope_layers` has a 1 for each layer that does."""
    layers, flags = read_size(config, "num_hidden_layers"), config.get("no_rope_layers")
    if flags is None:
        interval = read_size(config, "no_rope_layer_interval", 4)
        return [(number + 1) % interval != 0 for number in range(layers)]
    if not isinstance(flags, list) or len(flags) < layers:
        raise InputError(f"config.json needs a 0 or 1 in no_rope_layers for each of its {layers} layers")
    return [bool(flag) for flag in flags[:layers]]


def _miniature(model: Architecture, sizes: dict[str, Any]) -> dict[str, Any]:
    """Let the kinds of layer that the model has take turns."""
    kinds = [int(layer.attention.rope != NO_ROPE) for layer in model.layer_counts]
    return sizes | {"no_rope_layers": [kinds[number % len(kinds)] for number in range(sizes["num_hidden_layers"])]}


FAMILY = Family(
    "SmolLM3ForCausalLM",
    _layers,
    defaults={
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
    engines=EngineSupport(own_loaders=("sglang", "vllm")),  # SGLang and vLLM both run transformers' class for it
    was_generic=True,
    miniature=_miniature,
)
