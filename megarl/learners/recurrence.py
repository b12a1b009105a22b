"""Gated DeltaNet over a pack. An answer starts from its prompt's final state and last inputs, so a prompt runs once."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from megarl.cluster.transfers import to_device
from megarl.data.packing import ContextShare
from megarl.learners.rows import select_rows
from megarl.operators.delta_rule import DeltaInputs, convolve, delta_rule


class _Level(NamedTuple):
    """The segments at one depth, which run together: first all prompts, and then all answers."""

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
        rows = [np.append(zeros, keys)[-history - own :] for keys, own in zip(seen, packed.query_lengths, strict=True)]
        results = np.empty_like(self._gathered)
        segment_of_row = np.repeat(np.arange(len(rows)), packed.query_lengths)
        results[self._gathered] = np.arange(len(results)) + history * segment_of_row
        return to_device(np.concatenate(rows), self._device), to_device(results, self._device)

    @functools.cached_property
    def _levels(self) -> tuple[list[_Level], Tensor]:
        """The levels, and where each row lies once their rows are joined."""
        packed = self._pack
        rows_of = np.split(self._gathered, np.cumsum(packed.query_lengths)[:-1])
        levels, joined, earlier = [], [], {-1: 0}
        while segments := [segment for segment, parent in enumerate(packed.parents) if parent in earlier]:
            joined.append(np.concatenate([rows_of[segment] for segment in segments]))
            parents = np.array([earlier[packed.parents[segment]] for segment in segments])
            lengths = [packed.query_lengths[segment] for segment in segments]
            levels.append(_Level(to_device(joined[-1], self._device), lengths, to_device(parents, self._device)))
            earlier = {segment: place for place, segment in enumerate(segments)}
        return levels, to_device(np.argsort(np.concatenate(joined)), self._device)
