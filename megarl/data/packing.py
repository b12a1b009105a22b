"""A micro-batch as one row of tokens, in which each prompt appears once and its answers attend to it."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megarl.data.batching import MicroBatch, by_prompt
from megarl.trajectory import Ints, Trajectory

Indices = NDArray[np.int64]
_NO_ROWS: Indices = np.empty(0, np.int64)


@dataclass(frozen=True)
class Pack:
    """The row is a series of segments: prompts, answers, and padding. Each is one causal attention problem."""

    trajectories: list[Trajectory]  # in the order of their sampled tokens below
    tokens: Indices  # [rows]
    positions: Indices  # [rows]
    query_lengths: list[int]  # [segments]
    key_lengths: list[int]  # [segments]: an answer's keys are its prompt's, then its own
    key_rows: Indices  # [sum(key_lengths)]
    predictors: Indices  # [sampled]: the row whose output predicts each sampled token
    labels: Indices  # [sampled]


def pack(micro_batch: MicroBatch, multiple: int) -> Pack:
    """Pads to a positive multiple of `multiple`, since sequence parallelism cuts the row evenly."""
    segments = _Segments()
    trajectories, predictors = [], []
    for family in by_prompt(micro_batch):
        prompt_rows = segments.add(family[0].prompt.tokens)
        for trajectory in family:
            rows = np.concatenate([prompt_rows[-1:], segments.add(trajectory.response[:-1], prompt_rows)])
            predictors.append(rows[np.flatnonzero(trajectory.sampled)])
            trajectories.append(trajectory)
    segments.add(np.zeros(-segments.rows % multiple if segments.rows else multiple, np.int32))
    return Pack(
        trajectories=trajectories,
        tokens=_join(segments.tokens),
        positions=_join(segments.positions),
        query_lengths=[len(tokens) for tokens in segments.tokens],
        key_lengths=[len(keys) for keys in segments.keys],
        key_rows=_join(segments.keys),
        predictors=_join(predictors),
        labels=_join(trajectory.response[trajectory.sampled] for trajectory in trajectories),
    )


class _Segments:
    def __init__(self) -> None:
        self.rows = 0
        self.tokens: list[Ints] = []
        self.positions: list[Indices] = []
        self.keys: list[Indices] = []

    def add(self, tokens: Ints, prefix: Indices = _NO_ROWS) -> Indices:
        """Append tokens that continue the rows in `prefix`, and return their own rows."""
        rows = np.arange(self.rows, self.rows + len(tokens))
        if len(tokens):
            self.rows += len(tokens)
            self.tokens.append(tokens)
            self.positions.append(np.arange(len(prefix), len(prefix) + len(tokens)))
            self.keys.append(np.concatenate([prefix, rows]))
        return rows


def _join(arrays: Iterable[Ints | Indices]) -> Indices:
    return np.concatenate([_NO_ROWS, *arrays])
