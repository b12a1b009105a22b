"""Which engine rank sits on which device, and so what a weight sync has to move."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from megarl.config.parallel import EngineParallel
from megarl.config.placement import Placement
from megarl.config.schema import LearnerConfig
from megarl.models.architecture import Architecture
from megarl.models.dtypes import TensorTypes
from megarl.models.layout import Layout, intersect, volume
from megarl.models.stored_form import usual_form
from megarl.weights.layouts.cuts import in_batches, whole_layout
from megarl.weights.layouts.engines import ENGINE_LAYOUTS
from megarl.weights.layouts.trainers import trainer_layouts
from megarl.weights.sync.plan import Round, Transfer

INBOXES = 2  # that a device's receiving bucket is cut into: the engine empties one while the other fills


@dataclass(frozen=True)
class SyncSpec:
    """All that decides a weight sync.

    Each rank derives the plan from it, so it is kept small when pickled. Its `members` are the actor's devices and
    then, in split placement, the engines'.
    """

    model: Architecture
    dtype: str  # of the weights in the engines
    placement: Placement
    trainer: LearnerConfig
    engine: EngineParallel
    engine_name: str

    def __getstate__(self) -> dict[str, Any]:
        derived = ("types", "sources", "ranks", "targets")
        return {name: value for name, value in vars(self).items() if name not in derived}

    @functools.cached_property
    def types(self) -> TensorTypes:
        return self.model.types(self.dtype)

    @functools.cached_property
    def members(self) -> list[int]:
        return list(dict.fromkeys([*self.placement.of("actor"), *self.placement.of("rollout")]))

    @functools.cached_property
    def sources(self) -> list[Layout]:
        """The trainer weights that each member holds."""
        trainers = len(self.placement.of("actor"))
        layouts = trainer_layouts(self.model, trainers, self.trainer)
        return layouts + [Layout({})] * (len(self.members) - trainers)

    @functools.cached_property
    def ranks(self) -> list[Layout]:
        """The layout of each rank of an engine replica."""
        return [ENGINE_LAYOUTS[self.engine_name](self.model, self.engine, rank) for rank in range(self.engine.tp)]

    @functools.cached_property
    def replicas(self) -> list[list[int]]:
        """For each engine replica, the member that hosts each of its ranks."""
        first = len(self.members) - len(self.placement.of("rollout"))
        seated = place_replicas(self.sources[first:], self.ranks, self.types, self.placement.nodes("rollout"))
        return [[first + index for index in replica] for replica in seated]

    @functools.cached_property
    def targets(self) -> list[Layout]:
        """The engine weights that each member needs."""
        layouts = {member: self.ranks[rank] for replica in self.replicas for rank, member in enumerate(replica)}
        empty = Layout({})
        return [layouts.get(member, empty) for member in range(len(self.members))]

    def minimum_bytes(self) -> int:
        return minimum_bytes(self.sources, self.targets, self.types)

    @property
    def staged(self) -> bool:
        """Whether the engine assembles whole tensors for its own loader, and not pieces for its parameters."""
        return self.engine_name in self.model.engines.own_loaders

    def transfer(self, bucket_mib: float, targets: Sequence[Layout] | None = None) -> Transfer:
        nodes = [device // self.placement.devices_per_node for device in self.members]
        return Transfer(self.sources, targets or self.targets, self.types, nodes, int(bucket_mib * 2**20) // INBOXES)

    def rounds(self, bucket_mib: float, member: int) -> list[Round]:
        """Return one member's rounds.

        Staged tensors go a few layers at a time, so an engine holds few half-done ones.
        """
        if not self.staged:
            return self.transfer(bucket_mib).rounds(member)
        sizes, rounds = self.types.parameter_bytes(whole_layout(self.model)), []
        for names in in_batches(usual_form(self.model).groups(self.model), int(bucket_mib * 2**20), sizes):
            batch = whole_layout(self.model, names)
            targets = [batch if target.shapes else target for target in self.targets]
            rounds += self.transfer(bucket_mib, targets).rounds(member)
        return rounds


def shared_bytes(source: Layout, target: Layout, types: TensorTypes) -> int:
    """Return how many bytes of the target's weights the source holds."""
    total = 0
    for ours in source.pieces:
        for theirs in target.by_tensor.get(ours.tensor, ()):
            if box := intersect(ours.box, theirs.box):
                total += volume(box) * types.itemsize(ours.tensor)
    return total


def minimum_bytes(sources: Sequence[Layout], targets: Sequence[Layout], types: TensorTypes) -> int:
    """Return how many bytes must cross devices under any plan: those that a target's own device lacks."""

    @functools.cache
    def needed(target: Layout) -> int:
        return sum(volume(piece.box) * types.itemsize(piece.tensor) for piece in target.pieces)

    shared = functools.cache(functools.partial(shared_bytes, types=types))
    return sum(needed(target) - shared(source, target) for source, target in zip(sources, targets, strict=True))


def place_replicas(
    sources: Sequence[Layout], ranks: Sequence[Layout], types: TensorTypes, nodes: Sequence[int]
) -> list[list[int]]:
    """Return each engine replica's devices, by rank: on the fewest nodes, with the most weights already in place."""
    if len(ranks) == 1:
        return [[device] for device in range(len(nodes))]

    from scipy.optimize import linear_sum_assignment  # which takes half a second

    by_node = defaultdict(list)
    for device, node in enumerate(nodes):
        by_node[node].append(device)
    tp, shared = len(ranks), functools.cache(functools.partial(shared_bytes, types=types))
    seated = []  # seat i is rank i % tp of replica i // tp, and is on the node of device i
    for devices in by_node.values():
        gains = [[shared(sources[device], ranks[seat % tp]) for device in devices] for seat in devices]
        seated += [devices[index] for index in linear_sum_assignment(gains, maximize=True)[1]]
    return [seated[first : first + tp] for first in range(0, len(seated), tp)]
