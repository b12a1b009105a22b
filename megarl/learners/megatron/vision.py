"""The vision tower on Megatron's first pipeline stage.

Every rank there has the whole tower. The tensor- and context-parallel ranks, which have the same pack, take turns at
its images, so that each is encoded once.
"""

import functools
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from numpy.typing import NDArray
from torch import Tensor, nn

from megarl.cluster.transfers import to_device
from megarl.learners.learner import LearnerSpec
from megarl.operators.vision import DistinctImages, ImageEncoder
from megarl.weights.hf_model import give_memory
from megarl.weights.hf_tower import WholeModel


def build_tower(spec: LearnerSpec, device: torch.device) -> nn.Module:
    """Return transformers' modules for the tower, with each parameter as a matrix or a vector, as layouts have them."""
    dtype, tower = getattr(torch, spec.dtype), spec.architecture.tower
    assert tower is not None
    module: nn.Module = WholeModel.of(spec.model.path, spec.architecture, dtype).vision
    for convolution in (part for part in module.modules() if isinstance(part, nn.Conv2d | nn.Conv3d)):
        convolution.forward = functools.partial(_convolve, convolution, convolution.weight.shape)  # type: ignore[method-assign]
        convolution.weight = nn.Parameter(convolution.weight.flatten(0, -2))
    give_memory(module, lambda like: torch.zeros(like.shape, dtype=dtype, device=device))
    for parameter in module.parameters():
        parameter.sequence_parallel = True  # type: ignore[attr-defined]  # so Megatron sums its gradient over TP ranks
    return module.to(device).requires_grad_(tower.trained)


def _convolve(convolution: Any, shape: torch.Size, pixels: Tensor) -> Tensor:
    output: Tensor = convolution._conv_forward(pixels, convolution.weight.view(shape), convolution.bias)
    return output


class TowerPass:
    """The tower's part in one micro-batch, on a rank that has these `rows` of the pack's `tokens`."""

    def __init__(
        self, encoder: ImageEncoder, tokens: NDArray[np.int64], rows: NDArray[np.int64], recompute: bool
    ) -> None:
        self._encoder, self._recompute = encoder, recompute
        self._group = parallel_state.get_tensor_and_context_parallel_group()
        counts, places = DistinctImages.among(tokens)
        ends = np.cumsum([0, *counts.values()]).tolist()
        self._table_rows, spans = ends[-1], map(slice, ends, ends[1:])
        self._own = list(zip(counts, spans, strict=True))[self._group.rank() :: self._group.size()]
        self._rows = to_device(np.flatnonzero(places[rows] >= 0), encoder.device)
        self._places = to_device(places[rows][places[rows] >= 0], encoder.device)
        self._graphs: list[Tensor] = []  # the features of its own images, unless they are recomputed
        self._deepstack: list[Tensor] = []  # each is a leaf, since a recomputed layer runs a backward pass of its own

    def spliced(self, embeddings: Tensor) -> Tensor:
        """Return the rank's embeddings, [rows, 1, hidden], with the images' features in their rows."""
        if self._encoder.tower.trained and torch.is_grad_enabled():
            output: Tensor = _Splice.apply(embeddings, self, *self._encoder.module.parameters())  # type: ignore[no-untyped-call]
            return output
        return self.forward(embeddings, trained=False)

    def with_deepstack(self, layer: int, hidden: Tensor) -> Tensor:
        """Add the features that Qwen3-VL adds to the output of one of its first layers."""
        return hidden.index_add(0, self._rows, self._deepstack[layer]) if self._table_rows else hidden

    def forward(self, embeddings: Tensor, trained: bool) -> Tensor:
        if not self._table_rows:
            return embeddings.clone() if trained else embeddings
        table = embeddings.new_zeros(self._table_rows, 1 + self._encoder.tower.deepstack, embeddings.shape[-1])
        for key, span in self._own:
            with torch.set_grad_enabled(trained and not self._recompute):
                features = self._encoder.features(key, span.stop - span.start)
            self._graphs += [features] if features.requires_grad else []
            table[span] = features.detach()
        first, *deepstack = self._summed(table)[self._places].split(1, 1)
        self._deepstack = [features.detach().requires_grad_(trained) for features in deepstack]
        return embeddings.index_copy(0, self._rows, first)

    def backward(self, grad: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the gradients of the embeddings and of the tower's parameters, given that of `spliced`."""
        parameters = list(self._encoder.module.parameters())
        totals = [torch.zeros_like(parameter, dtype=torch.float32) for parameter in parameters]
        if self._table_rows:
            levels = [grad[self._rows], *(torch.zeros_like(x) if x.grad is None else x.grad for x in self._deepstack)]
            table = grad.new_zeros(self._table_rows, len(levels), grad.shape[-1], dtype=torch.float32)
            self._summed(table.index_add_(0, self._places, torch.cat(levels, 1).float()))
            for key, span in self._own:
                with torch.enable_grad():
                    features = self._graphs.pop(0) if self._graphs else self._encoder.features(key, len(table[span]))
                found = torch.autograd.grad(features, parameters, table[span].to(grad.dtype), materialize_grads=True)
                torch._foreach_add_(totals, found)
        return grad.index_fill(0, self._rows, 0), [total.to(grad.dtype) for total in totals]

    def _summed(self, table: Tensor) -> Tensor:
        if self._group.size() > 1:
            dist.all_reduce(table, group=self._group)
        return table


class _Splice(torch.autograd.Function):
    """Gives all of the tower's gradients at once, and zeros on a rank that has no image.

    Megatron reduces a bucket as soon as its last gradient arrives, so they must arrive in one order on all ranks.
    """

    @staticmethod
    def forward(ctx: Any, embeddings: Tensor, tower_pass: TowerPass, *_parameters: Tensor) -> Tensor:
        ctx.tower_pass = tower_pass
        return tower_pass.forward(embeddings, trained=True)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        of_embeddings, of_parameters = ctx.tower_pass.backward(grads[0])
        return of_embeddings, None, *of_parameters
