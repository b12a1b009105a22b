"""A LoRA adapter that PEFT saved: what it does to each tensor of its base, from its settings and its header alone."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megarl.errors import InputError
from megarl.models.architecture import Architecture
from megarl.models.layout import Shape
from megarl.models.stored_form import StoredForm, names_form
from megarl.weights.files.headers import DTYPES, StoredTensor, read_headers, same_bits

ADAPTER_CONFIG, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."  # what the name of each stored tensor begins with
MERGE_IT = "merge the adapter with PEFT's `merge_and_unload()`, and give the saved model"

# Settings that are honoured, or that matter only while an adapter is made or trained. Any other must be unset.
_KNOWN_SETTINGS = """
    peft_type task_type base_model_name_or_path revision r lora_alpha use_rslora rank_pattern alpha_pattern use_dora
    lora_bias bias modules_to_save ensure_weight_tying fan_in_fan_out target_modules exclude_modules layers_to_transform
    layers_pattern init_lora_weights auto_mapping peft_version inference_mode lora_dropout megatron_core
    qalora_group_size eva_config runtime_config merge_weights
"""
# The others, such as PiSSA and LoftQ, also change the base's weights, and do not save that change.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
# How a stored name ends after its module: the module's tensor that it changes, and the field of `Change` that it fills.
_ENDINGS = {
    "lora_A.weight": ("weight", "down"),
    "lora_B.weight": ("weight", "up"),
    "lora_B.bias": ("bias", "shift"),
    "lora_embedding_A": ("weight", "down"),
    "lora_embedding_B": ("weight", "up"),
    "lora_magnitude_vector": ("weight", "magnitude"),
    "lora_magnitude_vector.weight": ("weight", "magnitude"),
    "base_layer.weight": ("weight", "whole"),
    "base_layer.bias": ("bias", "whole"),
    "modules_to_save.weight": ("weight", "whole"),
    "modules_to_save.bias": ("bias", "whole"),
    "original_module.weight": ("weight", "original"),
    "original_module.bias": ("bias", "original"),
}


@dataclass(frozen=True)
class Change:
    """What an adapter does to one tensor: `whole + scale * (up @ down + shift)`, with rows of length `magnitude`."""

    source: str  # the base's tensor, which counts where the adapter stores no `whole`
    whole: StoredTensor | None = None
    original: StoredTensor | None = None  # what `whole` was copied from, which only a tied partner still uses
    down: StoredTensor | None = None  # A, [rank, in]
    up: StoredTensor | None = None  # B, [out, rank]
    shift: StoredTensor | None = None  # B's bias
    magnitude: StoredTensor | None = None  # DoRA's, [out]
    scale: float = 1.0
    transposed: bool = False  # the tensor is [in, out], as an embedding or GPT-2's linear layers are


class PeftAdapter:
    """An adapter's folder. Its methods raise InputError for anything that merging would not compute as PEFT does."""

    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        self.path, self._settings = path, settings
        self._check_settings()
        if not (path / ADAPTER_FILE).is_file():
            raise InputError(
                f"the adapter has no {ADAPTER_FILE}, and megarl reads no other weights; "
                "save it with PEFT's `save_pretrained(folder, safe_serialization=True)`"
            )
        stored = read_headers([path / ADAPTER_FILE])
        # Its base may be a whole multimodal model, by whose names its tensors and its settings then go.
        self._form = names_form([name.removeprefix(PEFT_PREFIX) for name in stored])
        self._changes = _changes_by_tensor(stored.values(), self._form)
        if not self._changes:
            raise InputError(f"{ADAPTER_FILE} holds no tensors")

    @property
    def base(self) -> str:
        """The base model: a folder, relative to the working directory or else to the adapter, or a hub name."""
        name = str(self._settings["base_model_name_or_path"])
        folders = (Path(name).expanduser(), self.path / name)
        return next((str(folder) for folder in folders if folder.is_dir()), name)

    @property
    def revision(self) -> str | None:
        """The base model's revision on the hub, if the adapter names one."""
        return self._settings.get("revision") or None

    @property
    def classifier(self) -> bool:
        return self._settings.get("task_type") == "SEQ_CLS"

    def config_changes(self, base: Architecture, embedding: str, head: str) -> dict[str, Any]:
        """Return the settings in which the merged model's `config.json` differs from the base's.

        `embedding` and `head` are the names of those two tensors.
        """
        found: dict[str, Any] = {}
        tables = {name: self._changes[name] for name in (embedding, head) if name in self._changes}
        for change in tables.values():
            if change.whole and len(change.whole.shape) == 2 and change.whole.shape[0] != base.vocab:
                found["vocab_size"] = change.whole.shape[0]
        if base.tied and not self.classifier:
            adapted, copied = any(change.down for change in tables.values()), any(map(self._is_copy, tables))
            keeps_tie = self._settings.get("ensure_weight_tying")
            if adapted and keeps_tie:
                raise InputError(f"ensure_weight_tying is not offered with LoRA on the embedding or head; {MERGE_IT}")
            if adapted or (copied and not keeps_tie):  # PEFT then changes one of the pair, and not the other
                found["tie_word_embeddings"] = False
        return found

    def changes(self, base: Architecture, merged: Architecture, embedding: str, head: str) -> dict[str, Change]:
        """Return what the adapter does to each tensor of the merged model. One that is absent is the base's own."""
        changes = dict(self._changes)
        if base.tied:
            changes |= self._tied_pair(merged, embedding, head)
            if head not in merged.tensors():
                del changes[head]
        shapes, base_shapes = merged.full_shapes(), base.full_shapes()
        if unknown := changes.keys() - shapes.keys():
            raise InputError(f"the adapter changes {min(unknown)}, for which its base has no place; {MERGE_IT}")
        for name, shape in shapes.items():
            change = changes.get(name, Change(name))
            if (change.whole.shape if change.whole else base_shapes.get(change.source)) != shape:
                stored = f"as {change.whole.shape}" if change.whole else "nowhere"
                raise InputError(f"the merged model needs {name} of shape {shape}, and the adapter stores it {stored}")
        transposed = {name for name, layer in merged.linear_layers().items() if layer.transposed} | {embedding}
        return {name: self._scaled(name, change, shapes[name], name in transposed) for name, change in changes.items()}

    def _tied_pair(self, merged: Architecture, embedding: str, head: str) -> dict[str, Change]:
        """Return the changes to a tied embedding and head.

        PEFT loads either name into the one table that both share, unless `modules_to_save` gave it a copy.
        """
        pair = {name: self._changes.get(name, Change(name)) for name in (embedding, head)}
        copies = {name for name, change in pair.items() if change.whole and not merged.tied and self._is_copy(name)}
        stored = (change.original if name in copies else change.whole for name, change in pair.items())
        tables = [table for table in stored if table]
        if tables:
            _check_equal(tables[0], tables[-1])
        shared = tables[0] if tables else None
        return {
            name: replace(change, source=embedding, whole=change.whole if name in copies else shared)
            for name, change in pair.items()
        }

    def _is_copy(self, tensor: str) -> bool:
        module = self._form.stored_name(tensor).rpartition(".")[0]
        return any(module.endswith(name) for name in self._settings.get("modules_to_save") or ())

    def _scaled(self, name: str, change: Change, shape: Shape, transposed: bool) -> Change:
        """Return the change with its LoRA scale, after checking that its tensors fit the settings and the base."""
        if not (change.down or change.up or change.shift or change.magnitude):
            return change
        module = self._form.stored_name(name).rpartition(".")[0]
        if not self._is_target(module):
            raise InputError(f"the adapter holds factors for {module}, which its target_modules leave out")
        rank, alpha = self._number(module, "rank_pattern", "r"), self._number(module, "alpha_pattern", "lora_alpha")
        if change.shift:
            expected: dict[str, tuple[float, ...]] = {"shift": shape}
        elif len(shape) == 2:
            outputs, inputs = shape[::-1] if transposed else shape
            expected = {"down": (rank, inputs), "up": (outputs, rank)}
            if self._settings.get("use_dora"):
                expected["magnitude"] = (outputs,)
        else:
            raise InputError(f"LoRA on {module}, which is not a matrix, is not offered; {MERGE_IT}")
        parts = {part: getattr(change, part) for part in ("down", "up", "shift", "magnitude")}
        if (found := {part: tensor.shape for part, tensor in parts.items() if tensor}) != expected:
            raise InputError(
                f"the adapter's tensors for {name} have the shapes {list(found.values())}, "
                f"and its base and {ADAPTER_CONFIG} imply {list(expected.values())}"
            )
        if change.magnitude and change.down and change.down.name.endswith("lora_embedding_A"):
            raise InputError(f"use_dora is not offered on an embedding, here {module}; {MERGE_IT}")
        scale = alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)
        return replace(change, scale=scale, transposed=transposed)

    def _is_target(self, module: str) -> bool:
        targets = self._settings.get("target_modules")
        if not targets or targets == "all-linear":
            return True
        if isinstance(targets, str):
            return _matches(targets, module)
        return any(f".{module}".endswith(f".{target}") for target in targets)

    def _number(self, module: str, pattern_key: str, default_key: str) -> float:
        """Return a module's rank or alpha: that of the first pattern that ends its name, or else the adapter's."""
        patterns = self._settings.get(pattern_key) or {}
        matching = (value for pattern, value in patterns.items() if _matches(rf"(.*\.)?({pattern})", module))
        value = next(matching, self._settings.get(default_key, 8))  # 8 is PEFT's default for both
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise InputError(f"{ADAPTER_CONFIG} needs a positive number for {module}'s {default_key}, not {value!r}")
        return value

    def _check_settings(self) -> None:
        settings = self._settings
        unsupported = [key for key, value in settings.items() if value and key not in _KNOWN_SETTINGS.split()]
        if settings.get("init_lora_weights", True) not in _PLAIN_INITIALISATIONS:
            unsupported.insert(0, "init_lora_weights")
        if settings.get("task_type") not in (None, "CAUSAL_LM", "SEQ_CLS"):
            unsupported.insert(0, "task_type")
        if settings.get("peft_type") != "LORA":
            unsupported.insert(0, "peft_type")
        if unsupported:
            key = unsupported[0]
            raise InputError(f"{ADAPTER_CONFIG} sets {key}={settings.get(key)!r}, which is not offered; {MERGE_IT}")
        if not settings.get("base_model_name_or_path"):
            raise InputError(f"{ADAPTER_CONFIG} names no base; set base_model_name_or_path in it")
        for key, kind in {"rank_pattern": dict, "alpha_pattern": dict, "modules_to_save": list}.items():
            if settings.get(key) and not isinstance(settings[key], kind):
                raise InputError(f"{ADAPTER_CONFIG} needs a {kind.__name__} for {key}, not {settings[key]!r}")


