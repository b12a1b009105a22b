"""The supported model families, and reading a `config.json` as one of them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from megarl.errors import InputError
from megarl.models.architecture import Architecture, Experts, Latent, Llama3Scaling, YarnScaling

Config = Mapping[str, Any]


class UnmappedError(InputError):
    """The weight map has no entry for the model, or for one of its settings. transformers may still know it."""


@dataclass(frozen=True)
class Family:
    model_class: str
    defaults: Config = field(default_factory=dict)  # what transformers assumes for an absent key
    qkv_bias: bool = False  # always there, whatever the config says
    reads_attention_bias: bool = False  # `attention_bias` puts a bias on q, k, v and the output
    qk_norm: bool = False
    always_windowed: bool = False  # `sliding_window` applies without `use_sliding_window`
    experts: Callable[[Config], Experts] | None = None
    latent: bool = False


def _qwen_experts(config: Config) -> Experts:
    count = _size(config, "num_local_experts" if "num_local_experts" in config else "num_experts")
    chosen, width = _size(config, "num_experts_per_tok"), _size(config, "moe_intermediate_size")
    return Experts(count, chosen, width, normalised=bool(config.get("norm_topk_prob")))


def _mixtral_experts(config: Config) -> Experts:
    count, chosen, width = (_size(config, k) for k in ("num_local_experts", "num_experts_per_tok", "intermediate_size"))
    return Experts(count, chosen, width, normalised=True, block="block_sparse_moe", matrices=("w1", "w3", "w2"))


def _deepseek_experts(config: Config) -> Experts:
    width = _size(config, "moe_intermediate_size")
    return Experts(
        count=_size(config, "n_routed_experts"),
        chosen=_size(config, "num_experts_per_tok"),
        width=width,
        normalised=bool(config["norm_topk_prob"]),
        dense_layers=_size(config, "first_k_dense_replace", least=0),
        shared_width=width * _size(config, "n_shared_experts"),
        sigmoid=True,
        groups=_size(config, "n_group"),
        chosen_groups=_size(config, "topk_group"),
        scale=_number(config, "routed_scaling_factor"),
    )


_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
_QWEN_MOE = {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_MIXTRAL = {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2}
_DEEPSEEK = {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
    "first_k_dense_replace": 3,
    "norm_topk_prob": True,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}
FAMILIES = {
    "llama": Family("LlamaForCausalLM", {"max_position_embeddings": 2048}, reads_attention_bias=True),
    "mistral": Family("MistralForCausalLM", {**_MISTRAL, "sliding_window": 4096}, always_windowed=True),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, qkv_bias=True),
    "qwen3": Family("Qwen3ForCausalLM", {**_QWEN, "head_dim": 128}, reads_attention_bias=True, qk_norm=True),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM", _QWEN | _QWEN_MOE, reads_attention_bias=True, qk_norm=True, experts=_qwen_experts
    ),
    "mixtral": Family("MixtralForCausalLM", _MISTRAL | _MIXTRAL, always_windowed=True, experts=_mixtral_experts),
    "deepseek_v3": Family("DeepseekV3ForCausalLM", _DEEPSEEK, experts=_deepseek_experts, latent=True),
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
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([],),
    "moe_layer_freq": (1,),
    "per_layer_config": ({},),
    "router_jitter_noise": (0,),
    "scoring_func": ("sigmoid",),
    "topk_method": ("noaux_tc",),
}
# transformers would ignore these too or, without causality, let each position see its own label.
_NOWHERE = (
    "rope_interleaved",
    "rope_is_neox_style",
    "is_causal",
    "dual_chunk_attention_config",
    "scoring_func",
    "topk_method",
)
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_FIXED_IF_LATENT: dict[str, tuple[Any, ...]] = {"attention_bias": (False,), "rope_interleave": (True,)}


def read_architecture(config: Config, classifier_allowed: bool = False) -> Architecture:
    """Interpret a `config.json`, refusing anything in it that megarl would not honour."""
    family = _family(config)
    classifier = _is_classifier(config, family, classifier_allowed)
    config = {**family.defaults, **config}
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    for key, allowed in (_FIXED | _FIXED_IF_LATENT if family.latent else _FIXED).items():
        value = rope.get(key, config.get(key))
        if value is not None and value not in allowed:
            if key in _NOWHERE:
                raise InputError(f"config.json sets {key}={value!r}, which megarl does not implement")
            raise UnmappedError(f"config.json sets {key}={value!r}, which megarl does not implement on Megatron")
    _check_layers_are_alike(config, rope)
    if family.latent and config.get("rope_interleave", True) is None:  # which transformers takes as false
        raise UnmappedError("config.json sets rope_interleave=None, which megarl does not implement on Megatron")
    if config.get(_ORIGINAL_LENGTH):  # transformers prefers it to the one among the RoPE settings
        rope[_ORIGINAL_LENGTH] = config[_ORIGINAL_LENGTH]
    hidden, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    kv_heads = heads if family.latent else _size(config, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise InputError(f"config.json has {heads} attention heads, not a multiple of its {kv_heads} key-value heads")
    attention_bias = family.reads_attention_bias and bool(config.get("attention_bias"))
    windowed = family.always_windowed or config.get("use_sliding_window")
    model = Architecture(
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
        rope_scaling=_rope_scaling(rope, config, family),
        max_positions=_size(config, "max_position_embeddings"),
        sliding_window=config.get("sliding_window") if windowed else None,
    )
    if family.experts and (experts := _checked(family.experts(config))).dense_layers < model.layers:
        model = replace(model, experts=experts)
    return _with_latent_attention(model, config) if family.latent else model


def fp8_block(config: Config) -> tuple[int, int] | None:
    """The rows and columns that share a scale, if the weights are stored in FP8."""
    match config.get("quantization_config"):
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
            return rows, columns
        case given if given:
            raise InputError("config.json has a quantization_config, and of those only FP8 in blocks can be read")
    return None


def _family(config: Config) -> Family:
    kind = config.get("model_type")
    if "vision_config" in config:
        raise InputError(f"`{kind}` is a vision model, and vision models are not offered yet")
    if kind not in FAMILIES:
        raise UnmappedError(
            f"the architecture `{kind}` is not supported on Megatron, which trains {', '.join(FAMILIES)}"
        )
    fp8_block(config)
    return FAMILIES[kind]


def _check_layers_are_alike(config: Config, rope: Config) -> None:
    kinds = [kind for kind in config.get("layer_types") or () if kind not in ("full_attention", "sliding_attention")]
    if kinds:
        raise UnmappedError(f"config.json has layer_types of {kinds[0]!r}, which megarl does not implement on Megatron")
    if any(isinstance(value, dict) for value in rope.values()):
        raise UnmappedError("config.json has RoPE settings by layer type, which megarl does not implement on Megatron")


def _is_classifier(config: Config, family: Family, allowed: bool) -> bool:
    classes = config.get("architectures") or [family.model_class]
    if family.model_class in classes:
        return False
    if allowed and family.model_class.replace("CausalLM", "SequenceClassification") in classes:
        return True
    raise InputError(f"config.json describes a {classes[0]}, where a {family.model_class} is needed")


def _size(config: Config, key: str, default: int | None = None, least: int = 1) -> int:
    value = default if config.get(key) is None else config[key]
    if not isinstance(value, int) or value < least:
        raise InputError(f"config.json needs a whole number of at least {least} for {key}, and has {value!r}")
    return value


def _number(config: Config, key: str, default: float | None = None) -> float:
    value = config.get(key) or default
    if not isinstance(value, int | float) or value <= 0:
        raise InputError(f"config.json needs a positive number for {key}, and has {config.get(key)!r}")
    return float(value)


def _checked(experts: Experts) -> Experts:
    size, uneven = divmod(experts.count, experts.groups)
    if uneven or size < 1 + experts.sigmoid or experts.chosen_groups > experts.groups:
        raise InputError(
            f"config.json cannot choose {experts.chosen_groups} of {experts.groups} group(s) among {experts.count} "
            "experts: groups must be equal, and have two experts or more"
        )
    if experts.chosen > (reach := size * experts.chosen_groups):
        raise InputError(f"config.json asks for num_experts_per_tok={experts.chosen} of only {reach} experts")
    return experts


def _with_latent_attention(model: Architecture, config: Config) -> Architecture:
    query_rank = None if config["q_lora_rank"] is None else _size(config, "q_lora_rank")
    latent = Latent(query_rank, *(_size(config, key) for key in ("kv_lora_rank", "qk_rope_head_dim", "v_head_dim")))
    return replace(model, latent=latent, head_dim=_size(config, "qk_nope_head_dim") + latent.rope_dim)


def _rope_scaling(rope: Config, config: Config, family: Family) -> Llama3Scaling | YarnScaling | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return None
    if kind == "yarn":
        return _yarn(rope, config, family)
    if kind != "llama3" or family.latent:
        offered = "plain and YaRN RoPE for this family" if family.latent else "plain, llama3 and YaRN RoPE"
        raise UnmappedError(f"config.json asks for `{kind}` RoPE scaling; on Megatron, megarl implements {offered}")
    try:
        return Llama3Scaling(**{key: rope[key] for key in Llama3Scaling.__dataclass_fields__})
    except KeyError as error:
        raise InputError(f"config.json asks for llama3 RoPE scaling without {error}") from None


def _yarn(rope: Config, config: Config, family: Family) -> YarnScaling:
    positions = _size(config, "max_position_embeddings")
    original = _size(rope, _ORIGINAL_LENGTH, positions)
    factor = _number(rope, "factor", positions / original)

    def gain(key: str | None) -> float:
        return 1 + 0.1 * (_number(rope, key) if key else 1) * math.log(max(factor, 1))

    has_both = rope.get("mscale") and rope.get("mscale_all_dim")
    return YarnScaling(
        factor,
        original,
        beta_fast=_number(rope, "beta_fast", 32),
        beta_slow=_number(rope, "beta_slow", 1),
        truncate=bool(rope.get("truncate", True)),
        amplitude=_number(
            rope, "attention_factor", gain("mscale") / gain("mscale_all_dim") if has_both else gain(None)
        ),
        sharpness=gain("mscale_all_dim") ** 2 if family.latent and rope.get("mscale_all_dim") else 1.0,
    )
