"""The model families that megarl has blocks for, and reading a `config.json` as one of them.

To add a family, write one file here that defines a `Family`, and add it to `FAMILIES`.
"""

from dataclasses import replace

from megarl.errors import InputError
from megarl.models.architecture import EngineSupport, NativeModel
from megarl.models.families import deepseek_v3, llama, mistral, mixtral, qwen2, qwen3, qwen3_moe, smollm3
from megarl.models.families.family import Family
from megarl.models.families.settings import Config, NotOnMegatronError, check_implemented, fp8_block, read_size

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
}


def read_architecture(config: Config, classifier_allowed: bool = False) -> NativeModel:
    """Interpret a `config.json`. Raises InputError for anything in it that megarl's blocks would not honour."""
    family = _family(config)
    try:
        return _read_family(config, family, classifier_allowed)
    except InputError as error:
        if family.was_generic:  # FSDP2 has always left such a config to transformers
            raise NotOnMegatronError(str(error)) from None
        raise


def _read_family(config: Config, family: Family, classifier_allowed: bool) -> NativeModel:
    fp8_block(config)
    classifier = _is_classifier(config, family, classifier_allowed)
    config = {**family.defaults, **config}
    check_implemented(config, family.fixed)
    return NativeModel(
        family=config["model_type"],
        layers=tuple(family.layers(config)),
        hidden=read_size(config, "hidden_size"),
        vocab=read_size(config, "vocab_size"),
        tied=bool(config.get("tie_word_embeddings")) and not classifier,
        scalar_head=classifier,
        norm_eps=config.get("rms_norm_eps", 1e-6),
        max_positions=read_size(config, "max_position_embeddings"),
        sliding_window=family.sliding_window(config),
        engines=family.engines,
        was_generic=family.was_generic,
    )


def generic_engine_support(model_type: str) -> EngineSupport:
    """Return how the engines serve a generic model. One of a known family still meets their code for that family."""
    known = FAMILIES[model_type].engines if model_type in FAMILIES else EngineSupport()
    return replace(known, uses_engine_loader=True, sglang_settings=())


def _family(config: Config) -> Family:
    kind = config.get("model_type")
    if "vision_config" in config:
        raise InputError(f"`{kind}` is a vision model, and vision models are not offered yet")
    if kind not in FAMILIES:
        raise NotOnMegatronError(
            f"the architecture `{kind}` is not supported on Megatron, which trains {', '.join(FAMILIES)}"
        )
    return FAMILIES[kind]


def _is_classifier(config: Config, family: Family, allowed: bool) -> bool:
    classes = config.get("architectures") or [family.model_class]
    if family.model_class in classes:
        return False
    if allowed and family.model_class.replace("CausalLM", "SequenceClassification") in classes:
        return True
    raise InputError(f"config.json describes a {classes[0]}, where a {family.model_class} is needed")
