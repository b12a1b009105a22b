"""A vision tower: all of an image-text model that is not its language model. transformers' own modules compute it."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from megarl.models.tensors import GenericTensor

TOWER = "vision."  # what its canonical tensors' names begin with. The rest is transformers' name in memory


class TowerFamily(NamedTuple):
    """A family of vision-language models for which megarl itself puts the image features among the embeddings.

    Their sequences can therefore be packed, and trained under Megatron's parallelism.
    """

    rope_sections: tuple[int, int, int] | None = None  # transformers' default, if it has multimodal RoPE
    interleaved: bool = False  # time, height and width take turns among the frequencies, and do not have a run each
    on_sglang: bool = False


_QWEN2 = TowerFamily((16, 24, 24), on_sglang=True)
_QWEN3 = TowerFamily((24, 20, 20), interleaved=True, on_sglang=True)
_QWEN3_5 = TowerFamily((11, 11, 10), interleaved=True, on_sglang=True)
# By the whole model's `model_type`.
SPLICED = {
    "qwen2_5_vl": _QWEN2,
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": _QWEN3,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "idefics3": TowerFamily(),
    "smolvlm": TowerFamily(),
}
SPLICED_NAMES = "Qwen3.5, Qwen3-VL, Qwen2.5-VL and SmolVLM"


@dataclass(frozen=True, kw_only=True)
class VisionTower:
    """A tower's tensors, and how its features enter the language model. Every holder has it whole, except FSDP2."""

    kind: str  # the whole model's `model_type`
    parameters: tuple[GenericTensor, ...] = field(hash=False)
    # If not, transformers' class for the whole model runs each sequence by itself, on FSDP2 or the transformers engine.
    spliced: bool
    rope_axes: tuple[int, ...] = ()  # for each RoPE frequency, whether it follows time (0), height (1) or width (2)
    deepstack: int = 0  # how many of the first layers have further features added to their output
    width: int = 0  # the last three serve for estimates
    depth: int = 0
    patches_per_token: int = 1
    trained: bool = False

    @functools.cached_property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        return {tensor.name: tensor.matrix for tensor in self.parameters}

    @property
    def full_shapes(self) -> dict[str, tuple[int, ...]]:
        return {tensor.name: tensor.shape for tensor in self.parameters}

    @property
    def constants(self) -> set[str]:
        return {tensor.name for tensor in self.parameters if not self.trained or tensor.is_constant}

    @property
    def constant_dtypes(self) -> dict[str, str]:
        return {tensor.name: tensor.kind for tensor in self.parameters if tensor.keeps_its_type}

    @property
    def on_sglang(self) -> bool:
        """Whether SGLang can serve it. Its class for Qwen3-VL with experts always takes three deepstack layers."""
        return self.spliced and SPLICED[self.kind].on_sglang and (self.kind != "qwen3_vl_moe" or self.deepstack == 3)

    def parameter_count(self) -> int:
        return sum(map(math.prod, self.tensors.values()))


def rope_axes(family: TowerFamily, settings: Mapping[str, Any], frequencies: int) -> tuple[int, ...]:
    """Return `VisionTower.rope_axes`, given the language model's RoPE settings."""
    if family.rope_sections is None:
        return ()
    sections = settings.get("mrope_section") or family.rope_sections
    if family.interleaved:
        return tuple(index % 3 if index < 3 * sections[index % 3] else 0 for index in range(frequencies))
    return tuple(axis for axis, size in enumerate(sections) for _ in range(size))
