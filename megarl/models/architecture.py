"""A model as a tuple of layers, and what follows from adding up its blocks.

A model's *canonical tensors* are the names and shapes by which all layouts refer to its weights. For a `NativeModel`
they are those of a text-only model's safetensors files, with a tensor for each expert. For a `GenericModel` they are
transformers' parameters in memory.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, field, fields, replace
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from megarl.config.parallel import EngineParallel
from megarl.models.blocks.base import Block, Layer
from megarl.models.blocks.pieces import LayerPieces
from megarl.models.dtypes import TensorTypes
from megarl.models.layout import Layout, Shape
from megarl.models.vision import VisionTower

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
SCORE = "score.weight"  # a classifier's or critic's head
# What is hashed in the place of the norms' epsilon and the RoPE settings, which a generic model does not have.
GENERIC_SETTINGS = (1e-6, 10000.0, None)

Number = TypeVar("Number", int, float)


def layer_prefix(number: int) -> str:
    """Return what the names of a layer's tensors begin with in a Hugging Face folder."""
    return f"model.layers.{number}."


class LinearLayer(NamedTuple):
    """A matrix that can have a LoRA adapter."""

    shape: Shape
    transposed: bool = False  # it is stored as [in, out], as in GPT-2


class TransformersParameters(NamedTuple):
    """A whole model as transformers holds it in memory."""

    layout: Layout
    shapes: dict[str, Shape]  # of each parameter, with all of its axes. A layout joins all but the last


@dataclass(frozen=True)
class EngineSupport:
    """How SGLang's and vLLM's code for a family differs from their code for Llama."""

    own_loaders: tuple[str, ...] = ()  # engines whose layout is unknown, so a sync gives their loaders whole tensors
    dp_attention: bool = False  # SGLang can run the attention data parallel
    sglang_ties_head: bool = True  # if not, SGLang keeps a copy of a tied embedding as its head
    sglang_divides_embedding: bool = True  # if not, every rank has all of it
    sglang_whole_mlps: bool = False  # SGLang's `moe_dense_tp_size=1` gives every rank the dense MLPs whole
    sglang_ignores_windows: bool = False  # its class for the family has none, so megarl sets them on the layers
    sglang_ignores_rope_parameters: bool = False  # it reads only the older keys, `rope_theta` and `rope_scaling`
    sglang_settings: tuple[tuple[str, Any], ...] = ()  # what SGLang needs in `config.json`, and transformers omits
    derived_sglang_settings: Callable[["Architecture"], dict[str, Any]] | None = None  # more, which depend on the model
    refusal: Callable[["Architecture", str], str | None] | None = None  # from a model and an engine to an error


class TensorSet(ABC):
    """Tensors that a checkpoint or an export can hold: those of a model, or of a LoRA adapter."""

    @abstractmethod
    def tensors(self) -> Mapping[str, Shape]:
        """Return the name and shape of each canonical tensor. A tied head is not a tensor of its own."""

    def constants(self) -> set[str]:
        """Return the tensors that are never trained."""
        return set()

    def constant_dtypes(self) -> dict[str, str]:
        """Return the type of each constant that keeps its own, whatever the type of the weights."""
        return {}

    def types(self, dtype: str) -> TensorTypes:
        """Return the data type of every tensor, when the weights have `dtype`."""
        return TensorTypes(dtype, self.constant_dtypes())

    def parameter_count(self) -> int:
        return sum(map(math.prod, self.tensors().values()))


