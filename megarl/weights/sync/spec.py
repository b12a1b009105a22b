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
from megarl.models.layout import Layout, intersect, volume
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
    itemsize: int
    placement: Placement
    trainer: LearnerConfig
    engine: EngineParallel
    engine_name: str

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("sources", "ranks", "targets")}

    @functools.cached_property
    def members(self) -> list[int]:
        return list(dict.fromkeys([*self.placement.of("actor"), *self.placement.of("rollout")]))

    @functools.cached_property
    def sources(self) -> list[Layout]:
        trainers = len(self.placement.of("actor"))
        layouts = trainer_layouts(self.model.in_words(self.itemsize), trainers, self.trainer)
        return layouts + [Layout({})] * (len(self.members) - trainers)

    @functools.cached_property
    def ranks(self) -> list[Layout]:
        model = self.model.in_words(self.itemsize)
        return [ENGINE_LAYOUTS[self.engine_name](model, self.engine, rank) for rank in range(self.engine.tp)]

    @functools.cached_property
    def replicas(self) -> list[list[int]]:
        """For each engine replica, the member that hosts each of its ranks."""
        first = len(self.members) - len(self.placement.of("rollout"))
        seated = place_replicas(self.sources[first:], self.ranks, self.placement.nodes("rollout"))
        return [[first + index for index in replica] for replica in seated]

    @functools.cached_property
    def targets(self) -> list[Layout]:
        layouts = {member: self.ranks[rank] for replica in self.replicas for rank, member in enumerate(replica)}
        empty = Layout({})
        return [layouts.get(member, empty) for member in range(len(self.members))]

    def minimum_bytes(self) -> int:
        return minimum_elements(self.sources, self.targets) * self.itemsize

    @property
    def staged(self) -> bool:
        """Whether the engine assembles whole tensors for its own loader, and not pieces for its parameters."""
        return self.model.engines.uses_engine_loader and self.engine_name != "transformers"

    def transfer(self, bucket_mib: float, targets: Sequence[Layout] | None = None) -> Transfer:
        nodes = [device // self.placement.devices_per_node for device in self.members]
        elements = int(bucket_mib * 2**20) // self.itemsize // INBOXES
        return Transfer(self.sources, targets or self.targets, nodes, elements)

    def rounds(self, bucket_mib: float, member: int) -> list[Round]:
        """Return one member's rounds.

        Staged tensors go a few layers at a time, so an engine holds few half-done ones.
        """
        if not self.staged:
            return self.transfer(bucket_mib).rounds(member)
        model, rounds = self.model.in_words(self.itemsize), []
        for names in in_batches(model, int(bucket_mib * 2**20) // self.itemsize):
            batch = whole_layout(model, names)
            rounds += self.transfer(bucket_mib, [batch if target.shapes else target for target in self.targets]).rounds(
                member
            )
        return rounds


def shared_elements(source: Layout, target: Layout) -> int:
    """Return how many of the target's elements the source holds."""
    wanted = target.by_tensor
    overlaps = (intersect(ours.box, theirs.box) for ours in source.pieces for theirs in wanted.get(ours.tensor, ()))
    return sum(volume(box) for box in overlaps if box)


def minimum_elements(sources: Sequence[Layout], targets: Sequence[Layout]) -> int:
    """Return how many elements must cross devices under any plan: those that a target's own device lacks."""
    needed, shared = functools.cache(lambda layout: sum(layout.filled().values())), functools.cache(shared_elements)
    return sum(needed(target) - shared(source, target) for source, target in zip(sources, targets, strict=True))


def place_replicas(sources: Sequence[Layout], ranks: Sequence[Layout], nodes: Sequence[int]) -> list[list[int]]:
    """Return each engine replica's devices, by rank: on the fewest nodes, with the most weights already in place."""
    if len(ranks) == 1:
        return [[device] for device in range(len(nodes))]

    from scipy.optimize import linear_sum_assignment  # which takes half a second

    by_node = defaultdict(list)
    for device, node in enumerate(nodes):
        by_node[node].append(device)
    tp, shared = len(ranks), functools.cache(shared_elements)
    seated = []  # seat i is rank i % tp of replica i // tp, and is on the node of device i
    for devices in by_node.values():
        gains = [[shared(sources[device], ranks[seat % tp]) for device in devices] for seat in devices]
        seated += [devices[index] for index in linear_sum_assignment(gains, maximize=True)[1]]
    return [seated[first : first + tp] for first in range(0, len(seated), tp)]
