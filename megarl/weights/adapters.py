"""A LoRA adapter as a set of canonical tensors, under PEFT's names."""

import functools
from dataclasses import replace
from typing import Any

from megarl.config.schema import LoraConfig
from megarl.errors import InputError
from megarl.models.architecture import SCORE, Architecture, Listed
from megarl.weights.layout import Layout
from megarl.weights.layouts.cuts import whole_layout


def factor_names(tensor: str) -> tuple[str, str]:
    """Of A, [rank, in], and B, [out, rank]."""
    module = f"base_model.model.{tensor.removesuffix('.weight')}"
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def adapted_tensors(model: Architecture, config: LoraConfig, key: str = "actor.lora") -> dict[str, Listed]:
    """The linear layers that get an adapter. A critic's head always does. Raises InputError."""
    linear, targets = _linear_layers(model), config.targets or [""]

    def matches(name: str, target: str) -> bool:
        return f".{name}".endswith(f".{target}.weight") or not target

    if not linear:
        raise InputError(f"{key} finds no linear layer in the model")
    for target in targets:
        if not any(matches(name, target) for name in linear):
            known = ", ".join(sorted({name.split(".")[-2] for name in linear}))
            raise InputError(f"{key}.targets has `{target}`, and the model's linear layers are {known}")
    return {name: own for name, own in linear.items() if name == SCORE or any(matches(name, t) for t in targets)}


def adapter_of(model: Architecture, config: LoraConfig) -> Architecture:
    factors: list[Listed] = []
    for name, (_, shape, kind) in adapted_tensors(model, config).items():
        outputs, inputs = shape[::-1] if kind == "transposed" else shape
        factors += map(Listed, factor_names(name), [(config.rank, inputs), (outputs, config.rank)])
    return replace(model, listed=tuple(factors), experts=None)


def adapter_layout(adapter: Architecture, base: Layout) -> Layout:
    """A rank has the whole adapter of each tensor that it has any of."""
    names = (name for tensor in base.by_tensor for name in factor_names(tensor))
    return whole_layout(adapter, sorted(name for name in names if name in adapter.tensors()))


def peft_settings(model: Architecture, config: LoraConfig, base: str) -> dict[str, Any]:
    """The contents of `adapter_config.json`."""
    adapted = adapted_tensors(model, config)
    return {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if model.scalar_head else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": config.rank,
        "lora_alpha": config.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": any(own.kind == "transposed" for own in adapted.values()),
        # In full, since PEFT would take `gate_proj` to mean the stacked experts too.
        "target_modules": [name.removesuffix(".weight") for name in adapted],
    }


@functools.lru_cache(4)
def _linear_layers(model: Architecture) -> dict[str, Listed]:
    """Routed experts are not among them."""
    if model.listed:
        return {own.name: own for own in model.listed if own.kind in ("linear", "transposed")}
    names = (
        n for n in model.tensors() if n == SCORE or ("_proj" in n and n.endswith("weight") and ".experts." not in n)
    )
    return {name: Listed(name, model.tensors()[name], "linear") for name in names}
