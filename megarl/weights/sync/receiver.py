"""The receiving side of a plan: an engine rank copies its inbox into its live parameters."""

import pickle
from abc import ABC, abstractmethod
from collections import Counter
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
from megarl.weights.sync.handover import Handover
from megarl.weights.sync.plan import Slot


@dataclass(frozen=True)
class ReceiverSpec:
    """All that one engine rank is told, once, about how its weights will arrive."""

    inboxes: list[BucketHandle]  # which the rounds take in turn
    handover: Path  # the folder of the pipes through which they change hands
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


class InboxReader(ABC):
    """Receives a sync on one engine rank, round by round, as the process of its device fills the inboxes."""

    def __init__(self, spec: ReceiverSpec) -> None:
        self._spec, self._handover = spec, Handover.open(spec.handover)
        self._inboxes = [Bucket.open(handle) for handle in spec.inboxes]

    async def receive(self, sync: int) -> None:
        """Take in all rounds of the sync with this number. After an error, its sender goes on without this rank."""
        try:
            self._begin()
            for index, slots in enumerate(self._spec.rounds):
                if not await self._handover.expect(sync, index):
                    raise RunError(f"the sync's sender stopped at round {index} of {len(self._spec.rounds)}")
                inbox = self._inboxes[index % len(self._inboxes)]
                if (found := inbox.stamp()) != (sync, index):
                    raise RunError(f"the inbox holds (sync, round) {found}, not {(sync, index)}")
                self._load(inbox.data, slots)
                inbox.synchronize()
                self._handover.tell(sync, index)
        except BaseException:
            self._handover.give_up(sync)
            raise

    @abstractmethod
    def check(self) -> None:
        """Raise RunError unless the latest sync has filled all of the engine's parameters."""

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _load(self, inbox: Tensor, slots: list[Slot]) -> None: ...


class Receiver(InboxReader):
    """Copies each inbox into the engine's live parameters, and counts what arrives."""

    def __init__(self, model: nn.Module, spec: ReceiverSpec) -> None:
        super().__init__(spec)
        self._model = model
        self._transposed_stacks = set(filter(None, map(source_of_transposed, spec.shapes)))
        self._parameters = self._live()
        shapes = {name: as_matrix(torch.empty(p.shape, device="meta")).shape for name, p in self._parameters.items()}
        check_shapes(spec.shapes, shapes, "the engine")
        for name, dtype in {(slot.parameter, slot.dtype) for slots in spec.rounds for slot in slots}:
            held = self._parameters[name].dtype
            if held != getattr(torch, dtype) and (held, dtype) != (torch.float32, "bfloat16"):  # which loses nothing
                raise RunError(f"the engine has {name} as {held}, and it is sent as {dtype}")
        self._written: Counter[str] = Counter()
        self.note_addresses()

    def note_addresses(self) -> None:
        """Record the parameters' addresses. They must not move afterwards, since CUDA graphs have captured them."""
        self._addresses = self._live_addresses()

    def _begin(self) -> None:
        self._written.clear()
        for name, parameter in self._parameters.items():
            if self._spec.filled[name] < parameter.numel():  # padding is never sent, and waking leaves garbage in it
                parameter.detach().zero_()

    def _load(self, inbox: Tensor, slots: list[Slot]) -> None:
        unpack(inbox, slots, self._parameters)
        for slot in slots:
            self._written[slot.parameter] += volume(slot.box)

    def check(self) -> None:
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


class StagingReceiver(InboxReader):
    """Receives a model whose sharding in the engine megarl does not know.

    It assembles whole Hugging Face tensors from the inboxes, and hands them to the engine's own `load_weights`.
    """

    def __init__(self, model: Any, spec: ReceiverSpec, folder: Path, architecture: Architecture) -> None:
        super().__init__(spec)
        self._model = model
        form = usual_form(architecture)
        self._as_stored, self._groups = storing(folder, architecture, form), form.groups(architecture)
        self._begin()

    def _begin(self) -> None:
        self._missing, self._waiting = dict(self._spec.filled), list(self._groups)
        self._staged: dict[str, Tensor] = {}
        self._loaded: set[str] = set()

    def _load(self, inbox: Tensor, slots: list[Slot]) -> None:
        for name, box, _, dtype in slots:
            if name not in self._staged:
                self._staged[name] = inbox.new_empty(self._spec.shapes[name], dtype=getattr(torch, dtype))
            self._missing[name] -= volume(box)
        unpack(inbox, slots, self._staged)
        complete = [name for group in self._waiting if not any(map(self._missing.get, group)) for name in group]
        if complete:
            self._waiting = [group for group in self._waiting if any(map(self._missing.get, group))]
            tensors = self._as_stored({name: self._staged.pop(name) for name in complete})
            with torch.no_grad():
                self._loaded |= self._model.load_weights(iter(sorted(tensors.items()))) or set()

    def check(self) -> None:
        for name, missing in self._missing.items():
            if missing:
                expected = self._spec.filled[name]
                raise RunError(f"{name} received {expected - missing} of its {expected} elements")
        # vLLM's models say what they loaded, and most of SGLang's do not.
        if self._loaded and (left := dict(self._model.named_parameters()).keys() - self._loaded):
            raise RunError(f"the engine's loader left out {min(left)}; use rollout.engine=transformers")
