"""The layouts of a learner's ranks on either back end."""

import functools
import math

from megarl.config.schema import LearnerConfig
from megarl.models.architecture import Architecture
from megarl.models.layout import Layout
from megarl.weights.layouts.megatron import megatron_layouts


def trainer_layouts(model: Architecture, devices: int, config: LearnerConfig) -> list[Layout]:
    """Return each trainer rank's layout. Ranks that hold the same weights share one object."""
    if config.backend == "megatron":
        return megatron_layouts(model, devices, config.parallel)
    shards = fsdp_shards(config, devices)
    return [fsdp_layout(model, index, shards) for index in range(shards)] * (devices // shards)


def fsdp_shards(config: LearnerConfig, devices: int) -> int:
    """Return how many neighbouring ranks shard one copy of the model.

    A frozen model takes the actor's `fsdp_size`, but may have another number of devices.
    """
    return math.gcd(config.fsdp_size or devices, devices)


def fsdp_layout(model: Architecture, index: int, shards: int) -> Layout:
    """Return one FSDP2 shard's layout: transformers' parameters, cut along their first axis as `torch.chunk` does.

    Constants are not cut.
    """
    layout, constants = Layout(model.tensors()), model.constants()
    for name, (whole, length) in _uncut(model).items():
        rows, *others = whole.shapes[name]
        step = -(-length // shards) * (rows // length)
        held = (0, rows) if name in constants else (min(index * step, rows), min((index + 1) * step, rows))
        cut = whole.cropped(name, (held, *((0, size) for size in others)))
        layout.shapes |= cut.shapes
        layout.pieces += cut.pieces
    return layout


@functools.lru_cache(4)
def _uncut(model: Architecture) -> dict[str, tuple[Layout, int]]:
    """Return each whole parameter's layout, and the length of its first axis, which a layout may join with the next."""
    layout, shapes = model.transformers_parameters()
    return {name: (whole, shapes[name][0] if shapes[name] else 1) for name, whole in layout.by_parameter().items()}
