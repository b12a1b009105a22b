"""Attention with sinks, in torch's operators. A head's sink is one more score in its softmax, and has no value."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_QUERIES_AT_ONCE = 128


def weigh_values(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, visible: Tensor, scale: float) -> Tensor:
    """Attend with all scores at once. Each tensor is [..., heads, tokens, width], and keys may have fewer heads.

    `visible` says which keys each query sees, and is broadcast to [..., key heads, heads of one, queries, keys].
    """
    grouped = query.unflatten(-3, (key.shape[-3], -1))
    scores = (grouped.flatten(-3, -2) @ key.mT).unflatten(-2, grouped.shape[-3:-1]).float().mul(scale)
    sink_scores = sinks.float().view(key.shape[-3], -1, 1, 1).expand(*scores.shape[:-1], 1)
    weights = torch.cat([scores.masked_fill(~visible, -torch.inf), sink_scores], -1).softmax(-1)[..., :-1]
    output = weights.to(value.dtype).flatten(-3, -2) @ value
    return output.view(*query.shape[:-1], -1)


def attend_with_sinks(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, scale: float, window: int | None
) -> Tensor:
    """Compute one sequence's causal attention. Each tensor is [rows, heads, width]; the queries are the last keys.

    Only a few queries' scores exist at a time, and the backward pass computes them again.
    """
    outputs, stop = [], len(key) - len(query)
    for queries in query.split(_QUERIES_AT_ONCE):
        stop += len(queries)
        seen = slice(max(stop - len(queries) - window + 1, 0) if window else 0, stop)
        arguments = queries, key[seen], value[seen], sinks, scale, window
        outputs.append(checkpoint(_attend, *arguments, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(outputs)


def _attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, scale: float, window: int | None) -> Tensor:
    earlier = len(key) - len(query)
    visible = query.new_ones(len(query), len(key), dtype=torch.bool).tril_(earlier)
    visible = visible.triu_(earlier - window + 1) if window else visible
    query, key, value = (tensor.transpose(0, 1) for tensor in (query, key, value))
    return weigh_values(query, key, value, sinks, visible, scale).transpose(0, 1)
