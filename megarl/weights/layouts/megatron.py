"""A Megatron rank's layout, as a pure function of the architecture, parallel sizes and rank.

Parameters have the names that Transformer Engine's layers give them, as in Megatron's checkpoints. Experts are not cut:
they are dealt whole to `ep` neighbouring ranks of a stage, whatever those ranks' tensor and context positions.
"""

import functools
import itertools
from typing import NamedTuple

from megarl.config.parallel import ParallelConfig
from megarl.models.architecture import EMBEDDING, FINAL_NORM, HEAD, ROUTER_BIAS, SCORE, Architecture, mlp_tensors
from megarl.weights.layout import Layout, part
from megarl.weights.layouts.cuts import add_mlp, heads_error, mlp_error, qkv_kinds, qkv_share, round_up

EXPERT = "mlp.experts.local_experts."  # then the expert's number on its rank
CONSTANT = "mlp.router.expert_bias"

_REPLICATED = {
    "self_attn.q_norm.weight": "self_attention.q_layernorm.weight",
    "self_attn.k_norm.weight": "self_attention.k_layernorm.weight",
    "self_attn.o_proj.bias": "self_attention.linear_proj.bias",
    "self_attn.q_a_proj.weight": "self_attention.linear_q_down_proj.weight",
    "self_attn.q_a_layernorm.weight": "self_attention.linear_q_up_proj.layer_norm_weight",
    "self_attn.kv_a_proj_with_mqa.weight": "self_attention.linear_kv_down_proj.weight",
    "self_attn.kv_a_layernorm.weight": "self_attention.linear_kv_up_proj.layer_norm_weight",
    "mlp.gate.weight": "mlp.router.weight",
    "block_sparse_moe.gate.weight": "mlp.router.weight",
    ROUTER_BIAS: CONSTANT,
}
_LATENT_BY_HEAD = {"q_proj": "linear_q_proj", "q_b_proj": "linear_q_up_proj", "kv_b_proj": "linear_kv_up_proj"}


class Coordinates(NamedTuple):
    tp: int = 0
    cp: int = 0
    dp: int = 0
    pp: int = 0
    ep: int = 0


def megatron_coordinates(rank: int, devices: int, parallel: ParallelConfig) -> Coordinates:
    """Megatron's default order: tensor ranks are neighbours, then context ranks, data ranks and stages."""
    stage, within = divmod(rank, devices // parallel.pp)
    tp, cp = parallel.tp, parallel.cp
    return Coordinates(within % tp, within // tp % cp, within // (tp * cp), stage, within % parallel.ep)


def megatron_vocab(model: Architecture, tp: int) -> int:
    return round_up(model.vocab, tp)


def megatron_layouts(model: Architecture, devices: int, parallel: ParallelConfig) -> list[Layout]:
    """One layout for each rank. Ranks that hold the same share the object."""
    layout = functools.cache(functools.partial(megatron_layout, model, parallel))
    return [layout(megatron_coordinates(rank, devices, parallel)._replace(cp=0, dp=0)) for rank in range(devices)]


def stage_chunks(model: Architecture, parallel: ParallelConfig, stage: int) -> list[range]:
    """The layers of each of a stage's chunks."""
    edges = [0, *itertools.accumulate(parallel.chunks(model.layers))]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)][stage :: parallel.pp]


def megatron_layout(model: Architecture, parallel: ParallelConfig, at: Coordinates) -> Layout:
    """A stage's layers are numbered through all of its chunks."""
    layout = Layout(model.tensors())
    vocab_rows = part(megatron_vocab(model, parallel.tp), at.tp, parallel.tp)
    if at.pp == 0:
        layout.add_rows("embedding.word_embeddings.weight", [(EMBEDDING, (0, model.vocab))], vocab_rows)
    for local, layer in enumerate(itertools.chain(*stage_chunks(model, parallel, at.pp))):
        add_layer(layout, model, parallel, at, layer, f"decoder.layers.{local}.")
    if at.pp == parallel.pp - 1:
        layout.add_whole("decoder.final_layernorm.weight", FINAL_NORM)
        if model.scalar_head:
            layout.add_whole("output_layer.weight", SCORE)
        elif not model.tied or parallel.pp > 1:  # the last stage keeps a copy of a tied embedding
            layout.add_rows("output_layer.weight", [(EMBEDDING if model.tied else HEAD, (0, model.vocab))], vocab_rows)
    return layout


