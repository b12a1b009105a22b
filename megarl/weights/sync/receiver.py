"""The receiving side of a plan: an engine rank copies its inbox into its live parameters."""

import pickle
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from megarl.errors import RunError
from megarl.models.architecture import Architecture
from megarl.models.layout import Shape, check_shapes, source_of_transposed, transposed_matrix, volume
from megarl.models.stored_form import usual_form
from megarl.weights.files.hugging_face import storing
from megarl.weights.sync.buckets import Bucket, BucketHandle, as_matrix, unpack
from megarl.weights.sync.plan import Slot


@dataclass(frozen=True)
class ReceiverSpec:
    """All that one engine rank is told, once, about how its weights will arrive."""

    inboxes: list[BucketHandle]  # which the rounds take in turn
    shapes: dict[str, Shape]  # of each parameter, by the rank's layout
    filled: dict[str, int]  # how many elements of each parameter are weights, and not padding
    rounds: list[list[Slot]]
    staged: tuple[Path, Architecture] | None = None  # the model, if its tensors go through the engine's own loader

    def leave(self, file: Path) -> None:
        """Write the spec to a file in the node's private folder. Sending all ranks' specs would swamp the driver."""
        file.write_bytes(pickle.dumps(self))

    @staticmethod
    def collect(file: Path) -> "ReceiverSpec":
        spec: ReceiverSpec = pickle.loads(file.read_bytes())
        file.unlink()
        return spec


class Receiver:
    """Receives a sync on one engine rank: it copies each inbox into the live parameters, and counts what arrives."""

    def __init__(self, model: nn.Module, spec: ReceiverSpec) -> None:
        self._model, self._spec = model, spec
        self._transposed_stacks = set(filter(None, map(source_of_transposed, spec.shapes)))
        self._parameters, self._inboxes = self._live(), [Bucket.open(handle) for handle in spec.inboxes]
        shapes = {name: as_matrix(torch.empty(p.shape, device="meta")).shape for name, p in self._parameters.items()}
        check_shapes(spec.shapes, shapes, "the engine")
        for name, dtype in {(slot.parameter, slot.dtype) for slots in spec.rounds for slot in slots}:
            held = self._parameters[name].dtype
            if torch.promote_types(held, getattr(torch, dtype)) != held:  # copying would round it in silence
                raise RunError(f"the engine has {name} as {held}, and it is sent as {dtype}")
        self._version = -1
        self._written: Counter[str] = Counter()
        self.note_addresses()

    def note_addresses(self) -> None:
        """Record the parameters' addresses. They must not move afterwards, since CUDA graphs have captured them."""
        self._addresses = self._live_addresses()

    def begin(self, version: int) -> None:
        self._version = version
        self._written.clear()
        for name, parameter in self._parameters.items():
            if self._spec.filled[name] < parameter.numel():  # padding is never sent, and waking leaves garbage in it
                parameter.detach().view(-1)[self._spec.filled[name] :].zero_()

    def load(self, index: int) -> None:
        """Copy one round's inbox into the parameters. On return the inbox may be refilled."""
        slots = self._spec.rounds[index]
        _empty_inbox(self._inboxes, self._version, index, slots, self._parameters)
        for slot in slots:
            self._written[slot.parameter] += volume(slot.box)

    def finish(self) -> None:
        addresses = self._live_addresses()
        for name, expected in self._spec.filled.items():
            if self._written[name] != expected:
                raise RunError(f"{name} received {self._written[name]} of its {expected} elements")
            if addresses.get(name) != self._addresses[name]:
                raise RunError(f"the engine moved {name}, so it no longer serves the memory that was written")

    def _live_addresses(self) -> dict[str, int]:
        return {name: parameter.data_ptr() for name, parameter in self._live().items()}

    def _live(self) -> dict[str, Tensor]:
        """Return the engine's parameters under the layout's names. It lists some as their matrices' transposes."""
        stored = {name: buffer for name, buffer in self._model.named_buffers() if name in self._spec.shapes}
        live: dict[str, Tensor] = stored | dict(self._model.named_parameters())
        for stack in self._transposed_stacks & live.keys():
            matrices = enumerate(live.pop(stack).detach())
            live |= {transposed_matrix(stack, index): matrix.T for index, matrix in matrices}
        return live


class StagingReceiver:
    """Receives a sync for an engine whose layout is unknown: it assembles whole tensors, and calls `load_weights`."""

    def __init__(self, model: Any, spec: ReceiverSpec, folder: Path, architecture: Architecture) -> None:
        self._model, self._spec, self._inboxes = model, spec, [Bucket.open(handle) for handle in spec.inboxes]
        form = usual_form(architecture)
        self._as_stored, self._groups = storing(folder, architecture, form), form.groups(architecture)
        self.begin(-1)

    def begin(self, version: int) -> None:
        self._version, self._missing, self._waiting = version, dict(self._spec.filled), list(self._groups)
        self._staged: dict[str, Tensor] = {}
        self._loaded: set[str] = set()

    def load(self, index: int) -> None:
        slots = self._spec.rounds[index]
        for name, box, _, dtype in slots:
            if name not in self._staged:
                self._staged[name] = self._inboxes[0].data.new_empty(
                    self._spec.shapes[name], dtype=getattr(torch, dtype)
                )
            self._missing[name] -= volume(box)
        _empty_inbox(self._inboxes, self._version, index, slots, self._staged)
        complete = [name for group in self._waiting if not any(map(self._missing.get, group)) for name in group]
        if complete:
            self._waiting = [group for group in self._waiting if any(map(self._missing.get, group))]
            tensors = self._as_stored({name: self._staged.pop(name) for name in complete})
            with torch.no_grad():
                self._loaded |= self._model.load_weights(iter(sorted(tensors.items()))) or set()

    def finish(self) -> None:
        for name, missing in self._missing.items():
            if missing:
                expected = self._spec.filled[name]
                raise RunError(f"{name} received {expected - missing} of its {expected} elements")
        # vLLM's models say what they loaded, and most of SGLang's do not.
        if self._loaded and (left := dict(self._model.named_parameters()).keys() - self._loaded):
            raise RunError(f"the engine's loader left out {min(left)}; use rollout.engine=transformers")


def _empty_inbox(
    inboxes: list[Bucket], version: int, index: int, slots: list[Slot], tensors: Mapping[str, Tensor]
) -> None:
    inbox, stamp = inboxes[index % len(inboxes)], (version, index)
    if (found := inbox.stamp()) != stamp:
        raise RunError(f"the inbox holds (version, round) {found}, not {stamp}")
    unpack(inbox.data, slots, tensors)
    inbox.synchronize()
