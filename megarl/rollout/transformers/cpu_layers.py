"""Faster layers for decoding in fp32 on a CPU.

A decoding pass streams all weights through the processor's cache, after which every small operator starts cold. So
its time depends on the route of the products, and on the number of operators between them.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

from megarl.models.architecture import Architecture, NativeModel
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.base import Layer
from megarl.models.blocks.mlp import Mlp
from megarl.models.vision import TOWER
from megarl.operators.cpu_products import DecodingWeights, is_worth_routing
from megarl.rollout.transformers.kv_cache import AttentionOptions, KVCache


def speed_up(model: Any, architecture: Architecture) -> list[DecodingWeights]:
    """Replace the `forward` of a model's layers. Return the weights that they use, to be told of each update."""
    weights = []
    if isinstance(architecture, NativeModel) and not architecture.zero_centred_norms:
        for module, blocks in zip(model.model.layers, architecture.layers, strict=True):
            if _is_plain(blocks):
                plain = _PlainLayer(module, blocks.attention.window, architecture.norm_eps)
                module.forward = plain.forward
                weights += plain.weights
    for name, layer in model.named_modules():
        if type(layer) is nn.Linear and not name.startswith(TOWER) and is_worth_routing(layer.weight):
            weights.append(_weights_of(layer))
            layer.forward = weights[-1].apply  # type: ignore[assignment, method-assign]
    return weights


def _weights_of(*layers: nn.Linear) -> DecodingWeights:
    return DecodingWeights(
        [layer.weight for layer in layers], [layer.bias for layer in layers if layer.bias is not None]
    )


def _is_plain(layer: Layer) -> bool:
    """Return whether a layer is Llama's, but for biases, a window and norms of its queries and keys."""
    attention, mlp = layer
    if type(attention) is not Attention or type(mlp) is not Mlp or attention.output_norm or mlp.output_norm:
        return False
    rotates_whole_heads = attention.rope.width == attention.head_dim
    return rotates_whole_heads and mlp.activation == "silu" and not (attention.gated or attention.sinks)


class _PlainLayer:
    """transformers' Llama layer in a quarter of the operators, with one product for each input."""

    def __init__(self, module: Any, window: int | None, eps: float) -> None:
        attention, mlp = module.self_attn, module.mlp
        self._eps, self._number = eps, attention.layer_idx
        self._options = AttentionOptions(attention.scaling, window, None)
        self._norms = module.input_layernorm.weight, module.post_attention_layernorm.weight
        self._head_norms = (attention.q_norm.weight, attention.k_norm.weight) if hasattr(attention, "q_norm") else None
        self._width = attention.head_dim
        self._heads = [projection.out_features // self._width for projection in (attention.q_proj, attention.k_proj)]
        self.weights = [
            _weights_of(attention.q_proj, attention.k_proj, attention.v_proj),
            _weights_of(attention.o_proj),
            _weights_of(mlp.gate_proj, mlp.up_proj),
            _weights_of(mlp.down_proj),
        ]

    def forward(
        self, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], kv_cache: KVCache, **_: Any
    ) -> Tensor:
        """Map [batch, tokens, hidden] to the same."""
        (qkv, output, gate_and_up, down), (heads, kv_heads) = self.weights, self._heads
        projected = qkv.apply(self._norm(hidden, self._norms[0])).view(*hidden.shape[:2], -1, self._width)
        turning, value = projected.split_with_sizes([heads + kv_heads, kv_heads], 2)
        if self._head_norms:
            turning = torch.cat(list(map(self._norm, turning.split_with_sizes(self._heads, 2), self._head_norms)), 2)
        cos, signed_sin = kv_cache.rotation(*position_embeddings)
        turned = torch.addcmul(turning * cos, turning.roll(self._width // 2, -1), signed_sin)
        query, key = turned.transpose(1, 2).split_with_sizes(self._heads, 1)
        attended = kv_cache.attend(self._number, query, key, value.transpose(1, 2), self._options)
        hidden = output.apply(attended.flatten(2)).add_(hidden)
        gate, up = gate_and_up.apply(self._norm(hidden, self._norms[1])).chunk(2, -1)
        return down.apply(silu(gate).mul_(up)).add_(hidden)

    def _norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(hidden, weight.shape, weight, self._eps)
