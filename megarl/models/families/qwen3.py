"""Dense Qwen3: Llama's layers, with an RMS norm on each head's queries and keys."""

from megarl.models.blocks.base import Layer
from megarl.models.families import qwen2
from megarl.models.families.family import Family
from megarl.models.families.settings import Config, identical_layers, read_attention, read_mlp


def _layers(config: Config) -> list[Layer]:
    bias = bool(config.get("attention_bias"))
    attention = read_attention(config, qkv_bias=bias, output_bias=bias, qk_norm=True)
    return identical_layers(config, attention, read_mlp(config))


FAMILY = Family("Qwen3ForCausalLM", _layers, defaults={**qwen2.FAMILY.defaults, "head_dim": 128})
