"""What a rank's updates change, with its optimizer. A checkpoint holds exactly this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.config.schema import LearnerConfig
from megarl.learners.adam import MOMENTS, HostAdam, adam_step
from megarl.models.layout import Layout


class ParameterShards(NamedTuple):
    layout: Layout
    parameters: Mapping[str, Tensor]  # live, in the layout's shapes
    copies: set[str]  # those that another rank saves
    constants: set[str]  # those that are not trained, and so have no optimizer state


class OptimizerShard(NamedTuple):
    """The range of a flattened parameter that one rank updates."""

    parameter: str
    start: int
    stop: int
    states: dict[str, Tensor]  # live and flat: `exp_avg`, `exp_avg_sq` and, unless the weights are fp32, `param`


class Optimizer(ABC):
    parameter_shards: ParameterShards
    on_device: list[Tensor]  # of the optimizer's state

    def __init__(self) -> None:
        self.updates = 0  # how many Adam has made, for its bias correction

    def resume_at(self, updates: int) -> None:
        self.updates = updates

    @abstractmethod
    def optimizer_shards(self) -> Iterable[OptimizerShard]:
        """Those of all ranks together, less the copies, cover each parameter once."""

    @abstractmethod
    def gradients(self) -> Iterable[Tensor]: ...

    @abstractmethod
    def grad_norm(self) -> float:
        """Of the whole model. All ranks call it together."""

    @abstractmethod
    def step(self, lr: float, grad_scale: float) -> None:
        """The new weights may still be on their way from other ranks. A pass waits for them by itself."""

    def wait_for_weights(self) -> None:  # noqa: B027
        """After this the weights may be read, written or freed."""


class LocalAdam(Optimizer):
    """AdamW for fp32 weights of which each rank updates all that it holds."""

    def __init__(
        self,
        parameter_shards: ParameterShards,
        gradient: Callable[[str], Tensor | None],
        config: LearnerConfig,
        holders: int,
        device: torch.device,
    ) -> None:
        """`holders` ranks have each weight, with the same gradient."""
        super().__init__()
        self.parameter_shards, self._gradient, self._config, self._holders = (
            parameter_shards,
            gradient,
            config.optimizer,
            holders,
        )
        self._weights = {
            n: own
            for n, own in parameter_shards.parameters.items()
            if n not in parameter_shards.constants and own.numel()
        }
        self._device = device
        self._host = HostAdam(config.optimizer, self._device) if config.adam_on_host else None
        sizes = [own.numel() for own in self._weights.values()]
        blocks = [torch.zeros(sum(sizes), device="cpu" if self._host else self._device) for _ in MOMENTS]
        moments = zip(*(block.split(sizes) for block in blocks), strict=True)
        self._states = {
            name: dict(zip(MOMENTS, own, strict=True)) for name, own in zip(self._weights, moments, strict=False)
        }
        self.on_device = [] if self._host else blocks

    def optimizer_shards(self) -> Iterator[OptimizerShard]:
        return (OptimizerShard(name, 0, own.numel(), self._states[name]) for name, own in self._weights.items())

    def gradients(self) -> list[Tensor]:
        return [grad for grad in map(self._gradient, self._weights) if grad is not None]

    def grad_norm(self) -> float:
        square = torch.nn.utils.get_total_norm(self.gradients()).to(self._device, torch.float64).square()
        dist.all_reduce(square)
        return float((square / self._holders).sqrt())

    @torch.no_grad()
    def step(self, lr: float, grad_scale: float) -> None:
        if grad_scale != 1 and (gradients := self.gradients()):
            torch._foreach_mul_(gradients, grad_scale)
        for matrices, decay in ((True, self._config.weight_decay), (False, 0.0)):
            parts = [
                (own.view(-1), self._flat_gradient(name), self._states[name])
                for name, own in self._weights.items()
                if (own.ndim > 1) == matrices
            ]
            if self._host is None:
                adam_step(parts, self._config, lr, decay, self.updates)
            else:
                for part in parts:
                    self._host.update(*part, lr, decay, self.updates)
        self.updates += 1

    def _flat_gradient(self, name: str) -> Tensor:
        """Zero for a weight that no pass used, which decays as it does under Megatron."""
        grad = self._gradient(name)
        return (torch.zeros_like(self._weights[name]) if grad is None else grad).view(-1)
