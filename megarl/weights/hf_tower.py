"""transformers' class for a whole image-text model: its vision tower's tensors, and their names in a folder's files."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from megarl.errors import InputError
from megarl.models.architecture import SCORE, Architecture
from megarl.models.language_model import has_vision_tower, with_changes, without_loading_keys
from megarl.models.vision import SPLICED, TOWER, VisionTower, rope_axes
from megarl.weights.files.headers import StoredTensor
from megarl.weights.files.json_files import read_json
from megarl.weights.hf_model import built_without_memory, quiet, tensors_of

_LANGUAGE_MODELS = ("language_model", "text_model")


class WholeModel(nn.Module):
    """An image-text model whose parameters have their canonical names: a causal model's, and `vision.*`.

    `whole` is transformers' own object. It has the same modules, and is the one to call.
    """

    whole: Any

    def __init__(self, config: Mapping[str, Any], dtype: torch.dtype) -> None:
        """Build it without memory, from a whole `config.json`. Raises InputError."""
        super().__init__()
        settings = copy.deepcopy(without_loading_keys(config))
        try:
            with quiet():
                read = transformers.AutoConfig.for_model(**settings)
            whole = built_without_memory(transformers.AutoModelForImageTextToText, read, dtype)
            (name,) = (name for name in _LANGUAGE_MODELS if hasattr(whole.model, name))
            head = whole.lm_head
        except Exception as error:  # a model's constructor can raise anything
            reason = str(error).strip().partition("\n")[0]
            raise InputError(
                f"transformers {transformers.__version__} has no image-text model for it: {reason}"
            ) from None
        vars(self)["whole"], language_model = whole, whole.model._modules.pop(name)
        vars(whole.model)[name] = language_model  # it still finds it there, but no longer lists its parameters
        self.model: Any = language_model
        self.lm_head: Any = head
        self.vision: Any = whole.model

    @classmethod
    def of(cls, folder: Path, model: Architecture, dtype: torch.dtype) -> "WholeModel":
        return cls(with_changes(read_json(folder / "config.json"), dict(model.config_changes)), dtype)

    @property
    def base_model(self) -> Any:
        return self.model

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def get_output_embeddings(self) -> Any:
        return self.lm_head


def with_tower(model: Architecture, config: Mapping[str, Any], trained: bool) -> Architecture:
    """Return a language model with the vision tower of the whole `config.json` that it is from. Raises InputError."""
    if not has_vision_tower(config):
        raise InputError("the run has images, and its config.json has no vision tower")
    built = WholeModel(with_changes(config, dict(model.config_changes)), torch.float32)
    of_language_model = {name for name, _ in built.named_parameters() if not name.startswith(TOWER)}
    if unknown := model.transformers_parameters().shapes.keys() - model.constants() - of_language_model - {SCORE}:
        raise InputError(f"images are not offered for `{config['model_type']}`: the whole model has no {min(unknown)}")
    listed = (tensor for tensor in tensors_of(built.whole) if tensor.name.startswith("model."))
    whole, family = built.whole.config, SPLICED.get(config["model_type"]) if model.layers_are_exact else None
    vision, frequencies = whole.vision_config, max(layer.attention.rope.width for layer in model.layers) // 2
    tower = VisionTower(
        kind=config["model_type"],
        parameters=tuple(tensor._replace(name=TOWER + tensor.name.removeprefix("model.")) for tensor in listed),
        spliced=family is not None,
        rope_axes=rope_axes(family, whole.text_config.rope_parameters, frequencies) if family else (),
        deepstack=len(getattr(built.vision.visual, "deepstack_visual_indexes", ()))
        if family and family.on_sglang
        else 0,
        width=getattr(vision, "hidden_size", model.hidden),
        depth=getattr(vision, "depth", None) or getattr(vision, "num_hidden_layers", 1),
        patches_per_token=(getattr(vision, "spatial_merge_size", None) or getattr(whole, "scale_factor", 1)) ** 2,
        trained=trained,
    )
    if tower.rope_axes and len(tower.rope_axes) != frequencies:
        raise InputError(f"config.json's mrope_section must add up to {frequencies}, which is half of a head")
    return replace(model, tower=tower)


def stored_tower_names(folder: Path, carried: Mapping[str, StoredTensor]) -> dict[str, str]:
    """Return the name under which a folder stores each canonical tensor of its tower. Raises InputError."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    whole = WholeModel(read_json(folder / "config.json"), torch.float32).whole
    held = whole.state_dict(keep_vars=True)
    renamings = [change for change in get_model_conversion_mapping(whole) if isinstance(change, WeightRenaming)]
    stored = {rename_source_key(name, renamings, [], whole.base_model_prefix, held)[0]: name for name in carried}
    names = {}
    for name, shape, _ in (tensor for tensor in tensors_of(whole) if tensor.name.startswith("model.")):
        if name not in stored:
            raise InputError(f"{folder} lacks the tensor {name} of its vision tower, which the run's images need")
        if (found := carried[stored[name]].shape) != shape:
            raise InputError(f"{folder} stores {stored[name]} as {found}, and its config.json implies {shape}")
        names[TOWER + name.removeprefix("model.")] = stored[name]
    return names
