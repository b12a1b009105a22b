"""A micro-batch as one row of tokens, in which each prompt appears once and its answers attend to it."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megarl.data.batching import MicroBatch, by_prompt, response_rows
from megarl.trajectory import Ints, Trajectory

Indices = NDArray[np.int64]
_NO_ROWS: Indices = np.empty(0, np.int64)

HEAD_CHUNK = {"cuda": 1 << 25, "cpu": 1 << 21}  # the most of a pack's logits at once. A CPU's stay in its cache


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
    starts: list[tuple[int, int]]  # for each trajectory, the first row of its prompt and of its answer
    real_rows: int  # the rest is padding


@dataclass(frozen=True)
class ContextShare:
    """One context rank's part of a pack. Its keys index the rows of all context ranks, one rank after the other."""

    pack: Pack
    rows: Indices  # where its own lie in the pack
    query_lengths: list[int]
    key_lengths: list[int]
    key_rows: Indices
    places: Indices  # which of the pack's sampled tokens its rows predict
    predictors: Indices  # [places], among its own rows


def pack(micro_batch: MicroBatch, multiple: int) -> Pack:
    """Pads to a positive multiple of `multiple`, since sequence parallelism cuts the row evenly."""
    segments = _Segments()
    trajectories, predictors, starts = [], [], []
    for family in by_prompt(micro_batch):
        first, prompt_rows = segments.rows, segments.add(family[0].prompt.tokens)
        for trajectory in family:
            starts.append((first, segments.rows))
            rows = np.concatenate([prompt_rows[-1:], segments.add(trajectory.response[:-1], prompt_rows)])
            predictors.append(rows[np.flatnonzero(trajectory.sampled)])
            trajectories.append(trajectory)
    real_rows = segments.rows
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
        starts=starts,
        real_rows=real_rows,
    )


def context_share(packed: Pack, rank: int, ranks: int) -> ContextShare:
    """Each segment is cut into `2 * ranks` runs, and a rank takes an early and a late one, so all do equal work.

    The odd rows are dealt in turn, so that every rank has equally many if `ranks` divides the pack's.
    """
    if ranks == 1:
        rows, places = np.arange(len(packed.tokens)), np.arange(len(packed.labels))
        return ContextShare(
            packed, rows, packed.query_lengths, packed.key_lengths, packed.key_rows, places, packed.predictors
        )
    turns = np.array([*range(ranks), *reversed(range(ranks, 2 * ranks))])  # by run: its owner, or that plus `ranks`
    edges = np.cumsum([0, *packed.query_lengths])
    sizes = np.diff((edges[:, None] - turns + 2 * ranks - 1) // (2 * ranks), axis=0)  # [segments, runs]
    order = np.argsort(np.repeat(np.tile(turns % ranks, len(sizes)), sizes.ravel()), kind="stable")
    gathered, each = np.argsort(order), len(order) // ranks  # where each of the pack's rows lies once gathered
    queries, keys = [], []
    for own, seen in zip(sizes, np.split(packed.key_rows, np.cumsum(packed.key_lengths)), strict=False):
        for run in (run for run in (rank, 2 * ranks - 1 - rank) if own[run]):
            queries.append(int(own[run]))
            keys.append(gathered[seen[: len(seen) - own[run + 1 :].sum()]])
    places = np.flatnonzero(gathered[packed.predictors] // each == rank)
    rows, predictors = order[rank * each : (rank + 1) * each], gathered[packed.predictors[places]] % each
    return ContextShare(packed, rows, queries, list(map(len, keys)), _join(keys), places, predictors)


def routes_of(packed: Pack, layers: slice) -> NDArray[np.int16] | None:
    """The engine's experts, [rows, layers, chosen], with -1 for padding. None if no trajectory has any."""
    opened, routes = functools.cache(lambda stored: stored.open()[:, layers]), None
    for trajectory, (prompt_start, answer_start) in zip(packed.trajectories, packed.starts, strict=True):
        if trajectory.routes and trajectory.sampled_count:
            own = np.concatenate([opened(stored)[start:stop] for stored, start, stop in trajectory.routes[0].spans])
            routes = np.full((len(packed.tokens), *own.shape[1:]), -1, np.int16) if routes is None else routes
            prompt = len(trajectory.prompt.tokens)
            routes[prompt_start : prompt_start + prompt] = own[:prompt]
            routes[answer_start : answer_start + response_rows(trajectory)] = own[prompt:]
    return routes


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
