"""The supported model families, and the canonical tensors that a `config.json` implies."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from megarl.errors import InputError

Shape = tuple[int, ...]

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
SCORE = "score.weight"  # a classifier's or critic's head


@dataclass(frozen=True)
class Family:
    model_class: str
    defaults: Mapping[str, Any] = field(default_factory=dict)  # what transformers assumes for an absent key
    qkv_bias: bool = False  # always there, whatever the config says
    reads_attention_bias: bool = False  # `attention_bias` puts a bias on q, k, v and the output
    qk_norm: bool = False


_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
FAMILIES = {
    "llama": Family("LlamaForCausalLM", {"max_position_embeddings": 2048}, reads_attention_bias=True),
    "mistral": Family(
        "MistralForCausalLM",
        {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    ),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, qkv_bias=True),
    "qwen3": Family("Qwen3ForCausalLM", {**_QWEN, "head_dim": 128}, reads_attention_bias=True, qk_norm=True),
}

# Settings that would change the model's output, with the only values that megarl implements.
_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "mlp_bias": (False,),
    "attention_dropout": (0,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "rope_is_neox_style": (True,),
    "is_causal": (True,),
    "dual_chunk_attention_config": (),
}


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class Architecture:
    family: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    vocab: int
    tied: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    scalar_head: bool = False
    norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: Llama3Scaling | None = None
    max_positions: int = 2048
    sliding_window: int | None = None  # sequences that fit inside it see full attention; longer ones are refused

    @property
    def context(self) -> int:
        """The longest sequence that megarl computes rightly."""
        return min(self.max_positions, self.sliding_window or self.max_positions)

    def layer_tensors(self) -> dict[str, Shape]:
        """The tensors of one layer, named as they are after `model.layers.N.`."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes: dict[str, Shape] = {
            "input_layernorm.weight": (self.hidden,),
            "self_attn.o_proj.weight": (self.hidden, queries),
            "post_attention_layernorm.weight": (self.hidden,),
            "mlp.gate_proj.weight": (self.intermediate, self.hidden),
            "mlp.up_proj.weight": (self.intermediate, self.hidden),
            "mlp.down_proj.weight": (self.hidden, self.intermediate),
        }
        for part, rows in (("q", queries), ("k", keys), ("v", keys)):
            shapes[f"self_attn.{part}_proj.weight"] = (rows, self.hidden)
            if self.qkv_bias:
                shapes[f"self_attn.{part}_proj.bias"] = (rows,)
        if self.output_bias:
            shapes["self_attn.o_proj.bias"] = (self.hidden,)
        if self.qk_norm:
            shapes["self_attn.q_norm.weight"] = shapes["self_attn.k_norm.weight"] = (self.head_dim,)
        return shapes

    def tensors(self) -> dict[str, Shape]:
        """Names and shapes as in the model's safetensors files. A tied head is not a tensor of its own."""
        shapes: dict[str, Shape] = {EMBEDDING: (self.vocab, self.hidden)}
        for layer in range(self.layers):
            shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in self.layer_tensors().items()}
        shapes[FINAL_NORM] = (self.hidden,)
        if self.scalar_head:
            shapes[SCORE] = (1, self.hidden)
        elif not self.tied:
            shapes[HEAD] = (self.vocab, self.hidden)
        return shapes

    def with_scalar_head(self) -> "Architecture":
        return replace(self, scalar_head=True, tied=False)


def read_architecture(config: Mapping[str, Any], classifier_allowed: bool = False) -> Architecture:
    """Interpret a `config.json`, refusing anything in it that megarl would not honour."""
    family = _family(config)
    classifier = _is_classifier(config, family, classifier_allowed)
    config = {**family.defaults, **config}
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    for key, allowed in _FIXED.items():
        value = rope.get(key, config.get(key))
        if value is not None and value not in allowed:
            raise InputError(f"config.json sets {key}={value!r}, which megarl does not implement")
    hidden, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    kv_heads = _size(config, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise InputError(f"config.json has {heads} attention heads, not a multiple of its {kv_heads} key-value heads")
    attention_bias = family.reads_attention_bias and bool(config.get("attention_bias"))
    windowed = config["model_type"] == "mistral" or config.get("use_sliding_window")
    return Architecture(
        family=config["model_type"],
        layers=_size(config, "num_hidden_layers"),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=_size(config, "head_dim", hidden // heads),
        intermediate=_size(config, "intermediate_size"),
        vocab=_size(config, "vocab_size"),
        tied=bool(config.get("tie_word_embeddings")) and not classifier,
        scalar_head=classifier,
        qkv_bias=family.qkv_bias or attention_bias,
        output_bias=attention_bias,
        qk_norm=family.qk_norm,
        norm_eps=config.get("rms_norm_eps", 1e-6),
        rope_theta=rope.get("rope_theta", config.get("rope_theta", 10000.0)),
        rope_scaling=_rope_scaling(rope),
        max_positions=_size(config, "max_position_embeddings"),
        sliding_window=config.get("sliding_window") if windowed else None,
    )


def _family(config: Mapping[str, Any]) -> Family:
    kind = config.get("model_type")
    if "vision_config" in config:
        raise InputError(f"`{kind}` is a vision model, and vision models are not offered yet")
    if kind not in FAMILIES:
        raise InputError(f"the architecture `{kind}` is not supported; megarl trains {', '.join(FAMILIES)}")
    if config.get("quantization_config"):
        raise InputError("config.json has a quantization_config, and FP8 or other quantised weights are not offered")
    return FAMILIES[kind]


def _is_classifier(config: Mapping[str, Any], family: Family, allowed: bool) -> bool:
    classes = config.get("architectures") or [family.model_class]
    if family.model_class in classes:
        return False
    if allowed and family.model_class.replace("CausalLM", "SequenceClassification") in classes:
        return True
    raise InputError(f"config.json describes a {classes[0]}, where a {family.model_class} is needed")


def _size(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if not isinstance(value, int) or value < 1:
        raise InputError(f"config.json needs a positive whole number for {key}, and has {value!r}")
    return value


def _rope_scaling(rope: Mapping[str, Any]) -> Llama3Scaling | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return None
    if kind != "llama3":
        raise InputError(f"config.json asks for `{kind}` RoPE scaling; megarl implements plain and llama3 RoPE")
    try:
        return Llama3Scaling(**{key: rope[key] for key in Llama3Scaling.__dataclass_fields__})
    except KeyError as error:
        raise InputError(f"config.json asks for llama3 RoPE scaling without {error}") from None
