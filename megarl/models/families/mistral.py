"""Mistral: Llama's layers without biases, and a sliding window unless the config sets it to null."""

from dataclasses import replace

from megarl.models.architecture import EngineSupport
from megarl.models.blocks.base import Layer
from megarl.models.families.family import Family
from megarl.models.families.settings import (
    FULL,
    SLIDING,
    Config,
    no_window_left_out,
    read_attention,
    read_layer_types,
    read_mlp,
    read_size,
)


def _layers(config: Config) -> list[Layer]:
    attention, mlp = read_attention(config), read_mlp(config)
    window = read_size(config, "sliding_window") if config["sliding_window"] else None
    kinds = {FULL: Layer(attention, mlp), SLIDING: Layer(replace(attention, window=window), mlp)}
    return [kinds[kind] for kind in read_layer_types(config, [SLIDING], kinds)]


FAMILY = Family(
    "MistralForCausalLM",
    _layers,
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    sliding_window=no_window_left_out,
    engines=EngineSupport(sglang_ignores_windows=True),
)
