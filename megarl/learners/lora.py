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
    """Each rank of a pipeline stage has that stage's whole adapter, in fp32, and a term of its gradient."""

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
        """`base` has the parameters as the passes see them, and `uncut` as they are over all of the `stage`."""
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
        for name, own in base.by_parameter().items():
            if tensors := [tensor for tensor in wholes[name].by_tensor if tensor in adapted]:
                self.terms[name] = LowRank(self, tensors, own.pieces, base.shapes[name])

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
        """`weights` are that box of a parameter with these pieces. They are left as they are."""
        merged = None
        for piece in pieces:
            if factor_names(piece.tensor)[0] in self._factors and (
                own := intersect(at := piece.locate(piece.box), box)
            ):
                merged = weights.to(torch.float32, copy=True) if merged is None else merged
                (rows, columns), (down, up) = slices(shifted(own, at, piece.box)), self.factors(piece.tensor)
                left, right = (down.T, up.T) if piece.tensor in self.transposed else (up, down)
                merged[slices(own, box)].addmm_(left[rows], right[:, columns], alpha=self.scale)
        return weights if merged is None else merged


class LowRank:
    """The term `up(down(x))` of one linear layer, which may be cut, or fuse several tensors."""

    def __init__(self, adapter: Adapter, tensors: list[str], pieces: Sequence[Piece], shape: Sequence[int]) -> None:
        self._adapter, axis = adapter, int(tensors[0] in adapter.transposed)  # of the outputs
        self._factors, self._columns = list(map(adapter.factors, tensors)), slice(*pieces[0].box[1 - axis])
        edges = np.cumsum([0, *(len(up) for _, up in self._factors)])
        rows = np.full(shape[axis], edges[-1])  # a row of zeros, for outputs that have no adapter
        for piece in (piece for piece in pieces if piece.tensor in tensors):
            own = np.arange(*piece.box[axis]) + edges[tensors.index(piece.tensor)]
            rows[piece.origin[axis] : piece.origin[axis] + len(own)] = own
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
    """As PEFT starts them, from a seed that does not depend on the layout."""
    if name.endswith("lora_B.weight"):
        return torch.zeros(*shape)
    own = int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:7])
    bound = 1 / math.sqrt(shape[1])
    return torch.empty(*shape).uniform_(-bound, bound, generator=torch.Generator().manual_seed(own))
