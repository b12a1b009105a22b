"""The layouts of the engines' ranks. A parameter that stacks experts counts as a matrix with all of their rows."""

from collections.abc import Callable

from megarl.config.parallel import EngineParallel
from megarl.models.architecture import EMBEDDING, FINAL_NORM, HEAD, ROUTER_BIAS, Architecture, Experts, mlp_tensors
from megarl.weights.layout import Layout, part
from megarl.weights.layouts.cuts import add_mlp, qkv_kinds, qkv_share, round_up, whole_layout

EngineLayout = Callable[[Architecture, EngineParallel, int], Layout]  # of one rank of a replica

_VOCAB_MULTIPLE = 64
_REPLICATED = (
    *("input_layernorm.weight", "post_attention_layernorm.weight", "self_attn.o_proj.bias"),
    *(f"self_attn.{name}.weight" for name in ("q_norm", "k_norm", "q_a_layernorm", "kv_a_layernorm")),
    *("mlp.gate.weight", "block_sparse_moe.gate.weight", ROUTER_BIAS),
)


def sglang_layout(model: Architecture, parallel: EngineParallel, rank: int) -> Layout:
    untied = bool(model.experts and not model.latent)  # SGLang's Qwen3-MoE and Mixtral never tie
    return _fused_layout(model, parallel, rank, "experts", untied)


def vllm_layout(model: Architecture, parallel: EngineParallel, rank: int) -> Layout:
    return _fused_layout(model, parallel, rank, "experts.routed_experts", untied=False)


def _fused_layout(model: Architecture, parallel: EngineParallel, rank: int, stack: str, untied: bool) -> Layout:
    """Attention and the embedding are cut among `tp / dp` neighbours, and each expert among `tp / ep`.

    Tensors outside the weight map reach every rank whole, for the engine's own loader.
    """
    if model.listed:
        return whole_layout(model)
    layout, tp = Layout(model.tensors()), parallel.tp
    attention = rank % (tp // parallel.dp), tp // parallel.dp
    _add_vocabulary(layout, EMBEDDING, EMBEDDING, *attention)
    if untied or not model.tied:
        _add_vocabulary(layout, HEAD, EMBEDDING if model.tied else HEAD, rank, tp)
    for layer in range(model.layers):
        prefix, experts = f"model.layers.{layer}.", model.experts_in(layer)
        _add_attention(layout, model, prefix, *attention)
        if experts:
            names = (f"{prefix}{experts.block}.{stack}.{name}_weight" for name in ("w13", "w2"))
            _add_experts(layout, prefix, experts, parallel, rank, *names)
        if experts is None or experts.shared_width:
            module = prefix + ("mlp.shared_experts" if experts else "mlp")
            tensors = mlp_tensors(module)
            add_mlp(layout, f"{module}.gate_up_proj.weight", tensors[2], tensors, rank, tp)
        for name in (prefix + name for name in _REPLICATED):
            if name in layout.tensors:
                layout.add_whole(name, name)
    layout.add_whole(FINAL_NORM, FINAL_NORM)
    return layout


def transformers_layout(model: Architecture, parallel: EngineParallel, rank: int) -> Layout:
    """In memory, transformers stacks a layer's experts, and calls their module `mlp` in every family."""
    if model.listed:
        return whole_layout(model)
    layout = Layout(model.tensors())
    for name in layout.tensors:
        if ".experts." not in name:
            layout.add_whole(name.replace("block_sparse_moe", "mlp"), name)
    for prefix in (f"model.layers.{layer}." for layer in model.expert_layers):
        assert model.experts is not None
        names = (f"{prefix}mlp.experts.{name}_proj" for name in ("gate_up", "down"))
        _add_experts(layout, prefix, model.experts, parallel, rank, *names)
    return layout


ENGINE_LAYOUTS: dict[str, EngineLayout] = {
    "sglang": sglang_layout,
    "vllm": vllm_layout,
    "transformers": transformers_layout,
}


def _add_vocabulary(layout: Layout, parameter: str, tensor: str, rank: int, tp: int) -> None:
    vocab = layout.tensors[tensor][0]
    padded = round_up(vocab, _VOCAB_MULTIPLE * (tp if round_up(vocab, _VOCAB_MULTIPLE) % tp else 1))
    layout.add_rows(parameter, [(tensor, (0, vocab))], part(padded, rank, tp))


def _add_attention(layout: Layout, model: Architecture, prefix: str, rank: int, tp: int) -> None:
    def weight(name: str) -> str:
        return f"{prefix}self_attn.{name}.weight"

    for kind in qkv_kinds(model):
        layout.add_rows(f"{prefix}self_attn.qkv_proj.{kind}", qkv_share(model, prefix, kind, rank, tp))
    layout.add_columns(weight("o_proj"), weight("o_proj"), rank, tp)
    if model.latent:
        narrowed = model.latent.query_rank is not None
        downward = [weight("q_a_proj")] * narrowed + [weight("kv_a_proj_with_mqa")]
        parameter = weight("fused_qkv_a_proj_with_mqa") if narrowed else downward[0]
        layout.add_rows(parameter, [(name, (0, layout.tensors[name][0])) for name in downward])
        for name in (weight("q_b_proj" if narrowed else "q_proj"), weight("kv_b_proj")):
            layout.add_share(name, name, rank, tp)


def _add_experts(
    layout: Layout, prefix: str, experts: Experts, parallel: EngineParallel, rank: int, fused: str, down: str
) -> None:
    tp = parallel.tp // parallel.ep
    own = [experts.tensors(expert) for expert in range(*part(experts.count, rank // tp, parallel.ep))]
    rows = part(experts.width, rank % tp, tp)
    layout.add_rows(fused, [(prefix + name, rows) for names in own for name in names[:2]])
    for names in own:
        layout.add_columns(down, prefix + names[2], rank % tp, tp)
