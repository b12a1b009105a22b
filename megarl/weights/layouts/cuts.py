"""What the holders of weights have in common: how tensors are cut, and the layout of one that cuts nothing."""

import math
from collections.abc import Iterable, Mapping, Sequence

from megarl.models.architecture import Architecture
from megarl.weights.layout import Layout, Range, part


def whole_layout(model: Architecture, names: Iterable[str] | None = None) -> Layout:
    """Uncut tensors under their own names: a Hugging Face folder or, with `names`, one of its files."""
    layout = Layout(model.tensors())
    for name in layout.tensors if names is None else names:
        layout.add_whole(name, name)
    return layout


def in_batches(model: Architecture, most: int, sizes: Mapping[str, int] | None = None) -> list[list[str]]:
    """The names of its tensors, in batches of whole blocks. Only one block can pass `most` elements, or `sizes`."""
    batches, used = list[list[str]](), 0
    for names in model.blocks():
        size = sum(sizes[name] if sizes else math.prod(model.tensors()[name]) for name in names)
        if not batches or used + size > most:
            batches.append([])
            used = 0
        batches[-1] += names
        used += size
    return batches


def add_mlp(layout: Layout, fused: str, down: str, tensors: Sequence[str], rank: int = 0, tp: int = 1) -> None:
    """`tensors` are the gate, up and down matrices. The rank's gate rows and then its up rows are one parameter."""
    layout.add_rows(fused, [(name, part(layout.tensors[name][0], rank, tp)) for name in tensors[:2]])
    layout.add_columns(down, tensors[2], rank, tp)


def qkv_share(model: Architecture, prefix: str, kind: str, index: int, parts: int) -> list[tuple[str, Range]]:
    """One of `parts` shares of the query heads, with the KV heads that they attend with."""
    kv_parts = min(parts, model.kv_heads)  # with fewer KV heads than parts, neighbours hold the same one
    queries = part(model.heads * model.head_dim, index, parts)
    keys = part(model.kv_heads * model.head_dim, index * kv_parts // parts, kv_parts)
    return [(f"{prefix}self_attn.{x}_proj.{kind}", rows) for x, rows in (("q", queries), ("k", keys), ("v", keys))]


def qkv_kinds(model: Architecture) -> tuple[str, ...]:
    return () if model.latent else ("weight", "bias") if model.qkv_bias else ("weight",)


def heads_error(model: Architecture, tp: int) -> str | None:
    """What in the attention cannot be cut `tp` ways, if anything."""
    if model.kv_heads % tp and tp % model.kv_heads and not model.latent:
        return f"{model.kv_heads} key-value heads"
    return f"{model.heads} attention heads" if model.heads % tp else None


def mlp_error(model: Architecture, tp: int) -> str | None:
    """The same for the MLPs that every token passes through."""
    if len(model.expert_layers) < model.layers and model.intermediate % tp:
        return f"MLP width of {model.intermediate}"
    if model.experts and model.experts.shared_width % tp:
        return f"shared expert's width of {model.experts.shared_width}"
    return None


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
