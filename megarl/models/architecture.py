"""A model's sizes and settings, and the canonical tensors that they imply."""

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

Shape = tuple[int, ...]

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
SCORE = "score.weight"  # a classifier's or critic's head
ROUTER_BIAS = "mlp.gate.e_score_correction_bias"  # in fp32 whatever the weights' type, and never trained
_CONSTANT_BYTES = {"float32": 4, "int32": 4, "int64": 8}


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    original_max_position_embeddings: int
    beta_fast: float
    beta_slow: float
    truncate: bool
    amplitude: float  # of the rotated parts of queries and keys
    sharpness: float  # multiplies the attention scores


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int  # for each token
    width: int
    normalised: bool  # the chosen experts' weights add up to `scale`
    block: str = "mlp"  # the layer's module that holds them
    matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    dense_layers: int = 0  # the first ones, which have a plain MLP
    shared_width: int = 0  # of the expert that every token passes through
    # DeepSeek's routing: sigmoid scores, with a bias and a choice of groups that only decide which experts are used.
    sigmoid: bool = False
    groups: int = 1
    chosen_groups: int = 1
    scale: float = 1.0
    bias_words: int = 1  # see `Architecture.in_words`

    def tensors(self, expert: int) -> tuple[str, ...]:
        """Its gate, up and down matrices."""
        return tuple(f"{self.block}.experts.{expert}.{matrix}.weight" for matrix in self.matrices)


@dataclass(frozen=True)
class Latent:
    """Attention whose keys and values, and perhaps queries, are expanded from a narrow vector."""

    query_rank: int | None
    kv_rank: int
    rope_dim: int  # the last part of each head, which alone is rotated
    value_dim: int


