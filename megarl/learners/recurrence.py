"""Gated DeltaNet over a pack. A branch starts from the state and the last inputs at its fork, so a prefix runs once."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from megarl.cluster.transfers import to_device
from megarl.data.packing import ContextShare, Pack
from megarl.learners.rows import select_rows
from megarl.operators.delta_rule import DeltaInputs, convolve, delta_rule

# Stopping at a fork costs a stored state, a partly filled chunk and perhaps one more level, which is about what the
# rule costs for this many tokens. A branch that leaves sooner after the last stop starts there, and repeats the rule.
_SHORTEST_NODE = 16


class _Node(NamedTuple):
    """A range of positions, on one segment's path from the root, over which the rule runs without a stop."""

    segment: int
    start: int
    stop: int
    parent: int  # the node whose final state it starts from, or -1


def nodes_of(packed: Pack) -> list[_Node]:
    """Cut a pack's segments at the forks that are worth a stop. A node comes after its parent."""
    forks = np.subtract(packed.key_lengths, packed.query_lengths).tolist()
    nodes: list[_Node] = []
    uncut = {-1: (0, -1)}  # by segment: where its last node starts, and that node's parent
    for segment in sorted(range(len(forks)), key=forks.__getitem__):
        trunk = packed.parents[segment]
        start, parent = uncut[trunk]
        if forks[segment] - start >= _SHORTEST_NODE:
            nodes.append(_Node(trunk, start, forks[segment], parent))
            uncut[trunk] = forks[segment], len(nodes) - 1
        uncut[segment] = uncut[trunk]
    for segment, stop in enumerate(packed.key_lengths):
        start, parent = uncut[segment]
        if start < stop:
            nodes.append(_Node(segment, start, stop, parent))
    return nodes


class _Level(NamedTuple):
    """The nodes at one depth, which run together."""

    rows: Tensor
    lengths: list[int]
    parents: Tensor  # each one's place in the level before


class PackedSequences:
    """A pack's segments as `Sequences`. Its rows are those of all context-parallel ranks, joined in rank order."""

    def __init__(self, share: ContextShare, device: torch.device) -> None:
        self._pack, self._gathered, self._device = share.pack, share.gathered, device
        self._with_history: dict[int, tuple[Tensor, Tensor]] = {}  # by the number of earlier rows; layers share it

    def convolve(self, layer: int, inputs: Tensor, weight: Tensor) -> Tensor:
        history = weight.shape[1] - 1
        if history not in self._with_history:
            self._with_history[history] = self._rows_with_history(history)
        rows, results = self._with_history[history]
        return convolve(select_rows(pad(inputs, (0, 0, 0, 1)), rows), weight).index_select(0, results)

    def recur(self, layer: int, inputs: DeltaInputs) -> Tensor:
        (levels, places), outputs, states = self._levels, [], None
        for rows, lengths, parents in levels:
            first = inputs.zero_states(len(lengths)) if states is None else states.index_select(0, parents)
            output, states = delta_rule(DeltaInputs(*(x.index_select(0, rows) for x in inputs)), lengths, first)
            outputs.append(output)
        return torch.cat(outputs).index_select(0, places)

    def _rows_with_history(self, history: int) -> tuple[Tensor, Tensor]:
        """Return each segment's rows after the `history` rows before it, and where each row's convolution then lies.

        The row after the last stands for the zeros before a sequence's start.
        """
        packed, zeros = self._pack, np.full(history, len(self._gathered))
        seen = np.split(self._gathered[packed.key_rows], np.cumsum(packed.key_lengths)[:-1])
        rows = [
            np.append(zeros, keys)[-history - length :] for keys, length in zip(seen, packed.query_lengths, strict=True)
        ]
        results = np.empty_like(self._gathered)
        segment_of_row = np.repeat(np.arange(len(rows)), packed.query_lengths)
        results[self._gathered] = np.arange(len(results)) + history * segment_of_row
        return to_device(np.concatenate(rows), self._device), to_device(results, self._device)

    @functools.cached_property
    def _levels(self) -> tuple[list[_Level], Tensor]:
        """The levels, and where each row lies once their rows are joined."""
        packed, nodes = self._pack, nodes_of(self._pack)
        paths = np.split(self._gathered[packed.key_rows], np.cumsum(packed.key_lengths)[:-1])
        levels, joined, earlier = [], [], {-1: 0}
        while level := {number: node for number, node in enumerate(nodes) if node.parent in earlier}:
            joined.append(np.concatenate([paths[node.segment][node.start : node.stop] for node in level.values()]))
            parents = np.array([earlier[node.parent] for node in level.values()])
            lengths = [node.stop - node.start for node in level.values()]
            levels.append(_Level(to_device(joined[-1], self._device), lengths, to_device(parents, self._device)))
            earlier = {number: place for place, number in enumerate(level)}
        _, places = np.unique(np.concatenate(joined), return_index=True)  # a repeated row has one result everywhere
        return levels, to_device(places, self._device)
