"""A generic Hugging Face model: one whose layers megarl leaves to transformers. Only FSDP2 trains it."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from megarl.models.architecture import (
    GENERIC_SETTINGS,
    SCORE,
    Architecture,
    LinearLayer,
    TransformersParameters,
)
from megarl.models.blocks.latent_attention import VLLM_REFUSAL
from megarl.models.layout import Layout, Shape
from megarl.models.tensors import GenericTensor


@dataclass(frozen=True, kw_only=True)
class GenericModel(Architecture):
    """A model whose tensors were listed from transformers' own class, by `weights/hf_model.py`.

    Its `layers` are those of a Llama with the same sizes, and serve only for estimates.
    """

    layers_are_exact = False
    converted_by_transformers = True

    parameters: tuple[GenericTensor, ...] = field(hash=False)
    embedding_name: str
    head_name: str
    was_generic: bool = True

    def tensors(self) -> Mapping[str, Shape]:
        return self._tensors

    def full_shapes(self) -> Mapping[str, Shape]:
        return {tensor.name: tensor.shape for tensor in self.parameters} | self.tower_shapes

    def table_names(self) -> tuple[str, str]:
        return self.embedding_name, self.head_name

    def constants(self) -> set[str]:
        return {tensor.name for tensor in self.parameters if tensor.is_constant} | self.tower_constants

    def constant_dtypes(self) -> dict[str, str]:
        kept: dict[str, str] = {tensor.name: tensor.kind for tensor in self.parameters if tensor.keeps_its_type}
        return kept | (self.tower.constant_dtypes if self.tower else {})

    @property
    def has_experts(self) -> bool:
        return any(".experts." in name or ".block_sparse_moe." in name for name in self.tensors())

    def linear_layers(self) -> Mapping[str, LinearLayer]:
        return self._linear_layers

    def transformers_parameters(self) -> TransformersParameters:
        layout = Layout(self.tensors())
        for name in layout.tensors:
            layout.add_whole(name, name)
        return TransformersParameters(layout, dict(self.full_shapes()))

    def products_per_token(self) -> int:
        """Stacked experts are left out, since a token uses few of them."""
        return sum(math.prod(linear.shape) for linear in self._linear_layers.values())

    def with_scalar_head(self) -> Self:
        body = [tensor for tensor in self.parameters if tensor.kind != "head" and tensor.name != SCORE]
        parameters = (*body, GenericTensor(SCORE, (1, self.hidden), "linear"))
        return replace(self, scalar_head=True, tied=False, parameters=parameters)

    def settings_to_digest(self) -> tuple[Any, ...]:
        return GENERIC_SETTINGS

    def engine_refusal(self, engine: str) -> str | None:
        if engine == "vllm" and any(".kv_b_proj." in name for name in self.tensors()):
            return VLLM_REFUSAL
        return super().engine_refusal(engine)

    @functools.cached_property
    def _tensors(self) -> dict[str, Shape]:
        return {tensor.name: tensor.matrix for tensor in self.parameters} | (self.tower.tensors if self.tower else {})

    @functools.cached_property
    def _linear_layers(self) -> dict[str, LinearLayer]:
        return {
            tensor.name: LinearLayer(tensor.shape, transposed=tensor.kind == "transposed")
            for tensor in self.parameters
            if tensor.kind in ("linear", "transposed")
        }
