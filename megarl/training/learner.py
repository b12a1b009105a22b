"""One rank of a model in training. A back end supplies the passes; packing, loss and weighting are all here."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from megarl.algorithms.losses import TokenInputs, TokenTerms
from megarl.cluster.devices import DeviceKind
from megarl.config.schema import LearnerConfig
from megarl.data.batching import MicroBatch
from megarl.data.packing import Pack, pack
from megarl.errors import RunError
from megarl.training.attention import to_device
from megarl.training.offload import Offloader
from megarl.trajectory import Floats, Sampling
from megarl.weights.folder import ModelFolder

Objective = Callable[[TokenInputs], TokenTerms]
Part = Literal["weights", "optimizer"]  # the optimizer includes the gradients
# Given a pack with its log-probs and entropy, returns the loss to differentiate.
PackLoss = Callable[[Pack, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class LearnerSpec:
    model: ModelFolder
    config: LearnerConfig
    dtype: str
    device: DeviceKind
    sampling: Sampling


@dataclass
class Totals:
    """What one rank saw of one update, in forms that add up over ranks and updates."""

    tokens: int = 0
    weighted: dict[str, float] = field(default_factory=dict)
    sums: dict[str, float] = field(default_factory=dict)
    maxima: dict[str, float] = field(default_factory=dict)
    grad_norm: float = 0.0  # of the whole model, before clipping; the update was skipped if it is not finite


class Learner(ABC):
    def __init__(self, spec: LearnerSpec, device: torch.device) -> None:
        self.spec, self.device = spec, device
        self._offloaders: dict[Part, Offloader] = {"weights": Offloader(), "optimizer": Offloader()}

    def log_probs(self, micro_batches: Sequence[MicroBatch]) -> dict[tuple[int, int], Floats]:
        """Of each trajectory's sampled tokens, by group and sample. Empty on a rank without the model's head."""
        self.require("weights")
        outputs = []

        def keep(packed: Pack, log_probs: Tensor, _entropy: Tensor) -> Tensor:
            outputs.append((packed.trajectories, log_probs))
            return log_probs.new_zeros(())

        with torch.no_grad():
            self._run(self._pack(micro_batches), keep, backward=False)
        found: dict[tuple[int, int], Floats] = {}
        for trajectories, log_probs in outputs:
            parts = log_probs.cpu().split([trajectory.sampled_count for trajectory in trajectories])
            found |= {(t.group, t.sample): part.numpy() for t, part in zip(trajectories, parts, strict=True)}
        return found

    def update(self, micro_batches: Sequence[MicroBatch], objective: Objective, lr: float) -> Totals:
        """One optimizer update from the sum of all ranks' weighted losses."""
        self.require("weights", "optimizer")
        tally = _Tally()

        def loss(packed: Pack, log_probs: Tensor, entropy: Tensor) -> Tensor:
            advantages, weights, engine, old, has_old = to_device(_token_fields(packed), self.device)
            old = torch.where(has_old.bool(), old, log_probs.detach())
            terms = objective(TokenInputs(log_probs, entropy, old, advantages))
            tally.add(terms, weights, engine, old)
            return torch.sum(terms.loss * weights)

        self._run(self._pack(micro_batches), loss, backward=True)
        grad_norm = self._grad_norm()
        if math.isfinite(grad_norm):
            limit = self.spec.config.optimizer.max_grad_norm or math.inf
            self._step(lr, min(limit / (grad_norm + 1e-6), 1.0))
        return tally.totals(grad_norm)

    def offload(self, part: Part) -> None:
        self._offloaders[part].offload(*self._tensors(part))

    def restore(self, part: Part) -> None:
        self._offloaders[part].restore()

    def release_cached_memory(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def require(self, *parts: Part) -> None:
        """Reading freed storage would crash the process, with no message."""
        for part in parts:
            if self._offloaders[part].away:
                raise RunError(f"the learner's {part} must be restored from the host first")

    def _pack(self, micro_batches: Sequence[MicroBatch]) -> list[Pack]:
        return [pack(micro_batch, self.spec.config.parallel.tp) for micro_batch in micro_batches]

    @abstractmethod
    def parameters(self) -> dict[str, Tensor]:
        """The live parameters, under the names of this rank's layout."""

    @abstractmethod
    def _run(self, packs: list[Pack], loss: PackLoss, backward: bool) -> None:
        """With `backward`, leaves the gradient of the losses summed over all packs and data-parallel ranks."""

    @abstractmethod
    def _grad_norm(self) -> float: ...

    @abstractmethod
    def _step(self, lr: float, grad_scale: float) -> None:
        """On return `parameters()` holds the new weights on every rank."""

    @abstractmethod
    def _tensors(self, part: Part) -> tuple[Iterable[Tensor], Iterable[Tensor]]:
        """A part's tensors: those whose contents matter, and those that are scratch."""


def _token_fields(packed: Pack) -> Floats:
    """[5, sampled]: advantage, loss weight, engine log-prob, old log-prob, and whether that last is known."""
    fields = np.zeros((5, len(packed.labels)), np.float32)
    start = 0
    for trajectory in packed.trajectories:
        own = fields[:, start : start + trajectory.sampled_count]
        own[0], own[1], own[2] = trajectory.advantages, trajectory.token_weight, trajectory.engine_log_probs
        if trajectory.old_log_probs is not None:
            own[3], own[4] = trajectory.old_log_probs, 1
        start += trajectory.sampled_count
    return fields


class _Tally:
    """Collects metrics on the device, and reads them once at the end."""

    def __init__(self) -> None:
        self._tokens = 0
        self._weighted: dict[str, Tensor] = {}
        self._sums: dict[str, Tensor] = {}
        self._maxima: dict[str, Tensor] = {}

    @torch.no_grad()
    def add(self, terms: TokenTerms, weights: Tensor, engine: Tensor, trainer: Tensor) -> None:
        if not len(weights):
            return
        self._tokens += len(weights)
        gaps = {
            "training/rollout_probs_diff": (engine.exp() - trainer.exp()).abs(),
            "training/rollout_log_probs_diff": (engine - trainer).abs(),
        }
        for name, values in terms.parts.items():
            self._weighted[name] = self._weighted.get(name, 0) + (values * weights).sum()
        for name, values in (terms.statistics | {f"{name}_mean": gap for name, gap in gaps.items()}).items():
            self._sums[name] = self._sums.get(name, 0) + values.sum()
        for name, gap in gaps.items():
            self._maxima[f"{name}_max"] = torch.maximum(self._maxima.get(f"{name}_max", gap[0]), gap.max())

    def totals(self, grad_norm: float) -> Totals:
        weighted, sums, maxima = (
            {name: float(value) for name, value in table.items()}
            for table in (self._weighted, self._sums, self._maxima)
        )
        return Totals(self._tokens, weighted, sums, maxima, grad_norm)
