"""Mistral: Llama's layers without biases, and a sliding window unless the config sets it to null."""

from megarl.models.blocks.base import Layer
from megarl.models.families.family import Family
from megarl.models.families.settings import Config, identical_layers, read_attention, read_mlp


def _layers(config: Config) -> list[Layer]:
    return identical_layers(config, read_attention(config), read_mlp(config))


FAMILY = Family(
    "MistralForCausalLM",
    _layers,
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    sliding_window=lambda config: config.get("sliding_window"),
)
