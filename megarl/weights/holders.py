"""The layout of each holder of weights, as a pure function of the architecture, parallel sizes and rank."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from megarl.config.parallel import ParallelConfig
from megarl.weights.architecture import EMBEDDING, FINAL_NORM, HEAD, SCORE, Architecture
from megarl.weights.layout import Layout, Range, part

# Tensors that are not cut. The two layer norms have Transformer Engine's names, as in Megatron's checkpoints.
_MEGATRON_REPLICATED = {
    "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
    "post_attention_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
    "self_attn.q_norm.weight": "self_attention.q_layernorm.weight",
    "self_attn.k_norm.weight": "self_attention.k_layernorm.weight",
    "self_attn.o_proj.bias": "self_attention.linear_proj.bias",
}
_SGLANG_VOCAB_MULTIPLE = 64


class Coordinates(NamedTuple):
    tp: int
    dp: int
    pp: int


def megatron_coordinates(rank: int, devices: int, tp: int, pp: int) -> Coordinates:
    """Megatron's default order: tensor ranks are neighbours, then data ranks, then stages."""
    dp = devices // (tp * pp)
    return Coordinates(rank % tp, rank // tp % dp, rank // (tp * dp))


def megatron_vocab(model: Architecture, tp: int) -> int:
    return _round_up(model.vocab, tp)


def megatron_layouts(model: Architecture, devices: int, parallel: ParallelConfig) -> list[Layout]:
    """One layout for each rank. Data-parallel copies share the object."""
    tp, pp = parallel.tp, parallel.pp
    distinct = {(t, p): megatron_layout(model, parallel, t, p) for t in range(tp) for p in range(pp)}
    places = (megatron_coordinates(rank, devices, tp, pp) for rank in range(devices))
    return [distinct[place.tp, place.pp] for place in places]


def stage_chunks(model: Architecture, parallel: ParallelConfig, stage: int) -> list[range]:
    """The layers of each of a stage's chunks."""
    edges = [0, *itertools.accumulate(parallel.chunks(model.layers))]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)][stage :: parallel.pp]


def megatron_layout(model: Architecture, parallel: ParallelConfig, rank: int, stage: int) -> Layout:
    """`rank` is the tensor-parallel one. A stage's layers are numbered through all of its chunks."""
    tp, pp = parallel.tp, parallel.pp
    layout = Layout(model.tensors())
    vocab_rows = part(megatron_vocab(model, tp), rank, tp)
    if stage == 0:
        layout.add_rows("embedding.word_embeddings.weight", [(EMBEDDING, (0, model.vocab))], vocab_rows)
    for local, layer in enumerate(itertools.chain(*stage_chunks(model, parallel, stage))):
        ours, theirs = f"decoder.layers.{local}.", f"model.layers.{layer}."
        for kind in _qkv_kinds(model):
            # Rows run q..q k v for one KV head, then the next, and are cut evenly with no regard for heads.
            stack = [rows for head in range(model.kv_heads) for rows in _qkv(model, theirs, kind, head, model.kv_heads)]
            window = part(_qkv_rows(model), rank, tp)
            layout.add_rows(f"{ours}self_attention.linear_qkv.{kind}", stack, window)
        layout.add_columns(f"{ours}self_attention.linear_proj.weight", f"{theirs}self_attn.o_proj.weight", rank, tp)
        layout.add_rows(f"{ours}mlp.linear_fc1.weight", _gate_up(model, theirs, rank, tp))
        layout.add_columns(f"{ours}mlp.linear_fc2.weight", f"{theirs}mlp.down_proj.weight", rank, tp)
        for name in _replicated(model):
            layout.add_whole(ours + _MEGATRON_REPLICATED[name], theirs + name)
    if stage == pp - 1:
        layout.add_whole("decoder.final_layernorm.weight", FINAL_NORM)
        if model.scalar_head:
            layout.add_whole("output_layer.weight", SCORE)
        elif not model.tied or pp > 1:  # the last stage keeps a copy of a tied embedding
            layout.add_rows("output_layer.weight", [(EMBEDDING if model.tied else HEAD, (0, model.vocab))], vocab_rows)
    return layout


