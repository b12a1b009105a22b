"""LoRA for any back end. A linear layer's layout says which rows and columns of which adapters apply to it."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import linear, pad

from megarl.config.schema import LearnerConfig
from megarl.learners.optimizer import LocalAdam, ParameterShards
from megarl.models.architecture import Architecture
from megarl.models.layout import Box, Layout, Piece, intersect, shifted, slices
from megarl.weights.adapters import adapted_tensors, adapter_layout, adapter_of, factor_names


class Adapter:
    """One rank's LoRA adapter.

    Each rank of a pipeline stage has that stage's whole adapter, in fp32, and computes a partial sum of its gradient.
    """

    def __init__(
        self,
        model: Architecture,
        base: Layout,
        uncut: Layout,
        config: LearnerConfig,
        seed: int,
        device: torch.device,
        stage: dist.ProcessGroup,
    ) -> None:
        """Create the factors.

        `base` is this rank's layout, and `uncut` is the same without tensor parallelism. `stage` is the group of the
        pipeline stage's ranks.
        """
        assert config.lora is not None
        self.enabled, self.scale, self._stage = True, config.lora.alpha / config.lora.rank, stage
        adapted = adapted_tensors(model, config.lora)
        self.transposed = {name for name, layer in adapted.items() if layer.transposed}
        layout = adapter_layout(adapter_of(model, config.lora), uncut)
        sizes = list(map(math.prod, layout.shapes.values()))
        self._gradient = torch.zeros(sum(sizes), device=device)
        self._factors = {name: _initial(name, shape, seed).to(device) for name, shape in layout.shapes.items()}
        for factor, grad in zip(self._factors.values(), self._gradient.split(sizes), strict=False):
            factor.requires_grad_().grad = grad.view(factor.shape)
        live = {name: factor.detach() for name, factor in self._factors.items()}
        parameter_shards = ParameterShards(layout, live, set(live) if stage.rank() else set(), set())
        self.optimizer = LocalAdam(
            parameter_shards, lambda name: self._factors[name].grad, config, stage.size(), device
        )
        self.terms: dict[str, LowRank] = {}  # by parameter; a rank with no adapted row of one still takes part
        wholes = uncut.by_parameter()
        for name, held in base.by_parameter().items():
            if tensors := [tensor for tensor in wholes[name].by_tensor if tensor in adapted]:
                self.terms[name] = LowRank(self, tensors, held.pieces, base.shapes[name])

    def zero_grad(self) -> None:
        self._gradient.zero_()

    def reduce_gradient(self) -> None:
        """Sum the adapter's gradient over the ranks of the pipeline stage."""
        dist.all_reduce(self._gradient, group=self._stage)

    def factors(self, tensor: str) -> tuple[Tensor, Tensor]:
        down, up = factor_names(tensor)
        return self._factors[down], self._factors[up]

    @torch.no_grad()
    def merged(self, weights: Tensor, box: Box, pieces: Sequence[Piece]) -> Tensor:
        """Return `weights`, one box of a parameter with these pieces, with the adapter merged in.

        They are not changed.
        """
        merged = None
        for piece in pieces:
            at = piece.locate(piece.box)
            overlap = intersect(at, box)
            if overlap and factor_names(piece.tensor)[0] in self._factors:
                merged = weights.to(torch.float32, copy=True) if merged is None else merged
                (rows, columns), (down, up) = slices(shifted(overlap, at, piece.box)), self.factors(piece.tensor)
                left, right = (down.T, up.T) if piece.tensor in self.transposed else (up, down)
                merged[slices(overlap, box)].addmm_(left[rows], right[:, columns], alpha=self.scale)
        return weights if merged is None else merged


class LowRank:
    """The LoRA term `up(down(x))` of one linear layer. The layer may be sharded, and may fuse several matrices."""

    def __init__(self, adapter: Adapter, tensors: list[str], pieces: Sequence[Piece], shape: Sequence[int]) -> None:
        self._adapter, axis = adapter, int(tensors[0] in adapter.transposed)  # of the outputs
        self._factors, self._columns = list(map(adapter.factors, tensors)), slice(*pieces[0].box[1 - axis])
        edges = np.cumsum([0, *(len(up) for _, up in self._factors)])
        rows = np.full(shape[axis], edges[-1])  # a row of zeros, for outputs that have no adapter
        for piece in (piece for piece in pieces if piece.tensor in tensors):
            factor_rows = np.arange(*piece.box[axis]) + edges[tensors.index(piece.tensor)]
            rows[piece.origin[axis] : piece.origin[axis] + len(factor_rows)] = factor_rows
        self._rows = torch.from_numpy(rows).to(self._factors[0][0].device)

    @property
    def enabled(self) -> bool:
        return self._adapter.enabled

    def down(self, inputs: Tensor) -> Tensor:
        return linear(inputs, torch.cat([down[:, self._columns] for down, _ in self._factors]).to(inputs.dtype))

    def up(self, narrow: Tensor) -> Tensor:
        stacked = pad(torch.block_diag(*(up for _, up in self._factors)), (0, 0, 0, 1))
        return linear(narrow, (stacked.index_select(0, self._rows) * self._adapter.scale).to(narrow.dtype))


def _initial(name: str, shape: Sequence[int], seed: int) -> Tensor:
    """Return a factor's starting value, drawn as PEFT draws it, from a seed that does not depend on the layout."""
    if name.endswith("lora_B.weight"):
        return torch.zeros(*shape)
    factor_seed = int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:7])
    bound = 1 / math.sqrt(shape[1])
    return torch.empty(*shape).uniform_(-bound, bound, generator=torch.Generator().manual_seed(factor_seed))
