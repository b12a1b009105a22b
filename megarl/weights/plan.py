"""Transfer plans: how to fill one layout per device from another, moving as little as possible."""

import functools
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from megarl.errors import RunError
from megarl.weights.layout import Box, Layout, Piece, intersect, volume

MAX_PEERS = 8  # that a device sends to, or receives from, in one round


class Slot(NamedTuple):
    """A box of a parameter, flattened into a bucket from element `offset` on."""

    parameter: str
    box: Box
    offset: int


class Message(NamedTuple):
    """A span of a bucket that goes to, or comes from, one peer."""

    peer: int
    start: int
    stop: int


@dataclass
class Round:
    """One device's part in one round, in the order of its fields."""

    pack: list[Slot] = field(default_factory=list)  # source parameters to the outbox
    sends: list[Message] = field(default_factory=list)
    receives: list[Message] = field(default_factory=list)
    keep: list[Slot] = field(default_factory=list)  # source parameters straight to this device's inbox
    unpack: list[Slot] = field(default_factory=list)  # the inbox to target parameters
    outbox_used: int = 0
    inbox_used: int = 0


class _Copy(NamedTuple):
    source: Piece
    target: Piece
    box: Box  # in the canonical tensor


_Streams = dict[tuple[int, int], deque[_Copy]]  # by sending and receiving device


def plan_transfer(
    sources: Sequence[Layout], targets: Sequence[Layout], nodes: Sequence[int], bucket_elements: int
) -> list[list[Round]]:
    """Rounds, by device, as `nodes` is. All have equally many, and a send meets its receive in the same round."""
    streams = _choose_senders(sources, targets, nodes)
    widest_row = max((volume(piece.box[1:]) for layout in set(targets) for piece in layout.pieces), default=1)
    capacity = max(bucket_elements, widest_row)  # copies are split between rows only
    # By distance around the ring, so that all devices are busy at once. Local copies fill the room that is left.
    pairs = sorted(streams, key=lambda pair: ((pair[1] - pair[0] - 1) % len(sources), pair))
    plan: list[list[Round]] = [[] for _ in sources]
    while pairs:
        for rounds in plan:
            rounds.append(Round())
        for sender, receiver in pairs:
            _schedule(streams[sender, receiver], sender, plan[sender][-1], receiver, plan[receiver][-1], capacity)
        pairs = [pair for pair in pairs if streams[pair]]
    return plan


def shared_elements(source: Layout, target: Layout) -> int:
    """How many of the target's elements the source holds."""
    held: dict[str, set[Box]] = defaultdict(set)
    for piece in source.pieces:
        held[piece.tensor].add(piece.box)
    overlaps = (intersect(piece.box, box) for piece in target.pieces for box in held[piece.tensor])
    return sum(volume(box) for box in overlaps if box)


def minimum_elements(sources: Sequence[Layout], targets: Sequence[Layout]) -> int:
    """What must cross devices under any plan: all that a target needs and its own device's source lacks."""
    lacking = functools.cache(lambda source, target: sum(target.filled().values()) - shared_elements(source, target))
    return sum(lacking(source, target) for source, target in zip(sources, targets, strict=True))


def place_replicas(sources: Sequence[Layout], ranks: Sequence[Layout], nodes: Sequence[int]) -> list[list[int]]:
    """Each engine replica's devices, by rank: on as few nodes as can be, and with the most weights already in place."""
    from scipy.optimize import linear_sum_assignment

    tp, shared = len(ranks), functools.cache(shared_elements)
    seated = []  # seat i is rank i % tp of replica i // tp, and is on the node of device i
    for devices in _by_node(nodes).values():
        gains = [[shared(sources[device], ranks[seat % tp]) for device in devices] for seat in devices]
        seated += [devices[index] for index in linear_sum_assignment(gains, maximize=True)[1]]
    return [seated[first : first + tp] for first in range(0, len(seated), tp)]


def _by_node(nodes: Sequence[int]) -> dict[int, list[int]]:
    devices = defaultdict(list)
    for device, node in enumerate(nodes):
        devices[node].append(device)
    return devices


def _choose_senders(sources: Sequence[Layout], targets: Sequence[Layout], nodes: Sequence[int]) -> _Streams:
    """Take each part of each target from the nearest holder and, among equals, the least loaded."""
    holders: dict[str, dict[Box, dict[int, Piece]]] = defaultdict(lambda: defaultdict(dict))
    for device, layout in enumerate(sources):
        for piece in layout.pieces:
            holders[piece.tensor][piece.box][device] = piece

    @functools.cache
    def cells(piece: Piece) -> list[tuple[Box, dict[int, Piece]]]:
        found = [(box, held) for whole, held in holders[piece.tensor].items() if (box := intersect(whole, piece.box))]
        if sum(volume(box) for box, _ in found) != volume(piece.box):
            raise RunError(f"the source layouts do not hold {piece.tensor} {piece.box} in equal or disjoint boxes")
        return found

    streams: _Streams = defaultdict(deque)
    load, neighbours = [0] * len(sources), _by_node(nodes)
    for device, layout in enumerate(targets):
        for piece in layout.pieces:
            for box, held in cells(piece):
                sender = device
                if device not in held:
                    near = [other for other in neighbours[nodes[device]] if other in held]
                    sender = min(near or held, key=load.__getitem__)
                    load[sender] += volume(box)
                streams[sender, device].append(_Copy(held[sender], piece, box))
    return streams


def _schedule(stream: deque[_Copy], sender: int, out: Round, receiver: int, into: Round, capacity: int) -> None:
    """Move as much of one pair's stream into this round as their buckets and peer limits allow."""
    local = sender == receiver
    if not local and max(len(out.sends), len(into.receives)) >= MAX_PEERS:
        return
    room = capacity - (into.inbox_used if local else max(into.inbox_used, out.outbox_used))
    size = 0
    while stream and (rows := (room - size) // volume(stream[0].box[1:])):
        source, target, box = stream.popleft()
        start, stop = box[0]
        if rows < stop - start:
            stream.appendleft(_Copy(source, target, ((start + rows, stop), *box[1:])))
            box = ((start, start + rows), *box[1:])
        slots, base = (out.keep, into.inbox_used) if local else (out.pack, out.outbox_used)
        slots.append(Slot(source.parameter, source.locate(box), base + size))
        into.unpack.append(Slot(target.parameter, target.locate(box), into.inbox_used + size))
        size += volume(box)
    if size and not local:
        out.sends.append(Message(receiver, out.outbox_used, out.outbox_used + size))
        into.receives.append(Message(sender, into.inbox_used, into.inbox_used + size))
        out.outbox_used += size
    into.inbox_used += size
