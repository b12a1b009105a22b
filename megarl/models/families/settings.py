"""Reading and checking the `config.json` settings that many families share. All of it raises InputError."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from megarl.errors import InputError
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.base import AttentionBlock, FeedForwardBlock, Layer
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.mlp import Mlp
from megarl.models.rope import LinearScaling, Llama3Scaling, Rope, YarnScaling

Config = Mapping[str, Any]
FULL, SLIDING = "full_attention", "sliding_attention"  # in `layer_types`

# Settings that would change the model's output, with the only values that megarl's blocks implement.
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
# FSDP2 is no way out for these: transformers would ignore them or, without causality, let a position see its label.
_ON_NO_BACK_END = (
    "rope_interleaved",
    "rope_is_neox_style",
    "is_causal",
    "dual_chunk_attention_config",
    "scoring_func",
    "topk_method",
)
_ORIGINAL_LENGTH = "original_max_position_embeddings"


class NotOnMegatronError(InputError):
    """megarl's blocks do not implement the model, or one of its settings. FSDP2 may train it as a generic model."""

    @classmethod
    def of_setting(cls, key: str, value: Any) -> "NotOnMegatronError":
        return cls(f"config.json sets {key}={value!r}, which megarl does not implement on Megatron")


def read_size(config: Config, key: str, default: int | None = None, least: int = 1) -> int:
    """Return a setting that must be a whole number."""
    value = default if config.get(key) is None else config[key]
    if not isinstance(value, int) or value < least:
        raise InputError(f"config.json needs a whole number of at least {least} for {key}, and has {value!r}")
    return value


def read_number(config: Config, key: str, default: float | None = None) -> float:
    """Return a setting that must be a positive number."""
    value = config.get(key) or default
    if not isinstance(value, int | float) or value <= 0:
        raise InputError(f"config.json needs a positive number for {key}, and has {config.get(key)!r}")
    return float(value)


def check_causal(config: Config) -> None:
    """Refuse attention in which a position would see the token that it predicts."""
    if config.get("is_causal") is False or config.get("use_bidirectional_attention") is True:
        key = "is_causal" if config.get("is_causal") is False else "use_bidirectional_attention"
        raise InputError(
            f"its attention is not causal: config.json sets {key}={config[key]!r}, which megarl does not implement"
        )


def check_implemented(config: Config, fixed_in_family: Mapping[str, tuple[Any, ...]], read: Collection[str]) -> None:
    """Refuse a setting that would change the model's output, and that no block reads. The family has `read` some."""
    rope = _rope_settings(config)
    for key, allowed in {**_FIXED, **fixed_in_family}.items():
        value = rope.get(key, config.get(key))
        if key not in read and value is not None and value not in allowed:
            if key in _ON_NO_BACK_END:
                raise InputError(f"config.json sets {key}={value!r}, which megarl does not implement")
            raise NotOnMegatronError.of_setting(key, value)
    if "layer_types" not in read:
        _check_kinds("layer_types", config.get("layer_types") or (), (FULL, SLIDING))
    if "rope_parameters" not in read and any(isinstance(value, dict) for value in rope.values()):
        raise NotOnMegatronError(
            "config.json has RoPE settings by layer type, which megarl does not implement on Megatron"
        )


def read_layer_types(
    config: Config, usual: Sequence[str], known: Collection[str], key: str = "layer_types"
) -> list[str]:
    """Return the kind of each layer. Without that list in the config, the `usual` kinds repeat."""
    layers, kinds = read_size(config, "num_hidden_layers"), config.get(key)
    if kinds is None:
        return [usual[number % len(usual)] for number in range(layers)]
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise InputError(f"config.json needs one entry in {key} for each of its {layers} layers")
    _check_kinds(key, kinds, known)
    return kinds


def ending_in_full_attention(config: Config, key: str, others: str) -> list[str]:
    """Return one period of a pattern in which each `config[key]`th layer has full attention."""
    period = min(read_size(config, key), read_size(config, "num_hidden_layers") + 1)
    return [*[others] * (period - 1), FULL]


def _check_kinds(key: str, kinds: Sequence[str], known: Collection[str]) -> None:
    for kind in kinds:
        if kind not in known:
            raise NotOnMegatronError(f"config.json has {key} of {kind!r}, which megarl does not implement on Megatron")


def optional_window(config: Config) -> int | None:
    """Return the sliding window of a family in which `use_sliding_window` turns it on."""
    return config.get("sliding_window") if config.get("use_sliding_window") else None


def no_window_left_out(config: Config) -> None:
    """For a family whose layers have their sliding windows, if there are any."""


def identical_layers(config: Config, attention: AttentionBlock, mlp: FeedForwardBlock) -> list[Layer]:
    """Return `num_hidden_layers` layers that all have these two blocks."""
    return [Layer(attention, mlp)] * read_size(config, "num_hidden_layers")


