"""The metrics of an optimizer update: collected on each rank, and merged on the driver."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megarl.algorithms.objectives import TokenTerms
from megarl.config.roles import ACTOR


@dataclass
class LossTotals:
    """What one rank measured in one `forward_backward` call, in forms that add up over ranks and calls."""

    tokens: int = 0  # trained
    rows: int = 0  # the tokens that passed through the model, without padding
    flops: int = 0
    weighted: dict[str, float] = field(default_factory=dict)  # sums with the loss's weights
    sums: dict[str, float] = field(default_factory=dict)  # plain sums, to be divided by the tokens
    maxima: dict[str, float] = field(default_factory=dict)
    failure: str = ""  # the traceback, if the loss function raised


@dataclass(frozen=True)
class StepReport:
    """The result of one `optim_step`. It is the same on every rank."""

    grad_norm: float  # of the whole model, before clipping. The update was skipped if it is not finite
    model_metrics: dict[str, float]  # from inside the model, such as the experts' balancing loss


@dataclass(frozen=True)
class UpdateRecord:
    """The driver's record of one finished optimizer update."""

    losses: list[LossTotals]  # from each data-parallel copy, for each `forward_backward` call
    step: StepReport
    scale: float = 1.0  # what the summed gradient was multiplied by


class LossMeter:
    """Adds up a pass's metrics on the device, so that the host reads them only once, at the end."""

    def __init__(self) -> None:
        self._tokens = 0
        self._weighted: dict[str, Tensor] = {}
        self._sums: dict[str, Tensor] = {}
        self._maxima: dict[str, Tensor] = {}
        self.failure = ""

    @torch.no_grad()
    def add(self, terms: TokenTerms, weights: Tensor) -> None:
        if not len(weights):
            return
        self._tokens += len(weights)
        for name, values in terms.parts.items():
            self._weighted[name] = self._weighted.get(name, 0) + (values * weights).sum()
        for name, values in terms.means.items():
            self._sums[name] = self._sums.get(name, 0) + values.sum()
        for name, values in terms.maxima.items():
            self._maxima[name] = torch.maximum(self._maxima.get(name, values[0]), values.max())

    def totals(self, rows: int, flops: int) -> LossTotals:
        weighted, sums, maxima = (
            {name: float(value) for name, value in table.items()}
            for table in (self._weighted, self._sums, self._maxima)
        )
        return LossTotals(self._tokens, rows, flops, weighted, sums, maxima, self.failure)


def loss_metrics(reports: Sequence[LossTotals], scale: float) -> dict[str, float]:
    """Merge the totals of several ranks and calls. Weighted sums are multiplied by `scale`."""
    tokens: Counter[str] = Counter()  # by metric, since calls with different losses measure different things
    for report in reports:
        tokens.update(dict.fromkeys(report.sums, report.tokens))
    means: Counter[str] = Counter()
    maxima: dict[str, float] = {}
    for report in reports:
        means.update({name: value * scale for name, value in report.weighted.items()})
        means.update({name: value / tokens[name] for name, value in report.sums.items()})
        maxima |= {name: max(value, maxima.get(name, value)) for name, value in report.maxima.items()}
    return {**means, **maxima}


def update_metrics(role: str, updates: Sequence[UpdateRecord]) -> dict[str, float]:
    """Average the metrics of a step's updates, which must all have the same scale."""
    reports = [report for update in updates for report in update.losses]
    from_model: Counter[str] = Counter()
    for update in updates:
        from_model.update({name: value / len(updates) for name, value in update.step.model_metrics.items()})
    norms = [update.step.grad_norm for update in updates]
    return {
        **loss_metrics(reports, updates[0].scale / len(updates)),
        **from_model,
        f"{role}/grad_norm": sum(norms) / len(norms),
        f"{role}/skipped_updates": sum(not math.isfinite(norm) for norm in norms),
        f"{role}/trained_tokens": sum(report.tokens for report in reports),
        **({"perf/computed_tokens": sum(report.rows for report in reports)} if role == ACTOR.name else {}),
    }