def add_layer(
    layout: Layout, model: Architecture, parallel: ParallelConfig, at: Coordinates, layer: int, ours: str
) -> None:
    theirs, experts, cut = f"model.layers.{layer}.", model.experts_in(layer), (at.tp, parallel.tp)

    def mlp(module: str, tensors: tuple[str, ...], rank: int = 0, tp: int = 1) -> None:
        fused, down = (f"{ours}{module}.linear_fc{i}.weight" for i in (1, 2))
        add_mlp(layout, fused, down, [theirs + name for name in tensors], rank, tp)

    for kind in qkv_kinds(model):
        # Rows run q..q k v for one KV head, then the next, and are cut evenly with no regard for heads.
        stack = [rows for i in range(model.kv_heads) for rows in qkv_share(model, theirs, kind, i, model.kv_heads)]
        layout.add_rows(f"{ours}self_attention.linear_qkv.{kind}", stack, part(_qkv_rows(model), *cut))
    for name, own in _LATENT_BY_HEAD.items() if model.latent else ():
        if (tensor := f"{theirs}self_attn.{name}.weight") in layout.tensors:
            layout.add_share(f"{ours}self_attention.{own}.weight", tensor, *cut)
    layout.add_columns(f"{ours}self_attention.linear_proj.weight", f"{theirs}self_attn.o_proj.weight", *cut)
    if experts is None:
        mlp("mlp", mlp_tensors("mlp"), *cut)
    else:
        for local, expert in enumerate(range(*part(experts.count, at.ep, parallel.ep))):
            mlp(f"{EXPERT}{local}", experts.tensors(expert))
        if experts.shared_width:
            mlp("mlp.shared_experts", mlp_tensors("mlp.shared_experts"), *cut)
    # A norm is folded into the linear layer after it, where there is only one.
    first_norm = "input_layernorm.weight" if model.latent else "self_attention.linear_qkv.layer_norm_weight"
    second_norm = "pre_mlp_layernorm.weight" if experts else "mlp.linear_fc1.layer_norm_weight"
    norms = {"input_layernorm.weight": first_norm, "post_attention_layernorm.weight": second_norm}
    for name, own in (norms | _REPLICATED).items():
        if theirs + name in layout.tensors:
            layout.add_whole(ours + own, theirs + name)


def megatron_copies(model: Architecture, parallel: ParallelConfig, at: Coordinates) -> set[str]:
    """The rank's parameters that another rank saves. The others are divided as their optimizer state is."""
    ours, first = (megatron_layout(model, parallel, own).by_parameter() for own in (at, at._replace(tp=0)))
    copies = {name for name in ours if at.tp and EXPERT not in name and ours[name].pieces == first[name].pieces}
    copies |= {name for name in ours if name.endswith(CONSTANT) and (at.cp or at.dp)}
    return copies | ({"output_layer.weight"} if model.tied else set())


def megatron_tp_error(model: Architecture, tp: int) -> str | None:
    """What in the model cannot be cut `tp` ways, if anything."""
    widths = {"rows of queries, keys and values": _qkv_rows(model)}
    if latent := model.latent:  # Megatron builds these cut, before they are replaced
        widths = {"latent queries": latent.query_rank or 0, "latent keys": latent.kv_rank + latent.rope_dim}
    uneven = (f"{width} {name}" for name, width in widths.items() if width % tp)
    return heads_error(model, tp) or mlp_error(model, tp) or next(uneven, None)


def _qkv_rows(model: Architecture) -> int:
    return (model.heads + 2 * model.kv_heads) * model.head_dim