def megatron_copies(model: Architecture, parallel: ParallelConfig, rank: int, stage: int) -> set[str]:
    """The rank's parameters that an earlier tensor rank or stage has too."""
    ours, first = (megatron_layout(model, parallel, index, stage).by_parameter() for index in (rank, 0))
    copies = {name for name in ours if rank and ours[name].pieces == first[name].pieces}
    return copies | ({"output_layer.weight"} if model.tied else set())


def sglang_layout(model: Architecture, tp: int, rank: int) -> Layout:
    layout = Layout(model.tensors())
    padded = _round_up(model.vocab, _SGLANG_VOCAB_MULTIPLE)
    if padded % tp:
        padded = _round_up(model.vocab, _SGLANG_VOCAB_MULTIPLE * tp)
    for name in (EMBEDDING,) if model.tied else (EMBEDDING, HEAD):
        layout.add_rows(name, [(name, (0, model.vocab))], part(padded, rank, tp))
    for prefix in (f"model.layers.{layer}." for layer in range(model.layers)):
        for kind in _qkv_kinds(model):
            layout.add_rows(f"{prefix}self_attn.qkv_proj.{kind}", _qkv(model, prefix, kind, rank, tp))
        layout.add_rows(f"{prefix}mlp.gate_up_proj.weight", _gate_up(model, prefix, rank, tp))
        for name in ("self_attn.o_proj.weight", "mlp.down_proj.weight"):
            layout.add_columns(prefix + name, prefix + name, rank, tp)
        for name in _replicated(model):
            layout.add_whole(prefix + name, prefix + name)
    layout.add_whole(FINAL_NORM, FINAL_NORM)
    return layout


def whole_layout(model: Architecture, names: Iterable[str] | None = None) -> Layout:
    """Uncut tensors under their own names: a transformers model or, with `names`, one safetensors file."""
    layout = Layout(model.tensors())
    for name in layout.tensors if names is None else names:
        layout.add_whole(name, name)
    return layout


def tp_obstacle(model: Architecture, tp: int, megatron: bool) -> str | None:
    """What in the model cannot be cut `tp` ways, if anything."""
    if model.kv_heads % tp and tp % model.kv_heads:
        return f"{model.kv_heads} key-value heads"
    if model.heads % tp:
        return f"{model.heads} attention heads"
    if model.intermediate % tp:
        return f"MLP width of {model.intermediate}"
    if megatron and _qkv_rows(model) % tp:
        return f"{_qkv_rows(model)} rows of queries, keys and values"
    return None


def _qkv(model: Architecture, prefix: str, kind: str, index: int, parts: int) -> list[tuple[str, Range]]:
    """One of `parts` shares of the query heads, with the KV heads that they attend with."""
    kv_parts = min(parts, model.kv_heads)  # with fewer KV heads than parts, neighbours hold the same one
    queries = part(model.heads * model.head_dim, index, parts)
    keys = part(model.kv_heads * model.head_dim, index * kv_parts // parts, kv_parts)
    return [(f"{prefix}self_attn.{x}_proj.{kind}", rows) for x, rows in (("q", queries), ("k", keys), ("v", keys))]


def _gate_up(model: Architecture, prefix: str, rank: int, tp: int) -> list[tuple[str, Range]]:
    return [(f"{prefix}mlp.{x}_proj.weight", part(model.intermediate, rank, tp)) for x in ("gate", "up")]


def _qkv_kinds(model: Architecture) -> tuple[str, ...]:
    return ("weight", "bias") if model.qkv_bias else ("weight",)


def _qkv_rows(model: Architecture) -> int:
    return (model.heads + 2 * model.kv_heads) * model.head_dim


def _replicated(model: Architecture) -> list[str]:
    return [name for name in model.layer_tensors() if name in _MEGATRON_REPLICATED]


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
