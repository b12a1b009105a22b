"""The layouts of the engines' ranks. A parameter that stacks experts counts as a matrix with all of their rows."""

import math
import re
from collections.abc import Callable

from megarl.config.parallel import EngineParallel
from megarl.models.architecture import EMBEDDING, FINAL_NORM, HEAD, Architecture, layer_prefix
from megarl.models.blocks.pieces import EngineRank, LayerPieces, Share
from megarl.models.layout import Layout, Piece
from megarl.models.vision import TOWER
from megarl.weights.layouts.cuts import round_up, whole_layout

EngineLayout = Callable[[Architecture, EngineParallel, int], Layout]  # gives the layout of one rank of a replica

_VOCAB_MULTIPLE = 64  # the engines pad a vocabulary to a multiple of this
_TOWER_MLP_MULTIPLE = 8


def sglang_layout(model: Architecture, parallel: EngineParallel, rank: int) -> Layout:
    support = model.engines
    if "sglang" in support.own_loaders:
        return whole_layout(model)
    at = sglang_rank(parallel, rank)
    layout = _fused_layout(model, at, support.sglang_ties_head or bool(model.tower), support.sglang_divides_embedding)
    _add_sglang_tower(layout, model)
    return layout


def vllm_layout(model: Architecture, parallel: EngineParallel, rank: int) -> Layout:
    if "vllm" in model.engines.own_loaders:
        return whole_layout(model)
    return _fused_layout(model, _engine_rank(parallel, rank, "experts.routed_experts"))


def transformers_layout(model: Architecture, parallel: EngineParallel, rank: int) -> Layout:
    """The transformers engine is not parallel, so its one rank has the whole model."""
    return model.transformers_parameters().layout


ENGINE_LAYOUTS: dict[str, EngineLayout] = {
    "sglang": sglang_layout,
    "vllm": vllm_layout,
    "transformers": transformers_layout,
}


def sglang_rank(parallel: EngineParallel, rank: int) -> EngineRank:
    return _engine_rank(parallel, rank, "experts")


def _engine_rank(parallel: EngineParallel, rank: int, experts_module: str) -> EngineRank:
    attention_ranks, expert_ranks = parallel.tp // parallel.dp, parallel.tp // parallel.ep
    attention, whole_replica = Share(rank % attention_ranks, attention_ranks), Share(rank, parallel.tp)
    return EngineRank(
        attention=attention,
        whole_replica=whole_replica,
        mlp=Share() if parallel.whole_mlps else whole_replica,
        head=attention if parallel.dp_head else whole_replica,
        experts=Share(rank // expert_ranks, parallel.ep),
        expert_width=Share(rank % expert_ranks, expert_ranks),
        experts_module=experts_module,
    )


def _fused_layout(
    model: Architecture, rank: EngineRank, ties_head: bool = True, divides_embedding: bool = True
) -> Layout:
    """Return the layout that SGLang and vLLM share. The embedding is divided as attention is."""
    layout = Layout(model.tensors())
    if divides_embedding:
        _add_vocabulary(layout, EMBEDDING, EMBEDDING, rank.attention)
    else:
        layout.add_whole(EMBEDDING, EMBEDDING)
    if not (model.tied and ties_head):
        _add_vocabulary(layout, HEAD, EMBEDDING if model.tied else HEAD, rank.head)
    for number, layer in enumerate(model.layers):
        pieces = LayerPieces(layout, layer_prefix(number), layer_prefix(number))
        for block in layer:
            block.add_engine_pieces(pieces, rank)
    layout.add_whole(FINAL_NORM, FINAL_NORM)
    return layout


def _add_sglang_tower(layout: Layout, model: Architecture) -> None:
    """Add a Qwen model's vision tower. Every rank has all of it, and encodes some of a batch's images."""
    for tensor in model.tower_shapes:
        parameter, shape = tensor.removeprefix(TOWER).replace(".attn.qkv.", ".attn.qkv_proj."), layout.tensors[tensor]
        if ".pos_embed." in tensor:
            _add_vocabulary(layout, parameter, tensor, Share())
        elif half := re.search(r"\.(gate|up)_proj\.", tensor):  # Qwen2.5-VL's MLP, whose width SGLang pads
            parameter, width = parameter.replace(half[0], ".gate_up_proj."), round_up(shape[0], _TOWER_MLP_MULTIPLE)
            layout.shapes[parameter] = (2 * width, *shape[1:])
            origin = (width if half[1] == "up" else 0, *(0 for _ in shape[1:]))
            layout.pieces.append(Piece(parameter, origin, tensor, tuple((0, size) for size in shape)))
        else:
            layout.add_whole(parameter, tensor)
            if tensor.endswith(".down_proj.weight"):
                layout.shapes[parameter] = (shape[0], round_up(shape[1], _TOWER_MLP_MULTIPLE))


def unpadded_vocab_multiple(ranks: int) -> int:
    """Return the number that must divide a vocabulary for an engine to split it over `ranks` without padding."""
    return math.lcm(_VOCAB_MULTIPLE, ranks)


def _add_vocabulary(layout: Layout, parameter: str, tensor: str, share: Share) -> None:
    vocab = layout.tensors[tensor][0]
    padded = round_up(vocab, _VOCAB_MULTIPLE)
    if padded % share.parts:
        padded = round_up(vocab, _VOCAB_MULTIPLE * share.parts)
    layout.add_rows(parameter, [(tensor, (0, vocab))], share.of(padded))
