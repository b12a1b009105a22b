"""gpt-oss's experts on Megatron: its token dispatcher, with megarl's router and experts."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from megarl.learners.megatron.blocks.experts import ExpertsBuilder
from megarl.learners.megatron.layers import divided_parameter
from megarl.models.blocks.clamped_experts import ClampedExperts


class ClampedExpertsBuilder(ExpertsBuilder[ClampedExperts]):
    def finish(self, layer: Any, number: int, config: TransformerConfig) -> None:
        layer.mlp.experts = _LocalExperts(self.block, layer.mlp.num_local_experts, config)
        super().finish(layer, number, config)
        layer.mlp.router.add_bias()


class _LocalExperts(nn.Module):
    """Takes the place of Megatron's experts, whose matrices are [out, in], and do not interleave gate and up."""

    def __init__(self, block: ClampedExperts, count: int, config: TransformerConfig) -> None:
        super().__init__()
        self._alpha, self._limit = block.alpha, block.limit
        self.local_experts = nn.ModuleList(
            nn.ParameterDict({name: divided_parameter(config, *shape) for name, shape in block.expert_shapes().items()})
            for _ in range(count)
        )

    def forward(self, hidden: Tensor, counts: Tensor, weights: Tensor, **_: Any) -> tuple[Tensor, None]:
        """Run each expert on its `counts` rows of `hidden`, and multiply each row by its weight from the router."""
        experts, sizes = list[Any](self.local_experts), counts.tolist()
        both = _by_expert(hidden, sizes, [(expert.gate_up_proj, expert.gate_up_proj_bias) for expert in experts])
        gate, up = both[:, 0::2].clamp(max=self._limit), both[:, 1::2].clamp(-self._limit, self._limit)
        inner = (up + 1) * (gate * torch.sigmoid(self._alpha * gate))
        output = _by_expert(inner, sizes, [(expert.down_proj, expert.down_proj_bias) for expert in experts])
        return (output * weights[:, None]).to(hidden.dtype), None


def _by_expert(rows: Tensor, sizes: list[int], layers: list[tuple[Tensor, Tensor]]) -> Tensor:
    parts = zip(rows.split(sizes), layers, strict=True)
    return torch.cat([torch.addmm(bias, part, matrix) for part, (matrix, bias) in parts])
