"""One device's part in a weight sync."""

from dataclasses import dataclass, replace
from pathlib import Path

from megarl.cluster.allocator import shareable_memory
from megarl.learners.learner import Learner
from megarl.learners.world import World
from megarl.weights.sync.buckets import reader
from megarl.weights.sync.exchange import Exchange
from megarl.weights.sync.receiver import ReceiverSpec
from megarl.weights.sync.spec import INBOXES, SyncSpec


@dataclass(frozen=True)
class SenderSpec:
    sync_spec: SyncSpec
    member: int  # this device's place in it
    bucket_mib: float
    folder: Path  # the model's
    shared: bool  # the engine rank on this device is another process
    bridge: str | None  # in split placement: the rendezvous of both pools


class Sender:
    """One device's part in a weight sync, which moves one bucket in each round.

    It sends the device's trainer shards to its peers, and gathers its engine rank's weights into buffers (inboxes) that
    the engine reads. A device that only generates has no learner, and only receives.
    """

    def __init__(self, learner: Learner | None, world: World, spec: SenderSpec) -> None:
        sync_spec, self._learner = spec.sync_spec, learner
        group = world.bridge(spec.member, len(sync_spec.members), spec.bridge) if spec.bridge else world.exchange_group
        rounds, target = sync_spec.rounds(spec.bucket_mib, spec.member), sync_spec.targets[spec.member]
        read = learner.reader() if learner else reader({})
        with shareable_memory():
            self._exchange = Exchange(read, rounds, group, world.device, INBOXES, spec.shared)
        staged = (spec.folder, sync_spec.model) if sync_spec.staged else None
        self._shared = spec.shared
        self._receiver_spec = ReceiverSpec([], target.shapes, target.filled(), [step.unpack for step in rounds], staged)

    def rounds(self) -> int:
        return len(self._receiver_spec.rounds)

    def write_receiver_spec(self, file: Path) -> None:
        """Write the `ReceiverSpec` for the engine rank on this device, or for its replacement, to `file`."""
        # New handles each time, since torch means a CUDA IPC handle to be opened by one process.
        inboxes = [inbox.handle(self._shared) for inbox in self._exchange.inboxes]
        replace(self._receiver_spec, inboxes=inboxes).leave(file)

    def send_round(self, version: int, index: int) -> int:
        """Fill an inbox of this device, and return the bytes sent to other devices."""
        if self._learner is not None:
            self._learner.require("weights")
        sent = self._exchange.run(index)
        self._exchange.inbox(index).seal(version, index)
        return sent
