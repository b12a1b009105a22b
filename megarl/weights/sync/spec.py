"""Which engine rank sits on which device, and so what a weight sync has to move."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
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
from megarl.weights.layouts.fp8 import engine_with_scales, fp8_types, quantised_tensors, trainer_with_scales
from megarl.weights.layouts.trainers import trainer_layouts
from megarl.weights.sync.plan import Round, Transfer
from megarl.weights.sync.relay import relayed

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
    fp8: bool = False  # the engines hold their large matrices in blocks of FP8

    def __getstate__(self) -> dict[str, Any]:
        derived = ("quantised", "types", "sources", "ranks", "targets")
        return {name: value for name, value in vars(self).items() if name not in derived}

    @functools.cached_property
    def quantised(self) -> frozenset[str]:
        """The tensors that travel, and that the engines hold, in FP8."""
        return quantised_tensors(self.model, self.engine) if self.fp8 else frozenset()

    @functools.cached_property
    def types(self) -> TensorTypes:
        return fp8_types(self.model.types(self.dtype), self.quantised)

    @functools.cached_property
    def members(self) -> list[int]:
        return list(dict.fromkeys([*self.placement.of("actor"), *self.placement.of("rollout")]))

    @functools.cached_property
    def sources(self) -> list[Layout]:
        """The trainer weights that each member holds."""
        trainers = len(self.placement.of("actor"))
        layouts = trainer_layouts(self.model, trainers, self.trainer)
        scaled = {layout: trainer_with_scales(layout, self.quantised) for layout in dict.fromkeys(layouts)}
        return [scaled[layout] for layout in layouts] + [Layout({})] * (len(self.members) - trainers)

    @functools.cached_property
    def ranks(self) -> list[Layout]:
        """The layout of each rank of an engine replica."""
        layouts = (ENGINE_LAYOUTS[self.engine_name](self.model, self.engine, rank) for rank in range(self.engine.tp))
        return [engine_with_scales(layout, self.quantised) for layout in layouts]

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

    def plan(self, bucket_mib: float) -> Callable[[int], list[Round]]:
        """Schedule the sync, and return a function that spells out one member's rounds.

        In split placement the trainer fills only the first replica, and the others get its inboxes by relay.
        """
        chains = list(zip(*self.replicas, strict=True)) if self.placement.split else []
        relaying = {member for chain in chains for member in chain[1:]}
        empty = Layout({})
        transfers = self._transfers(bucket_mib, [empty if m in relaying else t for m, t in enumerate(self.targets)])

        def direct(member: int) -> list[Round]:
            return [step for transfer in transfers for step in transfer.rounds(member)]

        def rounds(member: int) -> list[Round]:
            for chain in chains:
                if member in chain:
                    return relayed(direct(chain[0]), chain, chain.index(member))
            relay_rounds = len(self.replicas) - 1 if chains else 0  # in which the trainer's devices are idle
            return direct(member) + [Round() for _ in range(relay_rounds)]

        return rounds

    def _transfers(self, bucket_mib: float, targets: Sequence[Layout]) -> list[Transfer]:
        """Return transfers that fill the targets in turn.

        Staged tensors go a few layers at a time, so that an engine holds few half-done ones.
        """
        nodes, size = [device // self.placement.devices_per_node for device in self.members], int(bucket_mib * 2**20)
        parts = [targets]
        if self.staged:
            sizes = self.types.parameter_bytes(whole_layout(self.model))
            groups = usual_form(self.model).groups(self.model)
            batches = (whole_layout(self.model, names) for names in in_batches(groups, size, sizes))
            parts = [[batch if target.shapes else target for target in targets] for batch in batches]
        return [Transfer(self.sources, part, self.types, nodes, size // INBOXES) for part in parts]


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
