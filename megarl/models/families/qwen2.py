"""Qwen2 and Qwen2.5: Llama's layers, always with a bias on the queries, keys and values."""

from megarl.models.blocks.base import Layer
from megarl.models.families.family import Family
from megarl.models.families.settings import Config, identical_layers, read_attention, read_mlp


def _layers(config: Config) -> list[Layer]:
    return identical_layers(config, read_attention(config, qkv_bias=True), read_mlp(config))


FAMILY = Family(
    "Qwen2ForCausalLM",
    _layers,
    defaults={"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096},
)
