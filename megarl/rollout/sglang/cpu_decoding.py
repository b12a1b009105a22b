"""Faster decoding for SGLang on a CPU: the machine's fastest products, and attention for a whole batch in one call."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from megarl.operators.cpu_products import DecodingWeights, is_worth_routing

_MOST_GATHERED = 1 << 24  # elements of keys. A batch with more is left to SGLang, which takes one request at a time
_weights = weakref.WeakKeyDictionary[nn.Module, DecodingWeights]()


def forget_weights() -> None:
    """Drop the copies that were made of the weights, which an update is about to change."""
    _weights.clear()


def linear(plain: Any, method: Any, layer: Any, hidden: Tensor, bias: Tensor | None = None) -> Any:
    """Wrap `UnquantizedLinearMethod.apply`."""
    if not is_worth_routing(layer.weight) or hidden.dtype != layer.weight.dtype:
        return plain(method, layer, hidden, bias)
    output = _multiply(layer, hidden)
    return output if bias is None else output.add_(bias)


def head(plain: Any, processor: Any, hidden: Tensor, layer: Any, *args: Any, **options: Any) -> Any:
    """Wrap `LogitsProcessor._compute_lm_head`."""
    if not is_worth_routing(layer.weight) or hidden.dtype != layer.weight.dtype:
        return plain(processor, hidden, layer, *args, **options)
    return _multiply(layer, hidden)


def attend(
    plain: Any,
    backend: Any,
    query: Tensor,
    output: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots_by_request: Tensor,
    requests: Tensor,
    lengths: Tensor,
    encoder_lengths: Tensor | None = None,
    **options: Any,
) -> Any:
    """Wrap `_run_sdpa_forward_decode`. `query` and `output` are [requests, heads, width]."""
    longest, window = int(lengths.max()) if len(lengths) else 0, options.get("sliding_window_size")
    is_plain = encoder_lengths is None and query.dtype == key_cache.dtype and query.shape == output.shape
    if not is_plain or not 0 < len(query) * longest * key_cache[0].numel() <= _MOST_GATHERED:
        caches = key_cache, value_cache, slots_by_request
        return plain(backend, query, output, *caches, requests, lengths, encoder_lengths, **options)
    ages = lengths[:, None] - 1 - torch.arange(longest)
    visible = ages >= 0 if window is None else (ages >= 0) & (ages <= window)
    slots = slots_by_request[requests, :longest]
    slots = torch.where(ages >= 0, slots, slots[:, :1]).flatten()  # past a request's end they are left over from others
    keys, values = (cache.index_select(0, slots).unflatten(0, ages.shape) for cache in (key_cache, value_cache))
    grouped = query.reshape(len(query), keys.shape[2], -1, query.shape[2])  # heads that share keys act as queries
    found = scaled_dot_product_attention(
        grouped, keys.transpose(1, 2), values.transpose(1, 2), visible[:, None, None], scale=options["scaling"]
    )
    return output.copy_(found.reshape(output.shape))


def _multiply(layer: Any, hidden: Tensor) -> Tensor:
    if layer not in _weights:
        _weights[layer] = DecodingWeights([layer.weight])
    return _weights[layer].apply(hidden)
