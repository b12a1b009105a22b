"""The record that each family's file fills in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from megarl.models.architecture import Architecture, EngineSupport
from megarl.models.blocks.base import Layer
from megarl.models.families.settings import Config, optional_window


@dataclass(frozen=True)
class Family:
    """How to read the `config.json` of one `model_type`."""

    model_class: str  # transformers' causal model
    layers: Callable[[Config], Sequence[Layer]]  # it gets the config with `defaults` filled in
    defaults: Config = field(default_factory=dict)  # what transformers assumes for an absent key
    # Settings of this family that its blocks implement for only some values, with those values.
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    sliding_window: Callable[[Config], int | None] = optional_window
    engines: EngineSupport = field(default_factory=EngineSupport)
    # Set it for a family that an earlier release trained on FSDP2 as a generic model. FSDP2 then still does, and its
    # checkpoints resume on either back end. Its canonical tensors must be transformers' parameters in memory.
    was_generic: bool = False
    expert_count_key: str = "num_experts"  # the usual one in this family's configs
    # For `megarl doctor`. It gets the real model and the sizes that the blocks chose for a miniature, and returns the
    # sizes to use.
    miniature: Callable[[Architecture, dict[str, Any]], dict[str, Any]] | None = None
