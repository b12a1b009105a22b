"""Transfer plans: how to fill one layout per device from another, moving as little as possible."""

import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from megarl.errors import RunError
from megarl.models.layout import Box, Layout, Piece, extent, flat_boxes, intersect, shifted, volume

MAX_PEERS = 8  # that a device sends to, or receives from, in one round
_LOOKAHEAD = 64  # senders that a device tries in one round
_LOTS_PER_BUCKET = 2


class Slot(NamedTuple):
    """A box of a parameter, flattened into a bucket from element `offset` on."""

    parameter: str
    box: Box
    offset: int


class PeerSpan(NamedTuple):
    """A span of a bucket that goes to, or comes from, one peer."""

    peer: int
    start: int
    stop: int


@dataclass
class Round:
    """What one device does in one round of a sync. The steps happen in the order of the fields."""

    pack: list[Slot] = field(default_factory=list)  # source parameters to the outbox
    sends: list[PeerSpan] = field(default_factory=list)
    receives: list[PeerSpan] = field(default_factory=list)
    keep: list[Slot] = field(default_factory=list)  # source parameters straight to this device's inbox
    unpack: list[Slot] = field(default_factory=list)  # the inbox to target parameters
    outbox_used: int = 0
    inbox_used: int = 0


class _Copy(NamedTuple):
    sources: dict[Layout, Piece]
    target: Piece
    box: Box  # in the canonical tensor


@dataclass
class _Lot:
    """A batch of copies that a target layout needs from one set of holders. A device gets all of it from one sender."""

    copies: list[_Copy] = field(default_factory=list)
    size: int = 0


class _Move(NamedTuple):
    round: int
    sender: int
    receiver: int
    size: int