class Listed(NamedTuple):
    """A tensor of a model that is outside the weight map, as transformers holds it in memory."""

    name: str
    shape: Shape
    # `transposed` is a linear layer stored as [in, out]. Buffers are constant, and most keep a type of their own.
    kind: Literal["linear", "transposed", "other", "head", "buffer", "float32", "int32", "int64"] = "other"

    @property
    def constant(self) -> bool:
        return self.kind == "buffer" or self.kind in _CONSTANT_BYTES

    @property
    def matrix(self) -> Shape:
        """Its shape in layouts, which join all axes but the last."""
        return (math.prod(self.shape[:-1]), self.shape[-1]) if len(self.shape) > 1 else self.shape or (1,)

    def in_words(self, itemsize: int) -> "Listed":
        if self.kind not in _CONSTANT_BYTES:
            return self
        *rows, columns = self.matrix
        return self._replace(shape=(*rows, columns * _CONSTANT_BYTES[self.kind] // itemsize))


@dataclass(frozen=True)
class Architecture:
    family: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int  # of queries and keys
    intermediate: int
    vocab: int
    tied: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    scalar_head: bool = False
    norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: Llama3Scaling | YarnScaling | None = None
    max_positions: int = 2048
    sliding_window: int | None = None  # sequences that fit inside it see full attention; longer ones are refused
    experts: Experts | None = None
    latent: Latent | None = None
    listed: tuple[Listed, ...] = ()  # if any, they are the canonical tensors, and the sizes above serve estimates only
    config_changes: tuple[tuple[str, int | bool], ...] = ()  # an adapter's, to the `config.json` of its base

    @property
    def context(self) -> int:
        """The longest sequence that megarl computes rightly."""
        return min(self.max_positions, self.sliding_window or self.max_positions)

    @property
    def value_dim(self) -> int:
        return self.latent.value_dim if self.latent else self.head_dim

    @property
    def expert_layers(self) -> range:
        return range(self.experts.dense_layers if self.experts else self.layers, self.layers)

    def experts_in(self, layer: int) -> Experts | None:
        return self.experts if layer in self.expert_layers else None

    def cached_elements(self, tp: int = 1) -> int:
        """What one of `tp` attention ranks of an engine keeps for each token."""
        if self.latent:
            return self.layers * (self.latent.kv_rank + self.latent.rope_dim)
        return self.layers * 2 * max(self.kv_heads // tp, 1) * self.head_dim

    def layer_tensors(self, layer: int) -> dict[str, Shape]:
        """Named as they are after `model.layers.N.`."""
        shapes: dict[str, Shape] = {
            "input_layernorm.weight": (self.hidden,),
            "self_attn.o_proj.weight": (self.hidden, self.heads * self.value_dim),
            "post_attention_layernorm.weight": (self.hidden,),
        }
        experts = self.experts_in(layer)
        shapes |= self._expert_tensors(experts) if experts else self._mlp(mlp_tensors("mlp"), self.intermediate)
        attention = self._latent_tensors(self.latent) if self.latent else self._attention_tensors()
        return shapes | {f"self_attn.{name}": shape for name, shape in attention.items()}

    def tensors(self) -> Mapping[str, Shape]:
        """Names and shapes as in the model's safetensors files. A tied head is not a tensor of its own."""
        return _tensors(self)

    def constants(self) -> set[str]:
        """The tensors that are never trained."""
        if self.listed:
            return {own.name for own in self.listed if own.constant}
        return {name for name in self.tensors() if name.endswith(ROUTER_BIAS)}

    def blocks(self) -> list[list[str]]:
        """The tensors, in groups that must be converted together. Only listed ones are converted, by layer."""
        groups: dict[str, list[str]] = {}
        for name in self.tensors():
            layer = re.match(r".*?\.\d+\.", name) if self.listed else None
            groups.setdefault(layer[0] if layer else name, []).append(name)
        return list(groups.values())

    def parameter_count(self) -> int:
        return sum(map(math.prod, self.tensors().values()))

    def products_per_token(self) -> int:
        """The elements of the layers' matrices that a token is multiplied with."""
        return _products_per_token(self)

    def with_scalar_head(self) -> "Architecture":
        body = [own for own in self.listed if own.kind != "head" and own.name != SCORE]
        listed = (*body, Listed(SCORE, (1, self.hidden), "linear")) if body else ()
        return replace(self, scalar_head=True, tied=False, listed=listed)

    def in_words(self, itemsize: int) -> "Architecture":
        """As it lies in buckets whose elements have this size. An fp32 value fills several, and so keeps its bits."""
        if self.listed:
            return replace(self, listed=tuple(own.in_words(itemsize) for own in self.listed))
        return replace(self, experts=replace(self.experts, bias_words=4 // itemsize)) if self.experts else self

    def _mlp(self, names: tuple[str, ...], width: int) -> dict[str, Shape]:
        return dict(zip(names, [(width, self.hidden), (width, self.hidden), (self.hidden, width)], strict=True))

    def _expert_tensors(self, experts: Experts) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {f"{experts.block}.gate.weight": (experts.count, self.hidden)}
        if experts.sigmoid:
            shapes[ROUTER_BIAS] = (experts.count * experts.bias_words,)
        if experts.shared_width:
            shapes |= self._mlp(mlp_tensors("mlp.shared_experts"), experts.shared_width)
        for expert in range(experts.count):
            shapes |= self._mlp(experts.tensors(expert), experts.width)
        return shapes

    def _attention_tensors(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for part, heads in (("q", self.heads), ("k", self.kv_heads), ("v", self.kv_heads)):
            shapes[f"{part}_proj.weight"] = (heads * self.head_dim, self.hidden)
            if self.qkv_bias:
                shapes[f"{part}_proj.bias"] = (heads * self.head_dim,)
        if self.output_bias:
            shapes["o_proj.bias"] = (self.hidden,)
        if self.qk_norm:
            shapes["q_norm.weight"] = shapes["k_norm.weight"] = (self.head_dim,)
        return shapes

    def _latent_tensors(self, latent: Latent) -> dict[str, Shape]:
        queries, rank = self.heads * self.head_dim, latent.query_rank
        shapes: dict[str, Shape] = {
            "kv_a_proj_with_mqa.weight": (latent.kv_rank + latent.rope_dim, self.hidden),
            "kv_a_layernorm.weight": (latent.kv_rank,),
            "kv_b_proj.weight": (self.heads * (self.head_dim - latent.rope_dim + latent.value_dim), latent.kv_rank),
        }
        if rank is None:
            return shapes | {"q_proj.weight": (queries, self.hidden)}
        return shapes | {
            "q_a_proj.weight": (rank, self.hidden),
            "q_a_layernorm.weight": (rank,),
            "q_b_proj.weight": (queries, rank),
        }


def mlp_tensors(module: str) -> tuple[str, ...]:
    return tuple(f"{module}.{matrix}_proj.weight" for matrix in ("gate", "up", "down"))


@functools.lru_cache(16)
def _tensors(model: Architecture) -> dict[str, Shape]:
    if model.listed:
        return {own.name: own.matrix for own in model.listed}
    shapes: dict[str, Shape] = {EMBEDDING: (model.vocab, model.hidden)}
    for layer in range(model.layers):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in model.layer_tensors(layer).items()}
    shapes[FINAL_NORM] = (model.hidden,)
    if model.scalar_head:
        shapes[SCORE] = (1, model.hidden)
    elif not model.tied:
        shapes[HEAD] = (model.vocab, model.hidden)
    return shapes


@functools.lru_cache(16)
def _products_per_token(model: Architecture) -> int:
    if model.listed:  # of stacked experts, few are used, and they are left out
        return sum(math.prod(own.shape) for own in model.listed if own.kind in ("linear", "transposed"))
    in_layers = (shape for name, shape in model.tensors().items() if name.startswith("model.layers."))
    unused = (model.experts.count - model.experts.chosen) * 3 * model.experts.width if model.experts else 0
    return sum(math.prod(s) for s in in_layers if len(s) == 2) - len(model.expert_layers) * unused * model.hidden
