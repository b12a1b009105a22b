"""One rank of a model in training. A back end supplies the passes; packing, loss and weighting are all here."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from megarl.algorithms.objectives import Objective
from megarl.cluster.devices import DeviceKind, give_back_free_memory
from megarl.cluster.transfers import to_device
from megarl.config.fields import Offloaded
from megarl.config.schema import LearnerConfig
from megarl.data.batching import MicroBatch
from megarl.data.packing import Pack, pack
from megarl.errors import RunError
from megarl.learners.flops import peak_flops
from megarl.learners.lora import Adapter
from megarl.learners.offload import Offloader
from megarl.learners.optimizer import Optimizer, ParameterShards
from megarl.learners.tally import Tally, Totals
from megarl.models.architecture import Architecture
from megarl.trajectory import Floats, Sampling, Trajectory
from megarl.weights.adapters import adapter_of
from megarl.weights.files.folder import ModelFolder
from megarl.weights.files.loading import loader
from megarl.weights.layout import Box, slices
from megarl.weights.sync.buckets import Read, in_words

Outputs = dict[tuple[int, int, int], Floats]
OffloadPart = Literal["weights", "optimizer"]  # the optimizer includes the gradients
# Given a pack and the head's outputs (log-probs and entropy, or values), returns the loss to differentiate.
PackLoss = Callable[[Pack, tuple[Tensor, ...]], Tensor]


@dataclass(frozen=True)
class LearnerSpec:
    model: ModelFolder
    config: LearnerConfig
    dtype: str
    device: DeviceKind
    sampling: Sampling
    role: Literal["actor", "critic", "reference", "reward", "judge"] = "actor"
    frozen: bool = False  # it has no gradients or optimizer
    alone: bool = False  # no other model or engine needs its place on the devices
    resuming: bool = False  # a checkpoint will fill what is trained, so the model's weights may go unread
    seed: int = 0  # of a new adapter

    @property
    def architecture(self) -> Architecture:
        return self.model.architecture.with_scalar_head() if self.role == "critic" else self.model.architecture

    @property
    def trains_weights(self) -> bool:
        """The model's own, and not an adapter's."""
        return not self.frozen and self.config.lora is None

    @property
    def saved(self) -> Architecture:
        """The tensors that a checkpoint holds."""
        return adapter_of(self.architecture, self.config.lora) if self.config.lora else self.architecture

    @property
    def max_tokens(self) -> int:
        """The longest sequence that both the model and a micro-batch can take."""
        return self.config.longest_sequence(self.architecture.context)

    @property
    def offloaded(self) -> frozenset[Offloaded]:
        return self.config.offloaded(self.device, self.alone)


class Learner(ABC):
    parameter_shards: ParameterShards  # of the model's own weights
    optimizer: Optimizer  # unless it is frozen
    adapter: Adapter | None = None

    def __init__(self, spec: LearnerSpec, device: torch.device) -> None:
        self.spec, self.device = spec, device
        self._stepped = False  # the latest update got as far as changing the weights
        self._offloaders: dict[OffloadPart, Offloader] = {
            "weights": Offloader(not spec.trains_weights),
            "optimizer": Offloader(),
        }

    def packs_sequences(self) -> bool:
        """If not, a micro-batch must hold one trajectory."""
        return True

    def peak_flops(self) -> float:
        return peak_flops(self.device, getattr(torch, self.spec.dtype))

    def reader(self) -> Read:
        """Of the weights that engines and exports get: with any adapter merged in, and constants as their bits."""
        layout, parameters, _, constants = self.parameter_shards
        pieces, dtype = layout.by_parameter() if self.adapter else {}, getattr(torch, self.spec.dtype)

        def read(name: str, box: Box) -> Tensor:
            weights = (in_words(parameters[name], dtype) if name in constants else parameters[name].detach())[
                slices(box)
            ]
            return self.adapter.merged(weights, box, pieces[name].pieces) if self.adapter else weights

        return read

    def base_outputs(self, micro_batches: Sequence[MicroBatch]) -> Outputs:
        """`outputs` without the adapter."""
        assert self.adapter is not None
        self.adapter.enabled = False
        try:
            return self.outputs(micro_batches)
        finally:
            self.adapter.enabled = True

    def outputs(self, micro_batches: Sequence[MicroBatch]) -> Outputs:
        """Log-probs or values at sampled tokens, by group, sample and segment. Empty before the last stage."""
        self._check_present("weights")
        order: list[Trajectory] = []
        kept = [torch.empty(0, device=self.device)]

        def keep(packed: Pack, outputs: tuple[Tensor, ...]) -> Tensor:
            order.extend(packed.trajectories)
            kept.append(outputs[0])
            return outputs[0].new_zeros(())

        with torch.no_grad():
            self._run(self._pack(micro_batches), keep, backward=False)
        parts = np.split(torch.cat(kept).cpu().numpy(), np.cumsum([t.sampled_count for t in order], dtype=int))
        return {(t.group, t.sample, t.segment): part for t, part in zip(order, parts, strict=False)}

    def update(self, micro_batches: Sequence[MicroBatch], objective: Objective, lr: float) -> Totals:
        """One optimizer update from the sum of all ranks' weighted losses."""
        self._stepped = False
        self._check_present("weights", "optimizer")
        tally = Tally()

        def loss(packed: Pack, outputs: tuple[Tensor, ...]) -> Tensor:
            weights, *columns = to_device(_token_fields(packed, ["token_weight", *objective.fields]), self.device)
            lengths = [trajectory.sampled_count for trajectory in packed.trajectories]
            sequence = to_device(np.repeat(np.arange(len(lengths)), lengths), self.device)
            terms = objective(outputs, dict(zip(objective.fields, columns, strict=True)), sequence)
            tally.add(terms, weights)
            return torch.sum(terms.loss * weights)

        with self.adapter.summing_gradients() if self.adapter else contextlib.nullcontext():
            overall = self._run(self._pack(micro_batches), loss, backward=True)
        grad_norm = self.optimizer.grad_norm()
        if math.isfinite(grad_norm):
            limit = self.spec.config.optimizer.max_grad_norm or math.inf
            self._stepped = True
            self.optimizer.step(lr, min(limit / (grad_norm + 1e-6), 1.0))
        return tally.totals(grad_norm, overall)

    def last_update_stepped(self) -> bool:
        """False if the latest update was skipped, or failed before the optimizer's step."""
        return self._stepped

    def offload(self, part: OffloadPart) -> None:
        """As much of it as the recipe offloads. Gradients are dropped, since each update begins by zeroing them."""

        def leaving(kind: Offloaded) -> Iterable[Tensor]:
            if kind not in self.spec.offloaded or (self.spec.frozen and kind != "weights"):
                return ()
            if kind == "weights":
                return self.parameter_shards.parameters.values()
            return self.optimizer.on_device if kind == "optimizer" else self.optimizer.gradients()

        if part == "weights":
            self.require()
        self._offloaders[part].offload(leaving(part), leaving("gradients") if part == "optimizer" else ())
        give_back_free_memory(self.device.type)

    def restore(self, part: OffloadPart) -> None:
        self._offloaders[part].restore()

    def require(self, *parts: OffloadPart) -> None:
        """Before anything but a pass touches these parts."""
        self._check_present(*parts)
        if not self.spec.frozen:
            self.optimizer.settle()

    def _check_present(self, *parts: OffloadPart) -> None:
        """Reading freed storage would crash the process, with no message."""
        for part in parts:
            if self._offloaders[part].away:
                raise RunError(f"the learner's {part} must be restored from the host first")

    def _pack(self, micro_batches: Sequence[MicroBatch]) -> list[Pack]:
        return [pack(micro_batch, self.spec.config.parallel.row_multiple) for micro_batch in micro_batches]

    def _load(self, parameter_shards: ParameterShards) -> None:
        if not (self.spec.resuming and self.spec.trains_weights):
            loader(self.spec.model)(parameter_shards.layout, parameter_shards.parameters)

    @abstractmethod
    def _run(self, packs: list[Pack], loss: PackLoss, backward: bool) -> dict[str, float]:
        """With `backward`, leaves the gradient of the losses summed over all packs and ranks. Returns metrics."""


def _token_fields(packed: Pack, names: Sequence[str]) -> Floats:
    """These attributes of the pack's trajectories, [names, sampled]. One that is not set is NaN."""
    fields = np.empty((len(names), len(packed.labels)), np.float32)
    start = 0
    for trajectory in packed.trajectories:
        for row, name in zip(fields[:, start : start + trajectory.sampled_count], names, strict=True):
            row[:] = np.nan if (value := getattr(trajectory, name)) is None else value
        start += trajectory.sampled_count
    return fields
