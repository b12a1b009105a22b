"""Gated DeltaNet on Megatron's parallel linear layers.

Megatron's own module starts every sequence from an empty state, so it could not share a prompt. In megatron-core 0.16.1
it also refuses packs and context parallelism.
"""

from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import ModuleSpec, TransformerConfig
from torch import Tensor, nn
from torch.nn.functional import silu

from megarl.learners.megatron.blocks.builder import BlockBuilder
from megarl.learners.megatron.layers import PackCarrier, RMSNorm, divided_parameter
from megarl.learners.recurrence import PackedSequences
from megarl.models.blocks.delta_net import GatedDeltaNet
from megarl.operators.delta_rule import DeltaInputs, log_decay


class DeltaNetBuilder(BlockBuilder[GatedDeltaNet]):
    def settings(self) -> dict[str, Any]:
        """Megatron sums the gradient of the heads' shared norm over the ranks only under sequence parallelism."""
        return {"sequence_parallel": self.spec.config.parallel.tp > 1}

    def adapt_parameters(self, submodules: Any) -> None:
        submodules.input_layernorm = RMSNorm
        submodules.self_attention = ModuleSpec(PackedDeltaNet, params={"block": self.block})


class PackedDeltaNet(nn.Module):
    """Takes the place of a layer's attention. Tensor parallelism divides the key heads, with their value heads.

    Context-parallel ranks exchange their rows for heads, so that each runs whole sequences for a share of the heads.
    """

    def __init__(self, config: TransformerConfig, layer_number: int, block: GatedDeltaNet, **_: Any) -> None:
        super().__init__()
        self._block, self._layer, tp = block, layer_number, config.tensor_model_parallel_size
        self._context_group = parallel_state.get_context_parallel_group()
        linear: dict[str, Any] = {"config": config, "init_method": config.init_method, "bias": False}
        projected, values = block.key_heads * sum(block.widths("qkvzba")), block.heads * block.value_dim
        self.in_proj = tensor_parallel.ColumnParallelLinear(block.hidden, projected, **linear)
        self.convolution = divided_parameter(config, block.key_heads // tp * sum(block.widths("qkv")), block.kernel)
        self.A_log, self.dt_bias = (divided_parameter(config, block.heads // tp) for _ in range(2))
        self.out_norm = RMSNorm(config, block.value_dim, config.layernorm_epsilon)
        self.out_norm.zero_centred = False
        self.out_proj = tensor_parallel.RowParallelLinear(
            values, block.hidden, input_is_parallel=True, skip_bias_add=True, **linear
        )

    def forward(self, hidden: Tensor, *_: Any, packed_seq_params: PackCarrier, **__: Any) -> Any:
        """Map [rows, 1, hidden] to the same shape, and to a bias of None."""
        block = self._block
        by_key_head = self.in_proj(hidden)[0].squeeze(1).unflatten(1, (-1, sum(block.widths("qkvzba"))))
        mixed, gate, scalars = by_key_head.split([sum(block.widths(parts)) for parts in ("qkv", "z", "ba")], -1)
        mixed, scalars = self._to_whole_sequences(mixed), self._to_whole_sequences(scalars)
        output = self._to_own_rows(self._mix(mixed, scalars, packed_seq_params.inputs.sequences))
        gated = self.out_norm(output) * silu(gate.reshape(output.shape))
        return self.out_proj(gated.flatten(1)[:, None])

    def _mix(self, mixed: Tensor, scalars: Tensor, sequences: PackedSequences) -> Tensor:
        """Run the convolution and the delta rule. Both inputs are [rows, key heads, width]."""
        block, group = self._block, self._context_group
        weight, a_log, dt_bias = (
            parameter.chunk(group.size())[group.rank()] for parameter in (self.convolution, self.A_log, self.dt_bias)
        )
        convolved = sequences.convolve(self._layer, mixed.flatten(1), weight).view_as(mixed)
        query, key, value = convolved.split(block.widths("qkv"), -1)
        b, a = (part.flatten(1) for part in scalars.chunk(2, -1))
        value = value.reshape(len(value), -1, block.value_dim)
        return sequences.recur(self._layer, DeltaInputs(query, key, value, log_decay(a, a_log, dt_bias), b.sigmoid()))

    def _to_whole_sequences(self, rows: Tensor) -> Tensor:
        """Exchange [rows, heads, width] for [all ranks' rows, this rank's heads, width]."""
        if self._context_group.size() == 1:
            return rows
        by_rank = rows.unflatten(1, (self._context_group.size(), -1)).transpose(0, 1).flatten(0, 1)
        exchanged: Tensor = tensor_parallel.all_to_all(self._context_group, by_rank)
        return exchanged

    def _to_own_rows(self, rows: Tensor) -> Tensor:
        """Undo `_to_whole_sequences`."""
        if self._context_group.size() == 1:
            return rows
        by_rank: Tensor = tensor_parallel.all_to_all(self._context_group, rows)
        return torch.cat(by_rank.chunk(self._context_group.size()), 1)
