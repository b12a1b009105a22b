"""Llama 2 and 3, and the many models that reuse their class, such as SmolLM2."""

from megarl.models.blocks.base import Layer
from megarl.models.families.family import Family
from megarl.models.families.settings import Config, identical_layers, read_attention, read_mlp


def _layers(config: Config) -> list[Layer]:
    bias = bool(config.get("attention_bias"))
    return identical_layers(config, read_attention(config, qkv_bias=bias, output_bias=bias), read_mlp(config))


FAMILY = Family(
    "LlamaForCausalLM",
    _layers,
    # LLaVA's configs leave out every size that has its default.
    defaults={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
    },
)
