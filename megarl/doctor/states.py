"""A trained model's state, read from a checkpoint as whole tensors, and what Adam must make of it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from megarl.config.schema import OptimizerConfig
from megarl.models.architecture import TensorSet
from megarl.weights.files.megatron import ChunkReader, Regions
from megarl.weights.files.megatron_index import OPTIMIZER, written_format
from megarl.weights.layouts.cuts import whole_layout

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class TrainingState:
    """A model's weights and Adam moments, as whole fp32 tensors by canonical name."""

    weights: Tensors
    first_moment: Tensors
    second_moment: Tensors

    @classmethod
    def read(cls, folder: Path, saved: TensorSet) -> Self:
        """Read the state from a checkpoint that holds the tensors `saved`. Raises DamagedError."""
        reader, constants = ChunkReader(folder), saved.constants()
        regions = Regions(whole_layout(saved), written_format(saved))

        def tensors(prefix: str) -> Tensors:
            found = {name: torch.empty(shape) for name, shape in saved.tensors().items() if name not in constants}
            reader.fill(region for name, tensor in found.items() for region in regions.of(name, tensor, prefix=prefix))
            return found

        master = f"{OPTIMIZER}param."
        has_master = any(key.startswith(master) for key in reader.tensors)
        return cls(*map(tensors, (master if has_master else "", f"{OPTIMIZER}exp_avg.", f"{OPTIMIZER}exp_avg_sq.")))

    def gradient(self, before: "TrainingState | None", config: OptimizerConfig) -> Tensors:
        """Recover, from Adam's first moment, the gradient of the update since `before`, or of the first update."""
        beta = config.betas[0]
        return {
            name: (moment - beta * before.first_moment[name] if before else moment) / (1 - beta)
            for name, moment in self.first_moment.items()
        }

    def after_adam(self, gradient: Tensors, updates_made: int, config: OptimizerConfig) -> "TrainingState":
        """Return the state after one more update with this gradient, made by torch's own Adam."""
        weights = {name: tensor.clone() for name, tensor in self.weights.items()}
        adam = torch.optim.Adam(weights.values(), config.lr, config.betas, config.eps, foreach=False)
        after = TrainingState(weights, {}, {})
        for name, weight in weights.items():
            after.first_moment[name] = first = self.first_moment[name].clone()
            after.second_moment[name] = second = self.second_moment[name].clone()
            adam.state[weight] = {"step": torch.tensor(float(updates_made)), "exp_avg": first, "exp_avg_sq": second}
            weight.grad = gradient[name]
        adam.step()
        return after