class Transfer:
    """The plan of a sync or an export: a sequence of rounds for all devices.

    Every send meets its receive in the same round, so blocking sends cannot deadlock.

    Layouts are intersected once for each distinct target, and devices are then scheduled by sizes alone. So every rank
    can afford to build this for itself, and spells out only its own rounds.
    """

    def __init__(
        self, sources: Sequence[Layout], targets: Sequence[Layout], nodes: Sequence[int], bucket_elements: int
    ) -> None:
        self._sources, capacity = sources, max(bucket_elements, 1)
        self._streams = _choose_senders(sources, targets, nodes, capacity // _LOTS_PER_BUCKET)
        self._moves: list[list[_Move]] = [[] for _ in sources]
        self.length = 0
        sizes = {pair: sum(lot.size for lot in lots) for pair, lots in self._streams.items()}
        for move in _schedule(sizes, len(sources), capacity):
            self.length = move.round + 1
            for device in {move.sender, move.receiver}:
                self._moves[device].append(move)

    def rounds(self, device: int) -> list[Round]:
        rounds = [Round() for _ in range(self.length)]
        cursors = functools.cache(lambda *pair: _Cursor(self._streams[pair]))
        for index, sender, receiver, size in self._moves[device]:
            step, offset = rounds[index], 0
            slots, base = (step.keep, step.inbox_used) if sender == receiver else (step.pack, step.outbox_used)
            for sources, target, box in cursors(sender, receiver).take(size):
                if device == sender:
                    source = sources[self._sources[device]]
                    slots.append(Slot(source.parameter, source.locate(box), base + offset))
                if device == receiver:
                    step.unpack.append(Slot(target.parameter, target.locate(box), step.inbox_used + offset))
                offset += volume(box)
            if device != receiver:
                step.sends.append(PeerSpan(receiver, step.outbox_used, step.outbox_used + size))
                step.outbox_used += size
                continue
            if device != sender:
                step.receives.append(PeerSpan(sender, step.inbox_used, step.inbox_used + size))
            step.inbox_used += size
        return rounds


def plan_transfer(
    sources: Sequence[Layout], targets: Sequence[Layout], nodes: Sequence[int], bucket_elements: int
) -> list[list[Round]]:
    """Return each device's rounds for filling its target layout from all devices' source layouts."""
    transfer = Transfer(sources, targets, nodes, bucket_elements)
    return [transfer.rounds(device) for device in range(len(sources))]


class _Cursor:
    """Reads the lots of one sender and receiver as one stream of elements, which can be cut anywhere."""

    def __init__(self, lots: list[_Lot]) -> None:
        self._copies, self._done = deque(copy for lot in lots for copy in lot.copies), 0

    def take(self, size: int) -> Iterator[_Copy]:
        while size:
            copy, whole = self._copies[0], volume(self._copies[0].box)
            stop = min(self._done + size, whole)
            if stop - self._done == whole:
                yield copy
            else:
                origin = tuple((0, length) for length in extent(copy.box))
                for box in flat_boxes(extent(copy.box), self._done, stop):
                    yield copy._replace(box=shifted(box, origin, copy.box))
            size, self._done = size - (stop - self._done), stop % whole
            if stop == whole:
                self._copies.popleft()


def _choose_senders(
    sources: Sequence[Layout], targets: Sequence[Layout], nodes: Sequence[int], lot_size: int
) -> dict[tuple[int, int], list[_Lot]]:
    """Return the lots of each (sender, receiver).

    A lot comes from the nearest holder and, of equals, the least loaded.
    """
    devices: dict[Layout, list[int]] = defaultdict(list)
    for device, layout in enumerate(sources):
        devices[layout].append(device)
    held: dict[str, dict[Box, dict[Layout, Piece]]] = defaultdict(lambda: defaultdict(dict))
    for layout in devices:
        for piece in layout.pieces:
            held[piece.tensor][piece.box][layout] = piece

    @functools.cache
    def nearest(holders: tuple[Layout, ...], node: int) -> list[int]:
        everywhere = [device for layout in holders for device in devices[layout]]
        return [device for device in everywhere if nodes[device] == node] or everywhere

    needs = {layout: _lots(layout, held, lot_size) for layout in dict.fromkeys(targets)}
    streams: dict[tuple[int, int], list[_Lot]] = defaultdict(list)
    load = [0] * len(sources)
    for device, layout in enumerate(targets):
        for holders, lots in needs[layout].items():
            if sources[device] in holders:
                streams[device, device] += lots
                continue
            candidates = nearest(holders, nodes[device])
            for lot in lots:
                sender = min(candidates, key=load.__getitem__)
                load[sender] += lot.size
                streams[sender, device].append(lot)
    return streams


def _lots(
    target: Layout, held: dict[str, dict[Box, dict[Layout, Piece]]], lot_size: int
) -> dict[tuple[Layout, ...], list[_Lot]]:
    lots: dict[tuple[Layout, ...], list[_Lot]] = defaultdict(list)
    for piece in target.pieces:
        missing = volume(piece.box)
        for whole, sources in held[piece.tensor].items():
            if box := intersect(whole, piece.box):
                same_holders, size = lots[tuple(sources)], volume(box)
                if not same_holders or same_holders[-1].size + size > lot_size:
                    same_holders.append(_Lot())
                same_holders[-1].copies.append(_Copy(sources, piece, box))
                same_holders[-1].size += size
                missing -= size
        if missing:
            raise RunError(f"the source layouts do not hold {piece.tensor} {piece.box} in equal or disjoint boxes")
    return lots


def _schedule(sizes: dict[tuple[int, int], int], devices: int, capacity: int) -> Iterator[_Move]:
    """Divide the transfers into rounds.

    Each device takes from its senders by ring distance, so all are busy at once.
    """
    left = dict(sizes)
    queues: dict[int, list[int]] = defaultdict(list)
    for sender, receiver in sorted(sizes, key=lambda pair: (pair[1], (pair[1] - pair[0] - 1) % devices)):
        queues[receiver].append(sender)
    for index in itertools.count():
        outbox, peers = [capacity] * devices, [MAX_PEERS] * devices
        for receiver, queue in queues.items():
            room, senders = capacity, MAX_PEERS
            for sender in queue[:_LOOKAHEAD]:
                local = sender == receiver  # it comes last, and fills the room that is left
                limit = room if local else min(room, outbox[sender]) if senders and peers[sender] else 0
                if size := min(limit, left[sender, receiver]):
                    yield _Move(index, sender, receiver, size)
                    left[sender, receiver] -= size
                    if not left[sender, receiver]:
                        queue.remove(sender)
                    if not local:
                        outbox[sender], peers[sender], senders = outbox[sender] - size, peers[sender] - 1, senders - 1
                    if not (room := room - size):
                        break
        if not (queues := {receiver: queue for receiver, queue in queues.items() if queue}):
            return
