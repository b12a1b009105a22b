"""The router of a layer with experts. It takes the place of Megatron's, whose replay state is global to the process,
whose choice of groups is not DeepSeek's at every size, and whose balancing loss counts padding.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor, nn

from megarl.learners.learner import LearnerSpec
from megarl.models.blocks.experts import Experts


class RouterTally:
    """The balancing loss, and the counts of replayed routes, that one rank's routers add up during an update."""

    def __init__(self, device: torch.device) -> None:
        self._sums = torch.zeros(3, dtype=torch.float64, device=device)
        self.balance, self.choices, self.overruled = self._sums

    def metrics(self, spec: LearnerSpec, scale: float) -> dict[str, float]:
        """Sum the counts over all ranks, which call this together. The balancing loss is multiplied by `scale`."""
        dist.all_reduce(self._sums)
        balance, choices, overruled = self._sums.tolist()
        metrics = {f"{spec.role.name}/aux_loss": balance * scale} if spec.config.aux_loss_coef else {}
        return metrics | ({f"{spec.role.name}/overruled_route_ratio": overruled / choices} if choices else {})


@dataclass(frozen=True)
class Routing:
    """What one rank's routers need to know about a micro-batch. It covers only the rows that this rank routes."""

    real: Tensor  # [rows]: False for padding
    replayed: dict[int, Tensor]  # by layer, [rows, chosen]: the engine's experts, or -1
    weight: float  # the micro-batch's share of the update's loss, over the number of layers with experts
    tally: RouterTally


class ExpertRouter(nn.Module):
    routing: Routing  # set whenever its layer is called, and so again on recomputation
    bias: Tensor | None

    def __init__(self, config: TransformerConfig, experts: Experts, layer: int, aux_loss_coef: float) -> None:
        super().__init__()
        self._experts, self._layer, self._aux_loss_coef = experts, layer, aux_loss_coef
        self.weight = nn.Parameter(torch.zeros(experts.count, config.hidden_size, dtype=config.params_dtype))
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
        self.register_parameter("bias", None)
        if experts.sigmoid:
            self.expert_bias = nn.Buffer(torch.zeros(experts.count, dtype=torch.float32))

    def add_bias(self) -> None:
        """Give the logits a trained bias, as gpt-oss has."""
        self.bias = nn.Parameter(self.weight.new_zeros(self._experts.count))
        self.bias.sequence_parallel = self.weight.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Return each expert's weight for each row, and whether the row is sent to it. Both are [rows, experts]."""
        experts = self._experts
        bias = None if self.bias is None else self.bias.float()
        logits = nn.functional.linear(hidden.flatten(0, 1).float(), self.weight.float(), bias)
        scores = logits.sigmoid() if experts.sigmoid else logits.softmax(-1)
        used = self._mask(self._choose(scores.detach()))
        if (replayed := self.routing.replayed.get(self._layer)) is not None:
            used = self._overrule(used, replayed.long())
        weights = scores * used
        if experts.normalised:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        weights = weights * experts.scale
        if self._aux_loss_coef and torch.is_grad_enabled():
            weights = MoEAuxLossAutoScaler.apply(weights, self._aux_loss_coef * self._imbalance(scores, used))
        return weights, used

    def _choose(self, scores: Tensor) -> Tensor:
        experts = self._experts
        if experts.sigmoid:
            grouped = (scores + self.expert_bias).unflatten(1, (experts.groups, -1))
            best = grouped.topk(2).values.sum(-1).topk(experts.chosen_groups).indices
            excluded = grouped.new_ones(grouped.shape[:2], dtype=torch.bool).scatter_(1, best, False)
            scores = grouped.masked_fill(excluded[..., None], -torch.inf).flatten(1)
        return scores.topk(experts.chosen).indices

    def _mask(self, chosen: Tensor) -> Tensor:
        return chosen.new_zeros(len(chosen), self._experts.count, dtype=torch.bool).scatter_(1, chosen, True)

    def _overrule(self, preferred: Tensor, replayed: Tensor) -> Tensor:
        known = replayed[:, :1] >= 0
        used = torch.where(known, self._mask(replayed.clamp(min=0)), preferred)
        if torch.is_grad_enabled():  # which it is in one of the two passes that recomputation makes
            self.routing.tally.choices.add_(known.sum() * self._experts.chosen)
            self.routing.tally.overruled.add_((used & ~preferred).sum())
        return used

    def _imbalance(self, scores: Tensor, used: Tensor) -> Tensor:
        """Return this rank's part of the micro-batch's balancing loss, `experts * sum(share of rows * mean score)`."""
        real = self.routing.real[:, None]
        counts = (used & real).sum(0).float()
        dist.all_reduce(counts, group=parallel_state.get_tensor_and_context_parallel_group())
        rows = (counts.sum() / self._experts.chosen).clamp(min=1)
        mass = (scores / (scores.sum(-1, keepdim=True) + 1e-20) * real).sum(0)
        term = self.routing.weight * self._experts.count * (counts / rows * mass / rows).sum()
        self.routing.tally.balance.add_(term.detach())
        return term
