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
    reads: tuple[str, ...] = ()  # settings that `layers` reads or checks itself, and that other families refuse
    sliding_window: Callable[[Config], int | None] = optional_window  # a window that the layers leave out
    zero_centred_norms: bool = False
    scales_embedding: bool = False  # by the square root of the hidden size
    stacks_experts: bool = False  # its files never have a tensor for each expert
    carried: tuple[str, ...] = ()  # how the names begin of stored tensors that are not trained, but are exported
    engines: EngineSupport = field(default_factory=EngineSupport)
    # Set it for a family that an earlier release trained on FSDP2 as a generic model. Those checkpoints then resume on
    # either back end, and FSDP2 still takes any settings that the blocks lack.
    was_generic: bool = False
    expert_count_key: str = "num_experts"  # the usual one in this family's configs
    # For `megarl doctor`. It gets the real model and the sizes that the blocks chose for a miniature, and returns the
    # sizes to use.
    miniature: Callable[[Architecture, dict[str, Any]], dict[str, Any]] | None = None