def read_attention(
    config: Config, qkv_bias: bool = False, output_bias: bool = False, qk_norm: bool = False
) -> Attention:
    """Return grouped-query attention with the config's sizes and RoPE."""
    hidden, heads = read_size(config, "hidden_size"), read_size(config, "num_attention_heads")
    kv_heads = read_size(config, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise InputError(f"config.json has {heads} attention heads, not a multiple of its {kv_heads} key-value heads")
    head_dim = read_size(config, "head_dim", hidden // heads)
    fraction = read_number({**config, **_rope_settings(config)}, "partial_rotary_factor", 1)
    if fraction > 1 or int(head_dim * fraction) % 2:
        raise InputError(f"config.json's partial_rotary_factor={fraction} cannot rotate pairs in heads of {head_dim}")
    return Attention(
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope=read_rope(config, int(head_dim * fraction)),
        qkv_bias=qkv_bias,
        output_bias=output_bias,
        qk_norm=qk_norm,
    )


def read_mlp(config: Config) -> Mlp:
    """Return a dense MLP with the config's sizes."""
    return Mlp(hidden=read_size(config, "hidden_size"), width=read_size(config, "intermediate_size"))


def checked_experts(experts: Experts) -> Experts:
    """Return `experts`, unless their router could not make the choice that the config asks for."""
    group_size, uneven = divmod(experts.count, experts.groups)
    smallest_group = 2 if experts.sigmoid else 1  # DeepSeek scores a group by its two best experts
    if uneven or group_size < smallest_group or experts.chosen_groups > experts.groups:
        raise InputError(
            f"config.json cannot choose {experts.chosen_groups} of {experts.groups} group(s) among {experts.count} "
            "experts: groups must be equal, and have two experts or more"
        )
    within_reach = group_size * experts.chosen_groups
    if experts.chosen > within_reach:
        raise InputError(f"config.json asks for num_experts_per_tok={experts.chosen} of only {within_reach} experts")
    return experts


def read_rope(config: Config, width: int, deepseek: bool = False, linear: bool = False) -> Rope:
    """Return the config's RoPE, for `width` elements of each head.

    With `deepseek`, YaRN's `mscale_all_dim` also sharpens the scores, and llama3 scaling is refused. Only a family
    that asks for it with `linear` gets linear scaling: in the others, checkpoints know such a model as a generic one.
    """
    rope = _rope_settings(config)
    if config.get(_ORIGINAL_LENGTH):  # transformers prefers it to the one among the RoPE settings
        rope[_ORIGINAL_LENGTH] = config[_ORIGINAL_LENGTH]
    theta: Any = rope.get("rope_theta", config.get("rope_theta", 10000.0))
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return Rope(width, theta)
    if kind == "linear" and linear:
        return Rope(width, theta, LinearScaling(read_number(rope, "factor")))
    if kind == "yarn":
        return Rope(width, theta, _read_yarn(rope, read_size(config, "max_position_embeddings"), deepseek))
    if kind != "llama3" or deepseek:
        offered = "plain and YaRN RoPE for this family" if deepseek else "plain, llama3 and YaRN RoPE"
        raise NotOnMegatronError(
            f"config.json asks for `{kind}` RoPE scaling; on Megatron, megarl implements {offered}"
        )
    try:
        return Rope(width, theta, Llama3Scaling(**{key: rope[key] for key in Llama3Scaling.__dataclass_fields__}))
    except KeyError as error:
        raise InputError(f"config.json asks for llama3 RoPE scaling without {error}") from None


def _rope_settings(config: Config) -> dict[str, Any]:
    return dict(config.get("rope_scaling") or config.get("rope_parameters") or {})


def _read_yarn(rope: Config, positions: int, sharpened: bool) -> YarnScaling:
    original = read_size(rope, _ORIGINAL_LENGTH, positions)
    factor = read_number(rope, "factor", positions / original)

    def gain(key: str | None) -> float:
        return 1 + 0.1 * (read_number(rope, key) if key else 1) * math.log(max(factor, 1))

    has_both = rope.get("mscale") and rope.get("mscale_all_dim")
    usual_amplitude = gain("mscale") / gain("mscale_all_dim") if has_both else gain(None)
    return YarnScaling(
        factor,
        original,
        beta_fast=read_number(rope, "beta_fast", 32),
        beta_slow=read_number(rope, "beta_slow", 1),
        truncate=bool(rope.get("truncate", True)),
        amplitude=read_number(rope, "attention_factor", usual_amplitude),
        sharpness=gain("mscale_all_dim") ** 2 if sharpened and rope.get("mscale_all_dim") else 1.0,
    )
