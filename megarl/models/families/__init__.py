"""The model families that megarl has blocks for, and reading a `config.json` as one of them.

To add a family, write one file here that defines a `Family`, and add it to `FAMILIES`.
"""

from dataclasses import replace

from megarl.errors import InputError
from megarl.models.architecture import EngineSupport, NativeModel
from megarl.models.families import (
    deepseek_v3,
    gemma3,
    glm4_moe,
    glm4_moe_lite,
    gpt_oss,
    llama,
    mistral,
    mixtral,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
)
from megarl.models.families.family import Family
from megarl.models.families.settings import Config, NotOnMegatronError, check_causal, check_implemented, read_size
from megarl.models.language_model import is_multimodal, language_config
from megarl.models.quantisation import read_quantisation

# By `model_type`.
FAMILIES: dict[str, Family] = {
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "mixtral": mixtral.FAMILY,
    "deepseek_v3": deepseek_v3.FAMILY,
    "smollm3": smollm3.FAMILY,
    "qwen3_5_text": qwen3_5.DENSE,
    "qwen3_5_moe_text": qwen3_5.MOE,
    "qwen3_next": qwen3_5.NEXT,
    "glm4_moe": glm4_moe.FAMILY,
    "glm4_moe_lite": glm4_moe_lite.FAMILY,
    "gpt_oss": gpt_oss.FAMILY,
    "gemma3_text": gemma3.FAMILY,
}


def read_architecture(config: Config, classifier_allowed: bool = False) -> NativeModel:
    """Interpret a `config.json`, or the language model in it. Raises InputError for what no block honours."""
    multimodal, config = is_multimodal(config), language_config(config)
    read_quantisation(config)
    check_causal(config)
    family = _family(config)
    classifier = _is_classifier(config, family, classifier_allowed)
    try:
        model = _read_family({**family.defaults, **config}, family, classifier)
    except InputError as error:
        if family.was_generic or multimodal:  # transformers may have a default or an implementation that megarl lacks
            raise NotOnMegatronError(str(error)) from None
        raise
    return replace(model, multimodal=True, was_generic=False) if multimodal else model


def _read_family(config: Config, family: Family, classifier: bool) -> NativeModel:
    check_implemented(config, family.fixed, family.reads)
    hidden = read_size(config, "hidden_size")
    return NativeModel(
        family=config["model_type"],
        model_class=family.model_class,
        layers=tuple(family.layers(config)),
        hidden=hidden,
        vocab=read_size(config, "vocab_size"),
        tied=bool(config.get("tie_word_embeddings")) and not classifier,
        scalar_head=classifier,
        norm_eps=config.get("rms_norm_eps", 1e-6),
        zero_centred_norms=family.zero_centred_norms,
        embedding_scale=hidden**0.5 if family.scales_embedding else 1.0,
        max_positions=read_size(config, "max_position_embeddings"),
        sliding_window=family.sliding_window(config),
        engines=family.engines,
        was_generic=family.was_generic,
    )


def generic_engine_support(model_type: str) -> EngineSupport:
    """Return how the engines serve a generic model. One of a known family still meets their code for that family."""
    known = FAMILIES[model_type].engines if model_type in FAMILIES else EngineSupport()
    return EngineSupport(own_loaders=("sglang", "vllm"), dp_attention=known.dp_attention, refusal=known.refusal)


def _family(config: Config) -> Family:
    kind = config.get("model_type")
    if kind not in FAMILIES:
        raise NotOnMegatronError(
            f"the architecture `{kind}` is not supported on Megatron, which trains {', '.join(FAMILIES)}"
        )
    return FAMILIES[kind]


def _is_classifier(config: Config, family: Family, allowed: bool) -> bool:
    classes = config.get("architectures") or [family.model_class]
    if family.model_class in classes:
        return False
    if allowed and any(str(name).endswith("ForSequenceClassification") for name in classes):
        return True
    raise InputError(f"config.json describes a {classes[0]}, where a {family.model_class} is needed")
