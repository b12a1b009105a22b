"""One rank of a model in training. A back end supplies the passes; packing, loss and weighting are all here."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megarl.algorithms.objectives import Objective
from megarl.cluster.devices import DeviceKind, give_back_free_memory
from megarl.cluster.object_store import ObjectReference
from megarl.cluster.tracebacks import traceback_text
from megarl.cluster.transfers import to_device
from megarl.config.fields import Offloaded
from megarl.config.roles import ACTOR, Role
from megarl.config.schema import LearnerConfig
from megarl.data.batching import MicroBatch
from megarl.data.images.processor import ImageProcessor
from megarl.data.packing import Pack, pack
from megarl.errors import RunError
from megarl.learners.flash_versions import fastest_flash_attention, using_flash_attention
from megarl.learners.flops import pack_flops, peak_flops, update_work
from megarl.learners.head import LOG_PROBS, Readout, TeacherHead, as_bits
from megarl.learners.lora import Adapter
from megarl.learners.metrics import LossMeter, LossTotals, StepReport
from megarl.learners.offload import Offloader
from megarl.learners.optimizer import Optimizer, ParameterShards
from megarl.learners.rows import select_rows
from megarl.models.architecture import Architecture, TensorSet
from megarl.models.layout import Box, Piece, slices
from megarl.operators.cpu_products import fastest_products
from megarl.operators.vision import ImageEncoder
from megarl.sample import Sample
from megarl.trajectory import Floats, Sampling
from megarl.weights.adapters import adapter_of
from megarl.weights.files.folder import ModelFolder
from megarl.weights.files.loading import load_tower, loader
from megarl.weights.sync.buckets import Read

OffloadPart = Literal["weights", "optimizer"]  # the optimizer includes the gradients
# Given a pack and the head's outputs for its predictions (log-probs and entropy, or values), returns the loss.
PackLoss = Callable[[Pack, tuple[Tensor, ...]], Tensor]
StoredBits = ObjectReference[NDArray[np.uint8]]  # a matrix, as `as_bits` gives it
# On a CPU with nothing to offload, the next step would only fault freed pages in again. But a heap that is never
# trimmed grows as it fragments.
_OFFLOADS_BETWEEN_TRIMS = 20


@dataclass(frozen=True)
class LearnerSpec:
    """All that a rank needs to build its part of one model."""

    model: ModelFolder
    config: LearnerConfig
    dtype: str
    device: DeviceKind
    sampling: Sampling
    role: Role = ACTOR
    frozen: bool = False  # it has no gradients or optimizer
    alone: bool = False  # no other model or engine needs its place on the devices
    resuming: bool = False  # a checkpoint will fill what is trained, so the model's weights may go unread
    seed: int = 0  # of a new adapter
    classifier: bool = False  # the actor is trained as a reward model
    images: ImageProcessor | None = None  # if the run has any

    @property
    def architecture(self) -> Architecture:
        """The stored model's architecture, with a new value head if one is to be trained."""
        stored, is_critic = self.model.architecture_in_run, self.role.trained and self.role.head == "scalar"
        if stored.tower and stored.tower.trained and not self.trains_weights:
            stored = replace(stored, tower=replace(stored.tower, trained=False))
        return stored.with_scalar_head() if is_critic or self.classifier else stored

    @property
    def trains_weights(self) -> bool:
        """Whether the model's own weights are trained, which they are not if it is frozen or has a LoRA adapter."""
        return not self.frozen and self.config.lora is None

    @property
    def changing(self) -> Architecture:
        """The model without a vision tower that is frozen, and so goes from file to file as it is."""
        model = self.architecture
        return model if model.tower and model.tower.trained else model.language_model

    @property
    def saved(self) -> TensorSet:
        """The tensors that a checkpoint holds."""
        return adapter_of(self.architecture, self.config.lora) if self.config.lora else self.changing

    def image_encoder(self, module: Any) -> ImageEncoder:
        """Return the encoder for this model's tower, which `module` computes."""
        tower = self.architecture.tower
        assert tower is not None and self.images is not None
        return ImageEncoder(module, tower, self.images, None if tower.trained else self.model.tower_source)

    @property
    def max_tokens(self) -> int:
        """The longest sequence that both the model and a micro-batch can take."""
        return self.config.longest_sequence(self.architecture.context)

    @property
    def wave(self) -> int:
        """The number of micro-batches in a pass must be a multiple of this, as an interleaved pipeline demands."""
        parallel = self.config.parallel
        return parallel.pp if parallel.vpp > 1 else 1

    @property
    def offloaded(self) -> frozenset[Offloaded]:
        """What leaves the devices while another model or an engine uses them."""
        return self.config.offloaded(self.device, self.alone)


