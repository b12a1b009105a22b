"""A Megatron rank's layout, as a pure function of the architecture, parallel sizes and rank.

Parameters have the names that Transformer Engine's layers give them, as in Megatron's checkpoints. Experts are not cut:
they are dealt whole to `ep` neighbouring ranks of a stage, whatever those ranks' tensor and context positions.
"""

import functools
import itertools
from typing import NamedTuple

from megarl.config.parallel import ParallelConfig
from megarl.models.architecture import EMBEDDING, FINAL_NORM, HEAD, SCORE, Architecture, layer_prefix
from megarl.models.blocks.experts import MEGATRON_EXPERTS, MEGATRON_ROUTER_BIAS
from megarl.models.blocks.pieces import LayerPieces, MegatronRank, Share
from megarl.models.layout import Layout, part
from megarl.weights.layouts.cuts import round_up


class Coordinates(NamedTuple):
    """A Megatron rank's position along each kind of parallelism."""

    tp: int = 0
    cp: int = 0
    dp: int = 0
    pp: int = 0
    ep: int = 0


def megatron_coordinates(rank: int, devices: int, parallel: ParallelConfig) -> Coordinates:
    """Return a rank's position. In Megatron's default order TP ranks are neighbours, then come CP, DP and PP."""
    stage, within = divmod(rank, devices // parallel.pp)
    tp, cp = parallel.tp, parallel.cp
    return Coordinates(within % tp, within // tp % cp, within // (tp * cp), stage, within % parallel.ep)


def megatron_vocab(model: Architecture, tp: int) -> int:
    return round_up(model.vocab, tp)


def megatron_layouts(model: Architecture, devices: int, parallel: ParallelConfig) -> list[Layout]:
    """Return each rank's layout. Ranks that hold the same weights share one object."""
    layout = functools.cache(functools.partial(megatron_layout, model, parallel))
    return [layout(megatron_coordinates(rank, devices, parallel)._replace(cp=0, dp=0)) for rank in range(devices)]


def stage_chunks(model: Architecture, parallel: ParallelConfig, stage: int) -> list[range]:
    """Return the layer numbers of each of a pipeline stage's virtual chunks."""
    edges = [0, *itertools.accumulate(parallel.chunks(len(model.layers)))]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)][stage :: parallel.pp]


def megatron_layout(model: Architecture, parallel: ParallelConfig, at: Coordinates, as_stored: bool = False) -> Layout:
    """Return the layout of the rank at `at`. Its layers are numbered from 0, through all of its chunks.

    A rank stacks each layer's experts, for grouped products. `as_stored` keeps them apart, as Megatron's files do.
    """
    layout = Layout(model.tensors())
    vocab_rows = part(megatron_vocab(model, parallel.tp), at.tp, parallel.tp)
    if at.pp == 0:
        layout.add_rows("embedding.word_embeddings.weight", [(EMBEDDING, (0, model.vocab))], vocab_rows)
        for name in model.tower_shapes:
            layout.add_whole(name, name)
    for local, layer in enumerate(itertools.chain(*stage_chunks(model, parallel, at.pp))):
        add_layer(layout, model, parallel, at, layer, f"decoder.layers.{local}.", as_stored)
    if at.pp == parallel.pp - 1:
        layout.add_whole("decoder.final_layernorm.weight", FINAL_NORM)
        if model.scalar_head:
            layout.add_whole("output_layer.weight", SCORE)
        elif not model.tied or parallel.pp > 1:  # the last stage keeps a copy of a tied embedding
            layout.add_rows("output_layer.weight", [(EMBEDDING if model.tied else HEAD, (0, model.vocab))], vocab_rows)
    return layout


def add_layer(
    layout: Layout,
    model: Architecture,
    parallel: ParallelConfig,
    at: Coordinates,
    number: int,
    prefix: str,
    as_stored: bool = False,
) -> None:
    """Add the rank's parameters of the model's layer `number`, with names that begin with `prefix`."""
    pieces = LayerPieces(layout, layer_prefix(number), prefix)
    rank = MegatronRank(tp=Share(at.tp, parallel.tp), ep=Share(at.ep, parallel.ep), as_stored=as_stored)
    for block in model.layers[number]:
        block.add_megatron_pieces(pieces, rank)


def megatron_copies(model: Architecture, parallel: ParallelConfig, at: Coordinates) -> set[str]:
    """Return the rank's parameters that another rank saves. The others are divided as their optimizer state is."""
    ours = megatron_layout(model, parallel, at).by_parameter()
    first = megatron_layout(model, parallel, at._replace(tp=0)).by_parameter()
    copies = {"output_layer.weight"} if model.tied else set()
    if at.tp:
        copies |= {name for name in ours if MEGATRON_EXPERTS not in name and ours[name].pieces == first[name].pieces}
    if at.cp or at.dp:
        copies |= {name for name in ours if name.endswith(MEGATRON_ROUTER_BIAS)}
    return copies