@dataclass(frozen=True, kw_only=True)
class Architecture(TensorSet):
    """A model's structure and sizes, without its weights. It is a `NativeModel` or a `GenericModel`."""

    # Whether `layers` says exactly what the model computes. If so, Megatron can build it, and packing and the batched
    # KV cache are known to be right for it. If not, `layers` serves only for estimates.
    layers_are_exact: ClassVar[bool]
    # Whether only transformers can convert between the canonical tensors and those in the model's files.
    converted_by_transformers: ClassVar[bool]

    family: str  # its language model's `model_type`
    model_class: str = ""  # transformers' causal model for it
    layers: tuple[Layer, ...] = field(hash=False)  # models are cache keys, and hashing every layer would be slow
    hidden: int
    vocab: int
    tied: bool = False
    scalar_head: bool = False  # it gives one value for each token, as a critic or a reward model does
    max_positions: int = 2048
    sliding_window: int | None = None  # one that the blocks leave out, so sequences longer than it are refused
    multimodal: bool = False  # this is the language model of a larger one, whose other parts are only carried along
    tower: VisionTower | None = None  # those other parts, in a run with images
    engines: EngineSupport = EngineSupport()
    was_generic: bool = False  # checkpoints identify it as they do a generic model; see `Family.was_generic`
    # What `model.override_config` or a PEFT adapter changes in the folder's `config.json`.
    config_changes: tuple[tuple[str, Any], ...] = field(default=(), hash=False)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the cached properties out of a pickle: a large model's table of tensors takes megabytes."""
        return {attribute.name: getattr(self, attribute.name) for attribute in fields(self)}

    @abstractmethod
    def table_names(self) -> tuple[str, str]:
        """Return the names of the embedding and of the vocabulary head, even if they are tied."""

    @abstractmethod
    def linear_layers(self) -> Mapping[str, LinearLayer]:
        """Return the matrices that can have a LoRA adapter, by name."""

    @abstractmethod
    def transformers_parameters(self) -> TransformersParameters:
        """Return where each canonical tensor lies among transformers' parameters."""

    @abstractmethod
    def products_per_token(self) -> int:
        """Return the number of elements of the layers' matrices that one token is multiplied with."""

    @abstractmethod
    def with_scalar_head(self) -> Self:
        """Return the model with a value head in the place of its vocabulary head."""

    @abstractmethod
    def settings_to_digest(self) -> tuple[Any, ...]:
        """Return the settings that change the output but no tensor's shape. Checkpoints store a hash of them."""

    @property
    def language_model(self) -> Self:
        """The model without its vision tower. Folders' names and formats are those of this part."""
        return replace(self, tower=None) if self.tower else self

    @property
    def tower_shapes(self) -> dict[str, Shape]:
        return self.tower.full_shapes if self.tower else {}

    @property
    def tower_constants(self) -> set[str]:
        return self.tower.constants if self.tower else set()

    @property
    def runs_whole(self) -> bool:
        """Whether its images need transformers' class for the whole model, which takes one sequence at a time."""
        return self.tower is not None and not self.tower.spliced

    def expert_matrices(self) -> Mapping[str, LinearLayer]:
        """Return the routed experts' matrices that can have a LoRA adapter, by name."""
        return {}

    @property
    def has_experts(self) -> bool:
        """Whether the model has routed experts, even if `layers` does not describe them."""
        return bool(self.expert_layers)

    def full_shapes(self) -> Mapping[str, Shape]:
        """Return each canonical tensor's shape with all of its axes. Layouts, and `tensors`, allow only two."""
        return self.tensors()

    @property
    def context(self) -> int:
        """The length of the longest sequence that megarl computes rightly."""
        return min(self.max_positions, self.sliding_window or self.max_positions)

    @functools.cached_property
    def layer_counts(self) -> Counter[Layer]:
        """Each distinct layer, with the number of times that it occurs."""
        return Counter(self.layers)

    @functools.cached_property
    def first_alike(self) -> tuple[int, ...]:
        """For each layer, the number of the first layer that equals it. Estimates are made once for all such."""
        first: dict[Layer, int] = {}
        return tuple(first.setdefault(layer, number) for number, layer in enumerate(self.layers))

    @functools.cached_property
    def blocks(self) -> tuple[Block, ...]:
        """The distinct blocks, in the order in which they first occur."""
        return tuple(dict.fromkeys(block for layer in self.layer_counts for block in layer))

    @functools.cached_property
    def expert_layers(self) -> tuple[int, ...]:
        """The numbers of the layers that route tokens to experts."""
        return tuple(number for number, layer in enumerate(self.layers) if layer.mlp.expert_count)

    @functools.cached_property
    def expert_count(self) -> int:
        """The number of experts in a layer that has them, or 0 in a dense model."""
        return max(layer.mlp.expert_count for layer in self.layer_counts)

    @functools.cached_property
    def experts_per_token(self) -> int:
        """The number of experts that a token is routed to in a layer that has them, or 0 in a dense model."""
        return max(layer.mlp.experts_per_token for layer in self.layer_counts)

    @functools.cached_property
    def heads(self) -> int:
        """The most attention heads that any layer has."""
        return max(layer.attention.heads for layer in self.layer_counts)

    def sum_over_layers(self, measure: Callable[[Layer], Number]) -> Number:
        return sum(count * measure(layer) for layer, count in self.layer_counts.items())

    def cached_elements(self, tp: int = 1) -> int:
        """Return the elements of KV cache for each token, on one of SGLang's or vLLM's `tp` attention ranks."""
        return self.sum_over_layers(lambda layer: layer.attention.cached_elements(tp))

    def state_bytes(self, tp: int, itemsize: int) -> int:
        """Return the bytes of recurrent state for each sequence, on one of an engine's `tp` attention ranks."""
        return self.sum_over_layers(lambda layer: layer.attention.state_bytes(tp, itemsize))

    def megatron_tp_error(self, tp: int) -> str | None:
        """Name the size that Megatron cannot divide among `tp` ranks, if there is one."""
        errors = [block.tp_error(tp) for block in self.blocks]
        errors += [block.megatron_tp_error(tp) for block in self.blocks]
        return next(filter(None, errors), None)

    def megatron_cp_error(self, tp: int, cp: int) -> str | None:
        """Name the size that Megatron cannot divide among `cp` context-parallel ranks, if there is one."""
        return next(filter(None, (block.megatron_cp_error(tp, cp) for block in self.blocks)), None)

    def engine_tp_error(self, parallel: EngineParallel) -> str | None:
        """Name the size that an engine cannot divide among the ranks of one replica, if there is one."""
        errors = [block.engine_tp_error(parallel) for block in self.blocks]
        errors += [layer.attention.tp_error(max(parallel.tp // parallel.dp, 1)) for layer in self.layer_counts]
        if self.layers_are_exact:
            errors += [layer.mlp.tp_error(parallel.tp) for layer in self.layer_counts]
        return next(filter(None, errors), None)

    def engine_refusal(self, engine: str) -> str | None:
        """Return the error message if this engine cannot serve the model."""
        errors = [block.engine_refusal(engine) for block in self.blocks]
        if self.tower and not (engine == "sglang" and self.tower.on_sglang):
            others = "sglang or transformers" if self.tower.on_sglang else "transformers"
            errors.insert(
                0, f"rollout.engine={engine} is not offered for images with `{self.tower.kind}`; use {others}"
            )
        if self.engines.refusal:
            errors.append(self.engines.refusal(self, engine))
        return next(filter(None, errors), None)

    def sglang_settings(self) -> dict[str, Any]:
        """Return the `config.json` settings that SGLang must be given to compute the model as the trainer does."""
        settings = dict(self.engines.sglang_settings)
        if self.engines.derived_sglang_settings:
            settings |= self.engines.derived_sglang_settings(self)
        for block in self.blocks:
            settings |= block.sglang_settings()
        return settings


@dataclass(frozen=True, kw_only=True)
class NativeModel(Architecture):
    """A model that is made of megarl's blocks. Megatron and FSDP2 can both train it."""

    layers_are_exact = True
    converted_by_transformers = False

    norm_eps: float = 1e-6
    zero_centred_norms: bool = False  # a norm multiplies by 1 + its weight
    embedding_scale: float = 1.0

    def tensors(self) -> Mapping[str, Shape]:
        return self._tensors

    def table_names(self) -> tuple[str, str]:
        return EMBEDDING, HEAD

    def constants(self) -> set[str]:
        return self._in_all_layers(lambda block: block.constants()) | self.tower_constants

    def constant_dtypes(self) -> dict[str, str]:
        of_blocks = dict.fromkeys(self._in_all_layers(lambda block: block.constants()), "float32")
        return of_blocks | (self.tower.constant_dtypes if self.tower else {})

    def linear_layers(self) -> Mapping[str, LinearLayer]:
        return _linear_layers(self)

    def expert_matrices(self) -> Mapping[str, LinearLayer]:
        return _expert_matrices(self)

    def transformers_parameters(self) -> TransformersParameters:
        layout = Layout(self.tensors())
        layout.add_whole(EMBEDDING, EMBEDDING)
        numbered = [
            (layer, LayerPieces(layout, layer_prefix(n), layer_prefix(n))) for n, layer in enumerate(self.layers)
        ]
        for layer, pieces in numbered:
            parameters = {name: block.transformers_name(name) for block in layer for name in block.tensors()}
            for name in layer.tensors():
                if parameter := parameters[name]:
                    pieces.add_whole(parameter, name)
        for name in (FINAL_NORM, HEAD, SCORE, *self.tower_shapes):
            if name in layout.tensors:
                layout.add_whole(name, name)
        for layer, pieces in numbered:
            for block in layer:
                block.add_fused_transformers_pieces(pieces)
        return TransformersParameters(layout, layout.shapes | self._shapes_with_three_axes())

    def full_shapes(self) -> Mapping[str, Shape]:
        with_three_axes = self._shapes_with_three_axes()
        return {name: with_three_axes.get(name, shape) for name, shape in self.tensors().items()}

    def products_per_token(self) -> int:
        return self._products_per_token

    def with_scalar_head(self) -> Self:
        return replace(self, scalar_head=True, tied=False)

    def settings_to_digest(self) -> tuple[Any, ...]:
        if self.was_generic:
            return GENERIC_SETTINGS
        rope = self.layers[0].attention.rope
        return self.norm_eps, rope.theta, rope.scaling and astuple(rope.scaling)

    @functools.cached_property
    def _tensors(self) -> dict[str, Shape]:
        return _tensors(self)

    @functools.cached_property
    def _products_per_token(self) -> int:
        return self.sum_over_layers(lambda layer: sum(block.products_per_token() for block in layer))

    def _shapes_with_three_axes(self) -> dict[str, Shape]:
        return self.tower_shapes | {
            layer_prefix(number) + name: shape
            for number, layer in enumerate(self.layers)
            for block in layer
            for name, shape in block.transformers_shapes().items()
        }

    def _in_all_layers(self, names_in: Callable[[Block], set[str]]) -> set[str]:
        """Return the full names of the tensors that `names_in` picks from each block."""
        return {
            layer_prefix(number) + name
            for number, layer in enumerate(self.layers)
            for block in layer
            for name in names_in(block)
        }


# Equal models share these tables, since `with_scalar_head` makes a new model on every call.
@functools.lru_cache(16)
def _tensors(model: NativeModel) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {EMBEDDING: (model.vocab, model.hidden)}
    for number, layer in enumerate(model.layers):
        shapes |= {layer_prefix(number) + name: shape for name, shape in layer.tensors().items()}
    shapes[FINAL_NORM] = (model.hidden,)
    if model.scalar_head:
        shapes[SCORE] = (1, model.hidden)
    elif not model.tied:
        shapes[HEAD] = (model.vocab, model.hidden)
    return shapes | (model.tower.tensors if model.tower else {})


@functools.lru_cache(4)
def _linear_layers(model: NativeModel) -> dict[str, LinearLayer]:
    names = model._in_all_layers(lambda block: block.linear_layers()) | {SCORE}
    return {name: LinearLayer(shape) for name, shape in model.tensors().items() if name in names}


@functools.lru_cache(4)
def _expert_matrices(model: NativeModel) -> dict[str, LinearLayer]:
    names = model._in_all_layers(lambda block: block.expert_matrices())
    return {name: LinearLayer(shape) for name, shape in model.tensors().items() if name in names}
