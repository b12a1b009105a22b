"""Finding the language model in a `config.json`: inside a multimodal model, or under another `model_type`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from megarl.errors import InputError


class Alias(NamedTuple):
    """The family that a `model_type` is trained as, since the two agree on text: Kimi K2 is DeepSeek-V3, say."""

    family: str
    defaults: Mapping[str, Any] = {}  # where transformers' differ from those of the family
    fixed: Mapping[str, Any] = {}  # settings of the family that this model does not read


# Multimodal RoPE gives a text token the same position on all of its axes, and so is plain RoPE.
_QWEN2_VL = Alias("qwen2", {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_key_value_heads": 8})
_QWEN3_VL = {"rope_theta": 5e5, "max_position_embeddings": 128000}
_QWEN3_VL_MOE = {"num_key_value_heads": 16, "num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
_GLM4V = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-5, "pad_token_id": None, "partial_rotary_factor": 1.0}
ALIASES = {
    "kimi_k2": Alias("deepseek_v3"),
    "qwen2_vl_text": _QWEN2_VL,
    "qwen2_5_vl_text": _QWEN2_VL,
    "qwen3_vl_text": Alias("qwen3", _QWEN3_VL),
    "qwen3_vl_moe_text": Alias("qwen3_moe", _QWEN3_VL | _QWEN3_VL_MOE, {"norm_topk_prob": True}),
    "glm4v_text": Alias("glm4", _GLM4V, {"attention_bias": True}),
    "glm4v_moe_text": Alias(
        "glm4_moe", {"attention_bias": True, "max_position_embeddings": 65536}, {"use_qk_norm": False}
    ),
}
_MULTIMODAL_ROPE = ("mrope_section", "mrope_interleaved")
_WITH_PLAIN_ROPE = (*ALIASES, "qwen3_5_text", "qwen3_5_moe_text")
_OTHER_TOWERS = ("vision_config", "audio_config")
_INHERITED = ("tie_word_embeddings", "quantization_config", "dtype", "torch_dtype")  # the whole model's value counts
_TOKENS = ("bos_token_id", "eos_token_id")  # the language model's value counts
_GENERATING_CLASSES = ("ForConditionalGeneration", "ForCausalLM", "ForImageTextToText")
# These tie the embedding and the head if either the whole model's config or the language model's says so.
_TIED_BY_EITHER = ("llava", "llava_onevision", "llava_next_video", "fast_vlm", "minimax_m3_vl", "video_llama_3")
# Granite's and Cohere's causal models scale their logits. Only these multimodal models, with their own heads, do too.
_SCALING_LOGITS = ("granite4_vision", "cohere_compass", "hyperclovax_vision_v2")
_LOGIT_SCALES = {"granite": "logits_scaling", "cohere": "logit_scale"}  # by how the `model_type` begins
# On text, these compute something else than their language model would alone.
_NOT_SEPARABLE = {
    "paligemma": "its prompt is not causal",
    "mllama": "its layers include cross-attention",
}


def is_multimodal(config: Mapping[str, Any]) -> bool:
    return isinstance(config.get("text_config"), dict) or config.get("vision_config") is not None


def without_loading_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config without its quantisation and remote code, for a model whose weights megarl fills itself."""
    return {key: value for key, value in config.items() if key not in ("quantization_config", "auto_map")}


def has_vision_tower(config: Mapping[str, Any]) -> bool:
    return config.get("vision_config") is not None


def language_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `config.json` that the model's language model would have by itself. Raises InputError.

    It equals `config` unless the model is multimodal or has an alias. It is what trainers and engines build.
    """
    text = _text_section(config) if is_multimodal(config) else dict(config)
    kind = text.get("model_type")
    if kind in _WITH_PLAIN_ROPE:
        text |= {key: _plain_rope(text[key]) for key in ("rope_parameters", "rope_scaling") if text.get(key)}
    if kind in ALIASES:
        family, defaults, fixed = ALIASES[kind]
        text = {**defaults, **text, **fixed, "model_type": family}
        text.pop("auto_map", None)
    return text


def with_changes(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a whole `config.json` with other values for some of its language model's settings."""
    if not isinstance(config.get("text_config"), dict):
        return {**config, **changes}
    outer = {key: value for key, value in changes.items() if key in config or key in _INHERITED}
    return {**config, **outer, "text_config": {**config["text_config"], **changes}}


def _text_section(config: Mapping[str, Any]) -> dict[str, Any]:
    kind, whole_class = config.get("model_type"), str((config.get("architectures") or ["ForCausalLM"])[0])
    classifier = whole_class.endswith("ForSequenceClassification")
    if config.get("is_encoder_decoder") or not (classifier or whole_class.endswith(_GENERATING_CLASSES)):
        raise InputError(f"config.json describes a {whole_class}, which has no causal language model to train")
    if kind in _NOT_SEPARABLE:
        raise InputError(f"the language model of `{kind}` cannot be trained alone: {_NOT_SEPARABLE[kind]}")
    # Qwen2-VL and Qwen2.5-VL are published with the language model's settings at the top.
    section = config.get("text_config") or {**config, "model_type": f"{kind}_text"}
    text = {key: config[key] for key in _TOKENS if key in config}
    text |= {key: value for key, value in section.items() if value is not None or key not in _TOKENS}
    text |= {key: config[key] for key in _INHERITED if config.get(key) is not None}
    text = {key: value for key, value in text.items() if key not in (*_OTHER_TOWERS, "text_config", "architectures")}
    text_kind = str(text.setdefault("model_type", f"{kind}_text"))
    if kind in _TIED_BY_EITHER and section.get("tie_word_embeddings"):
        text["tie_word_embeddings"] = True
    if kind not in _SCALING_LOGITS:
        text |= {key: 1.0 for family, key in _LOGIT_SCALES.items() if text_kind.startswith(family)}
    if text_kind == "mistral":  # transformers reads its `layer_types` only if it stands alone
        text.pop("layer_types", None)
    return text | ({"architectures": [whole_class]} if classifier else {})


def _plain_rope(settings: Mapping[str, Any]) -> dict[str, Any]:
    plain = {key: value for key, value in settings.items() if key not in _MULTIMODAL_ROPE}
    return plain | {key: "default" for key in ("type", "rope_type") if plain.get(key) == "mrope"}
