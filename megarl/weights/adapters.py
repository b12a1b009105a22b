"""A LoRA adapter as a set of canonical tensors, under PEFT's names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megarl.config.schema import LoraConfig
from megarl.errors import InputError
from megarl.models.architecture import SCORE, Architecture, LinearLayer, TensorSet
from megarl.models.layout import Layout, Shape
from megarl.models.stored_form import StoredForm
from megarl.weights.files.peft_adapter import PEFT_PREFIX
from megarl.weights.layouts.cuts import whole_layout


@dataclass(frozen=True)
class AdapterTensors(TensorSet):
    """The A and B matrices of all of a model's adapted layers."""

    factors: tuple[tuple[str, Shape], ...]

    def tensors(self) -> Mapping[str, Shape]:
        return dict(self.factors)


def factor_names(tensor: str) -> tuple[str, str]:
    """Return PEFT's names for a matrix's two LoRA factors: A, [rank, in], and B, [out, rank]."""
    module = f"{PEFT_PREFIX}{tensor.removesuffix('.weight')}"
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def adapted_tensors(model: Architecture, config: LoraConfig, key: str = "actor.lora") -> dict[str, LinearLayer]:
    """Return the linear layers that get a LoRA adapter. A critic's head always does. Raises InputError."""
    linear, targets = model.linear_layers(), config.targets or [""]
    if config.experts:
        linear = {**linear, **model.expert_matrices()}

    def matches(name: str, target: str) -> bool:
        return f".{name}".endswith(f".{target}.weight") or not target

    if not linear:
        raise InputError(f"{key} finds no linear layer in the model")
    for target in targets:
        if not any(matches(name, target) for name in linear):
            known = ", ".join(sorted({name.split(".")[-2] for name in linear}))
            raise InputError(f"{key}.targets has `{target}`, and the model's linear layers are {known}")
    return {name: layer for name, layer in linear.items() if name == SCORE or any(matches(name, t) for t in targets)}


def adapter_of(model: Architecture, config: LoraConfig) -> AdapterTensors:
    factors: list[tuple[str, Shape]] = []
    for name, layer in adapted_tensors(model, config).items():
        outputs, inputs = layer.shape[::-1] if layer.transposed else layer.shape
        down, up = factor_names(name)
        factors += [(down, (config.rank, inputs)), (up, (outputs, config.rank))]
    return AdapterTensors(tuple(factors))


def adapter_layout(adapter: TensorSet, base: Layout) -> Layout:
    """Return a rank's layout of the adapter: both whole factors of every matrix of which `base` has any part."""
    names = {name for tensor in base.by_tensor for name in factor_names(tensor)}
    return whole_layout(adapter, sorted(names & adapter.tensors().keys()))


def peft_form(model: Architecture, form: StoredForm) -> StoredForm:
    """Return the names by which PEFT knows the layers of a model that is stored in this form."""
    return form.in_memory() if model.multimodal else StoredForm()


def exported_factor_name(name: str, form: StoredForm) -> str:
    """Return what an exported adapter calls one of `factor_names`, given its `peft_form`."""
    return PEFT_PREFIX + form.stored_name(name.removeprefix(PEFT_PREFIX))


def peft_settings(model: Architecture, config: LoraConfig, base: str, form: StoredForm) -> dict[str, Any]:
    """Return the contents of `adapter_config.json`. `form` is the model's `peft_form`."""
    adapted = adapted_tensors(model, config)
    # In full, since PEFT would take `gate_proj` to mean the stacked experts too.
    modules = [form.stored_name(name).removesuffix(".weight") for name in adapted]
    # transformers stacks a layer's experts, and PEFT finds the stack by a name that has no expert's number.
    stacks = [re.sub(r"\.experts\.\d+\.", ".experts.", module) for module in modules]
    return {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if model.scalar_head else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": config.rank,
        "lora_alpha": config.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": any(layer.transposed for layer in adapted.values()),
        "target_modules": list(dict.fromkeys(modules + stacks)),
    }