def _changes_by_tensor(tensors: Iterable[StoredTensor], form: StoredForm) -> dict[str, Change]:
    """Sort an adapter's tensors by the canonical tensor that they change."""
    parts: dict[str, dict[str, Any]] = {}
    for stored in tensors:
        if not stored.name.startswith(PEFT_PREFIX) or stored.code not in DTYPES:
            raise InputError(f"{ADAPTER_FILE} holds {stored.name} as {stored.code}, which is not how PEFT saves LoRA")
        name, part = stored.name.removeprefix(PEFT_PREFIX), "whole"
        if ending := next((ending for ending in _ENDINGS if name.endswith(f".{ending}")), None):
            leaf, part = _ENDINGS[ending]
            name = name.removesuffix(ending) + leaf
        _check_equal(parts.setdefault(form.text_name(name), {}).setdefault(part, stored), stored)
    return {name: Change(name, **found) for name, found in parts.items()}


def _check_equal(first: StoredTensor, second: StoredTensor) -> None:
    """Raise InputError if two stored tensors, which PEFT loads into one parameter, differ."""
    if first != second and not same_bits(first, second):
        raise InputError(
            f"{ADAPTER_FILE} stores different values for {first.name} and {second.name}, which are one tensor in its "
            "base; check base_model_name_or_path, and that base's tie_word_embeddings"
        )


def _matches(pattern: str, module: str) -> bool:
    try:
        return re.fullmatch(pattern, module) is not None
    except re.error as error:
        raise InputError(f"{ADAPTER_CONFIG} has the pattern {pattern!r}, which is not valid: {error}") from None
