"""One rank's trainable parameters and their optimizer state. A checkpoint holds exactly these."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.config.schema import LearnerConfig
from megarl.learners.adam import MOMENTS, HostAdam, adam_step
from megarl.models.layout import Layout
from megarl.operators.norms import in_short_sums


class ParameterShards(NamedTuple):
    """One rank's live parameters, with their layout."""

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
    """The interface of a rank's optimizer on either back end."""

    parameter_shards: ParameterShards
    on_device: list[Tensor]  # of the optimizer's state

    def __init__(self) -> None:
        self.updates = 0  # how many Adam has made, for its bias correction

    def resume_at(self, updates: int) -> None:
        self.updates = updates

    @abstractmethod
    def optimizer_shards(self) -> Iterable[OptimizerShard]:
        """Return the ranges that this rank updates. Over all ranks, less the copies, they cover each parameter once."""

    @abstractmethod
    def gradients(self) -> Iterable[Tensor]: ...

    @abstractmethod
    def grad_norm(self) -> float:
        """Return the norm of the whole model's gradient. All ranks call it together."""

    @abstractmethod
    def step(self, lr: float, grad_scale: float) -> None:
        """Multiply the gradient by `grad_scale`, and update the weights.

        On return the new weights may still be on their way from other ranks. A pass waits for them by itself.
        """

    def wait_for_weights(self) -> None:  # noqa: B027
        """Wait until the updated weights have arrived from the other ranks, and so may be read, written or freed."""


class LocalAdam(Optimizer):
    """AdamW for fp32 weights, where each rank updates everything that it holds, as under FSDP2 and LoRA."""

    def __init__(
        self,
        parameter_shards: ParameterShards,
        gradient: Callable[[str], Tensor | None],
        config: LearnerConfig,
        holders: Callable[[str], int],
        device: torch.device,
    ) -> None:
        """Allocate the moments. `holders` gives the number of ranks that have a weight, with the same gradient."""
        super().__init__()
        self.parameter_shards, self._gradient = parameter_shards, gradient
        self._config, self._holders = config.optimizer, holders
        self._weights = {
            n: weight
            for n, weight in parameter_shards.parameters.items()
            if n not in parameter_shards.constants and weight.numel()
        }
        self._device = device
        self._host = HostAdam(config.optimizer, self._device) if config.adam_on_host else None
        sizes = [weight.numel() for weight in self._weights.values()]
        blocks = [torch.zeros(sum(sizes), device="cpu" if self._host else self._device) for _ in MOMENTS]
        moments = zip(*(block.split(sizes) for block in blocks), strict=True)
        self._states = {
            name: dict(zip(MOMENTS, pair, strict=True)) for name, pair in zip(self._weights, moments, strict=False)
        }
        self.on_device = [] if self._host else blocks

    def optimizer_shards(self) -> Iterator[OptimizerShard]:
        return (OptimizerShard(name, 0, weight.numel(), self._states[name]) for name, weight in self._weights.items())

    def gradients(self) -> list[Tensor]:
        return [grad for grad in map(self._gradient, self._weights) if grad is not None]

    def grad_norm(self) -> float:
        by_holders = defaultdict[int, list[Tensor]](list)
        for name in self._weights:
            if (grad := self._gradient(name)) is not None:
                by_holders[self._holders(name)].append(grad)
        square = torch.zeros((), dtype=torch.float64, device=self._device)
        for holders, grads in by_holders.items():
            square += torch.nn.utils.get_total_norm(in_short_sums(grads)).double().square() / holders
        dist.all_reduce(square)
        return float(square.sqrt())

    @torch.no_grad()
    def step(self, lr: float, grad_scale: float) -> None:
        if grad_scale != 1 and (gradients := self.gradients()):
            torch._foreach_mul_(gradients, grad_scale)
        for matrices, decay in ((True, self._config.weight_decay), (False, 0.0)):
            parts = [
                (weight.view(-1), self._flat_gradient(name), self._states[name])
                for name, weight in self._weights.items()
                if (weight.ndim > 1) == matrices
            ]
            if self._host is None:
                adam_step(parts, self._config, lr, decay, self.updates)
            else:
                for part in parts:
                    self._host.update(*part, lr, decay, self.updates)
        self.updates += 1

    def _flat_gradient(self, name: str) -> Tensor:
        """Return a weight's gradient, flattened.

        An unused weight gets zeros, and so decays as it does under Megatron.
        """
        grad = self._gradient(name)
        return (torch.zeros_like(self._weights[name]) if grad is None else grad).view(-1)