class Learner(ABC):
    """One rank's part of a model. All ranks of the model get each call together."""

    parameter_shards: ParameterShards  # of the model's own weights
    optimizer: Optimizer  # unless it is frozen
    adapter: Adapter | None = None

    def __init__(self, spec: LearnerSpec, device: torch.device) -> None:
        self.spec, self.device = spec, device
        self._work = update_work(spec.architecture, spec.trains_weights)
        self._stepped = False  # the latest `optim_step` got as far as changing the weights
        self._gradient_state: Literal["none", "local", "reduced"] = "none"
        self._offloaders: dict[OffloadPart, Offloader] = {
            "weights": Offloader(not spec.trains_weights),
            "optimizer": Offloader(),
        }
        self._offloaded_gradient = Offloader()
        self._offloads = 0
        self._teacher_heads: dict[str, TeacherHead] = {}  # on the host, by the teacher's name
        has_flash = (spec.device, spec.dtype) == ("cuda", "bfloat16")
        self._flash_attention = fastest_flash_attention(spec.architecture, device) if has_flash else None

    def packs_sequences(self) -> bool:
        """Whether a micro-batch may hold several samples."""
        return True

    def has_plain_head(self) -> bool:
        """Whether the logits are the last hidden states times a matrix, and nothing more."""
        return True

    def peak_flops(self) -> float:
        return peak_flops(self.device, getattr(torch, self.spec.dtype))

    def reader(self) -> Read:
        """Return a function that reads the weights as engines and exports get them, with any adapter merged in."""
        layout, parameters, _, _ = self.parameter_shards
        adapted = defaultdict[str, list[Piece]](list)
        for piece in (piece for piece in layout.pieces if self.adapter and self.adapter.adapts(piece.tensor)):
            adapted[piece.parameter].append(piece)

        def read(name: str, box: Box) -> Tensor:
            weights = parameters[name].detach()[slices(box)]
            return self.adapter.merged(weights, box, adapted[name]) if self.adapter else weights

        return read

    def outputs(self, micro_batches: Sequence[MicroBatch]) -> list[Floats]:
        """Return each sample's log-probs or values at its trained tokens, in the order given.

        Ranks before the last pipeline stage return an empty list.
        """
        return [table[:, 0] for table in self.readings(micro_batches, LOG_PROBS)]

    def readings(
        self, micro_batches: Sequence[MicroBatch], readout: Readout, teacher: str | None = None, adapted: bool = True
    ) -> list[Floats]:
        """Do as `outputs`, but return [trained, outputs]: the log-probs or values, and then what `readout` asks for.

        With `adapted=False` the LoRA adapter is switched off.
        """
        packed_order, kept = list[Sample](), list[Tensor]()

        def keep(packed: Pack, outputs: tuple[Tensor, ...]) -> None:
            packed_order.extend(packed.samples)
            kept.append(torch.stack([outputs[0], *outputs[2:]], 1))  # nothing reads the entropy

        if self.adapter:
            self.adapter.enabled = adapted
        try:
            self._read(micro_batches, self._with_head(readout, teacher), keep)
        finally:
            if self.adapter:
                self.adapter.enabled = True
        by_sample = dict(_by_sample(packed_order, torch.cat(kept).cpu().numpy())) if kept else {}
        return [by_sample[sample] for micro_batch in micro_batches for sample in micro_batch] if by_sample else []

    def hidden_states(self, micro_batches: Sequence[MicroBatch], stores: bool) -> list[StoredBits]:
        """Compute the last hidden states at each sample's trained tokens. A rank that `stores` them returns handles."""
        stored: dict[Sample, StoredBits] = {}

        def keep(packed: Pack, outputs: tuple[Tensor, ...]) -> None:
            if stores and packed.samples:
                by_sample = _by_sample(packed.samples, as_bits(outputs[0]))
                stored.update((sample, ObjectReference(rows)) for sample, rows in by_sample)

        self._read(micro_batches, Readout(hidden_states=True), keep)
        return [stored[sample] for micro_batch in micro_batches for sample in micro_batch] if stores else []

    def stored_part(self, piece: Piece | None) -> StoredBits | None:
        """Put a piece of this rank's weights into the object store, in the run's type."""
        if piece is None:
            return None
        self.require("weights")
        part = self.reader()(piece.parameter, piece.locate(piece.box))
        return ObjectReference(as_bits(part.to(getattr(torch, self.spec.dtype), copy=True)))

    def keep_teacher_head(
        self, teacher: str, temperature: float, shape: tuple[int, ...], parts: Sequence[tuple[Box, StoredBits]]
    ) -> None:
        """Fetch the rows of a teacher's head that this rank's own head has too, and keep them on the host."""
        held_rows, dtype = self._head_rows(), getattr(torch, self.spec.dtype)
        rows = range(held_rows.start, min(held_rows.stop, shape[0]))
        head = torch.empty(len(rows), shape[1], dtype=dtype)
        self._teacher_heads[teacher] = TeacherHead(head, temperature)
        for ((start, stop), _), stored in parts:
            first, last = max(start, rows.start), min(stop, rows.stop)
            if first < last:
                bits = torch.tensor(stored.open()[first - start : last - start])
                head[first - rows.start : last - rows.start] = bits.view(dtype)

    def forward_backward(
        self,
        micro_batches: Sequence[MicroBatch],
        objective: Objective,
        last: bool,
        readout: Readout = LOG_PROBS,
        teacher: str | None = None,
    ) -> LossTotals:
        """Add the gradient of these samples' weighted losses to the gradient since the last `optim_step`.

        If this is the `last` call before that step, gradients are summed over ranks during its backward pass.
        `teacher` names the model whose hidden states the samples have, if `readout` asks for a divergence.
        """
        self._check_present("weights", "optimizer")
        if self._gradient_state == "reduced":
            raise RunError("the gradient is already summed over ranks, so an optimizer step must come first")
        if self._gradient_state == "none":
            self._zero_grad()
        self._gradient_state, meter = "local", LossMeter()

        def loss(packed: Pack, outputs: tuple[Tensor, ...]) -> Tensor:
            weights, *columns = to_device(_weights_and_columns(packed, objective.columns), self.device)
            lengths = [sample.trained_tokens for sample in packed.samples]
            sequence = to_device(np.repeat(np.arange(len(lengths)), lengths), self.device)
            by_token = self._by_token(packed, outputs)
            try:
                terms = objective(by_token, dict(zip(objective.columns, columns, strict=True)), sequence)
            except Exception as error:  # raising here would leave the other ranks waiting in a collective
                meter.failure = meter.failure or traceback_text(error)
                return zero_loss(packed, outputs)
            meter.add(terms, weights)
            return torch.sum(terms.loss * weights)

        packs = self._pack(micro_batches)
        with self._fastest_kernels():
            self._run(packs, loss, backward=True, reduce=last, readout=self._with_head(readout, teacher))
        if last:
            self._finish_reduction()
        return meter.totals(sum(packed.real_rows for packed in packs), pack_flops(self._work, packs))

    def receive(self, objective: Objective) -> None:  # noqa: B027
        """Do nothing. The call shows that a user's loss function can be sent to this rank's process."""

    def optim_step(self, lr: float, scale: float) -> StepReport:
        """Multiply the gradient by `scale`, clip it, and update the weights. A non-finite gradient is skipped."""
        self._stepped = False
        self._check_present("weights", "optimizer")
        if self._gradient_state == "none":
            raise RunError("there is no gradient to step with")
        self._reduce_if_local()
        self._gradient_state = "none"
        grad_norm = self.optimizer.grad_norm() * scale
        if math.isfinite(grad_norm):
            limit = self.spec.config.optimizer.max_grad_norm or math.inf
            self._stepped = True
            self.optimizer.step(lr, scale * min(limit / (grad_norm + 1e-6), 1.0))
        return StepReport(grad_norm, self._model_metrics(scale))

    def discard_gradient(self) -> None:
        self._reduce_if_local()  # FSDP2 keeps a gradient out of reach until it has been reduced
        self._gradient_state = "none"

    def last_update_stepped(self) -> bool:
        """Return False if the latest `optim_step` was skipped, or failed before it could change a weight."""
        return self._stepped

    def offload(self, part: OffloadPart) -> None:
        """Move as much of `part` to the host as the recipe offloads.

        Gradient buffers are freed without a copy, unless they hold a gradient that awaits its `optim_step`.
        """
        if part == "weights":
            self.require()
            self._offloaders[part].offload(self._offloadable("weights"))
        elif self._gradient_state == "none":
            self._offloaders[part].offload(self._offloadable("optimizer"), discard=self._offloadable("gradients"))
        else:
            self._offloaders[part].offload(self._offloadable("optimizer"))
            self._offloaded_gradient.offload(self._offloadable("gradients"))
        self._offloads += 1
        if self.device.type == "cuda" or self.spec.offloaded or self._offloads % _OFFLOADS_BETWEEN_TRIMS == 0:
            give_back_free_memory(self.device.type)

    def restore(self, part: OffloadPart) -> None:
        """Bring `part` back to the device."""
        self._offloaders[part].restore()
        if part == "optimizer":
            self._offloaded_gradient.restore()
            self._offloaded_gradient = Offloader()  # frees the host copy, which few steps need

    def require(self, *parts: OffloadPart) -> None:
        """Check that these parts are on the device, and wait for updated weights that are still being gathered.

        Call this before anything other than a forward or backward pass touches the weights or the optimizer.
        """
        self._check_present(*parts)
        if not self.spec.frozen:
            self.optimizer.wait_for_weights()

    def _offloadable(self, kind: Offloaded) -> Iterable[Tensor]:
        if kind not in self.spec.offloaded or (self.spec.frozen and kind != "weights"):
            return ()
        if kind == "weights":
            return self.parameter_shards.parameters.values()
        return self.optimizer.on_device if kind == "optimizer" else self.optimizer.gradients()

    def _check_present(self, *parts: OffloadPart) -> None:
        """Raise RunError if a part is offloaded. Reading its freed storage would crash the process with no message."""
        for part in parts:
            if self._offloaders[part].away or (part == "optimizer" and self._offloaded_gradient.away):
                raise RunError(f"the learner's {part} must be restored from the host first")

    def _read(
        self, micro_batches: Sequence[MicroBatch], readout: Readout, keep: Callable[[Pack, tuple[Tensor, ...]], None]
    ) -> None:
        """Make a forward pass, and give `keep` each pack with the head's outputs for each of its trained tokens."""

        def no_loss(packed: Pack, outputs: tuple[Tensor, ...]) -> Tensor:
            keep(packed, self._by_token(packed, outputs))
            return outputs[0].new_zeros(())

        self._check_present("weights")
        with torch.no_grad(), self._fastest_kernels():
            self._run(self._pack(micro_batches), no_loss, backward=False, readout=readout)

    def _with_head(self, readout: Readout, teacher: str | None) -> Readout:
        """Add a teacher's head to a readout. It is on the device for as long as that readout is kept."""
        if teacher is None:
            return readout
        weight, temperature = self._teacher_heads[teacher]
        return replace(readout, teacher_head=TeacherHead(weight.to(self.device), temperature))

    def _pack(self, micro_batches: Sequence[MicroBatch]) -> list[Pack]:
        return [pack(micro_batch, self.spec.config.parallel.row_multiple) for micro_batch in micro_batches]

    def _fastest_kernels(self) -> contextlib.AbstractContextManager[None]:
        if self._flash_attention is not None:
            return using_flash_attention(self._flash_attention)
        is_fp32_on_cpu = self.spec.device == "cpu" and self.spec.dtype == "float32"
        return fastest_products(self.spec.architecture.hidden) if is_fp32_on_cpu else contextlib.nullcontext()

    def _by_token(self, packed: Pack, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Repeat the head's outputs, which it computes once for each distinct prediction, for each trained token."""
        predictions = to_device(packed.predictions, self.device)
        return tuple(select_rows(output, predictions) for output in outputs)

    def _load(self, parameter_shards: ParameterShards) -> None:
        if not (self.spec.resuming and self.spec.trains_weights):
            loader(self.spec.model)(parameter_shards.layout, parameter_shards.parameters)
        if self.spec.model.tower:
            load_tower(self.spec.model, parameter_shards.layout, parameter_shards.parameters)

    def _reduce_if_local(self) -> None:
        """Sum the gradient over ranks, if no `forward_backward` call was marked as the last.

        Both back ends start their reductions from hooks in a backward pass, so this runs one on an empty micro-batch.
        """
        if self._gradient_state == "local":
            if self.spec.trains_weights and self._defers_reduction():
                self._run(self._pack([[]] * self.spec.wave), zero_loss, backward=True, reduce=True)
            self._finish_reduction()

    def _finish_reduction(self) -> None:
        if self.adapter:
            self.adapter.reduce_gradient()
        self._gradient_state = "reduced"

    def _zero_grad(self) -> None:
        if self.adapter:
            self.adapter.zero_grad()

    def _defers_reduction(self) -> bool:
        """Whether a backward pass with `reduce=False` leaves any summing over ranks undone."""
        return True

    def _model_metrics(self, scale: float) -> dict[str, float]:
        """Return what the model's layers measured since `_zero_grad`. Losses are multiplied by `scale`."""
        return {}

    @abstractmethod
    def _head_rows(self) -> range:
        """Return the tokens whose logits this rank computes."""

    @abstractmethod
    def _run(
        self, packs: list[Pack], loss: PackLoss, backward: bool, reduce: bool = False, readout: Readout = LOG_PROBS
    ) -> None:
        """Pass each pack through the model and `loss`.

        `backward` adds the losses' gradient to the rank's own, and `reduce` then sums that over the ranks.
        """


def zero_loss(_: Pack, outputs: tuple[Tensor, ...]) -> Tensor:
    """A loss whose backward pass reaches every layer, and adds nothing to the gradient."""
    return outputs[0][:0].sum()


def _by_sample(samples: Sequence[Sample], by_token: NDArray[Any]) -> Iterator[tuple[Sample, NDArray[Any]]]:
    """Pair each sample with its rows of an array that has one for each of the samples' trained tokens."""
    ends = np.cumsum([sample.trained_tokens for sample in samples], dtype=int)
    return zip(samples, np.split(by_token, ends), strict=False)


def _weights_and_columns(packed: Pack, names: Sequence[str]) -> Floats:
    """Return each trained token's weight and these columns, [1 + names, trained]. A missing column is NaN."""
    table = np.empty((1 + len(names), len(packed.predictions)), np.float32)
    start = 0
    for sample in packed.samples:
        assert sample.weight is not None
        rows = table[:, start : start + sample.trained_tokens]
        rows[0] = sample.weight
        for row, name in zip(rows[1:], names, strict=True):
            row[:] = sample.columns.get(name, np.nan)
        start += rows.shape[1]
    return table
