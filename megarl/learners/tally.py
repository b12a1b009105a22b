"""An update's metrics: collected on each rank, and merged on the driver."""

import math
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megarl.algorithms.objectives import TokenTerms


@dataclass
class Totals:
    """What one rank saw of one update, in forms that add up over ranks and updates."""

    tokens: int = 0
    weighted: dict[str, float] = field(default_factory=dict)
    sums: dict[str, float] = field(default_factory=dict)
    maxima: dict[str, float] = field(default_factory=dict)
    grad_norm: float = 0.0  # of the whole model, before clipping; the update was skipped if it is not finite
    overall: dict[str, float] = field(default_factory=dict)  # the same on every rank


class Tally:
    """Collects metrics on the device, and reads them once at the end."""

    def __init__(self) -> None:
        self._tokens = 0
        self._weighted: dict[str, Tensor] = {}
        self._sums: dict[str, Tensor] = {}
        self._maxima: dict[str, Tensor] = {}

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

    def totals(self, grad_norm: float, overall: dict[str, float]) -> Totals:
        weighted, sums, maxima = (
            {name: float(value) for name, value in table.items()}
            for table in (self._weighted, self._sums, self._maxima)
        )
        return Totals(self._tokens, weighted, sums, maxima, grad_norm, overall)


def merged_metrics(role: str, updates: list[list[Totals]]) -> dict[str, float]:
    reports = [report for update in updates for report in update]
    tokens = sum(report.tokens for report in reports)
    means: Counter[str] = Counter()
    maxima: dict[str, float] = {}
    for report in reports:
        means.update({name: value / len(updates) for name, value in report.weighted.items()})
        means.update({name: value / tokens for name, value in report.sums.items()})
        maxima |= {name: max(value, maxima.get(name, value)) for name, value in report.maxima.items()}
    for update in updates:
        means.update({name: value / len(updates) for name, value in update[0].overall.items()})
    norms = [update[0].grad_norm for update in updates]
    return {
        **means,
        **maxima,
        f"{role}/grad_norm": sum(norms) / len(norms),
        f"{role}/skipped_updates": sum(not math.isfinite(norm) for norm in norms),
        f"{role}/trained_tokens": tokens,
    }
