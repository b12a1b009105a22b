"""Attention over a pack without a variable-length kernel: on a CPU, and for what flash attention does not take.

One call for each short segment would spend its time in calls, and one for a long segment would compute many scores
only to mask them. So long segments are cut into tiles, and tiles of similar sizes are padded into one batch.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from megarl.cluster.transfers import to_device
from megarl.data.packing import ContextShare
from megarl.data.prefixes import Indices
from megarl.learners.rows import repeated_but_not_kept

_TILE_QUERIES, _MOST_TILES = 256, 8  # of one segment. Each tile copies its keys
_PADDING = 1.25  # a batch computes at most this many times the scores of its tiles
_BATCH_SCORES = 1 << 20  # for each head, unless a single tile has more


class _Tile(NamedTuple):
    """Some queries, which are the last of their keys."""

    queries: Indices
    keys: Indices


class _Batch(NamedTuple):
    tiles: int
    queries: int  # of each tile, once padded
    keys: int
    mask: Tensor | None  # [tiles, 1, queries, keys]. None: plainly causal


class _Plan(NamedTuple):
    batches: list[_Batch]
    query_rows: Tensor  # of all batches, joined
    key_rows: Tensor
    places: Tensor  # where each of the rank's rows lies in `query_rows`


class Tiles:
    """One rank's part of a pack, as batches of tiles. All layers with the same window share one plan."""

    def __init__(self, share: ContextShare) -> None:
        self._share = share
        self._plans: dict[int | None, _Plan] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """Compute causal attention. Each tensor is [rows, heads, width]."""
        if window not in self._plans:
            self._plans[window] = _plan(list(_tiles(self._share, window)), window, query)
        plan, outputs = self._plans[window], []
        query_sizes = [batch.tiles * batch.queries for batch in plan.batches]
        key_sizes = [batch.tiles * batch.keys for batch in plan.batches]
        queries = query.index_select(0, plan.query_rows).split(query_sizes)
        with repeated_but_not_kept([key, value], plan.key_rows) as (keys, values):
            for batch, *rows in zip(plan.batches, queries, keys.split(key_sizes), values.split(key_sizes), strict=True):
                q, k, v = (tensor.unflatten(0, (batch.tiles, -1)).transpose(1, 2) for tensor in rows)
                output = scaled_dot_product_attention(
                    q, k, v, batch.mask, is_causal=batch.mask is None, scale=scale, enable_gqa=True
                )
                outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, plan.places)


def _tiles(share: ContextShare, window: int | None) -> Iterator[_Tile]:
    queries = np.split(np.arange(len(share.rows)), np.cumsum(share.query_lengths)[:-1])
    for rows, keys in zip(queries, np.split(share.key_rows, np.cumsum(share.key_lengths)[:-1]), strict=True):
        prefix = len(keys) - len(rows)
        if not prefix and len(keys) <= (window or len(keys)):  # the causal kernel skips what is masked
            yield _Tile(rows, keys)
            continue
        stop = prefix
        for part in np.array_split(rows, min(-(-len(rows) // _TILE_QUERIES), _MOST_TILES)):
            start, stop = max(stop + 1 - window, 0) if window else 0, stop + len(part)
            yield _Tile(part, keys[start:stop])


def _batched(tiles: list[_Tile]) -> Iterator[list[_Tile]]:
    batch: list[_Tile] = []
    scores = most_keys = 0
    for tile in sorted(tiles, key=lambda tile: (-len(tile.queries), -len(tile.keys))):
        tile_pairs, most_keys = len(tile.queries) * len(tile.keys), max(most_keys, len(tile.keys))
        if batch and (len(batch) + 1) * len(batch[0].queries) * most_keys > min(
            _PADDING * (scores + tile_pairs), _BATCH_SCORES
        ):
            yield batch
            batch, scores, most_keys = [], 0, len(tile.keys)
        batch.append(tile)
        scores += tile_pairs
    yield batch


def _plan(tiles: list[_Tile], window: int | None, like: Tensor) -> _Plan:
    batches, query_rows, key_rows = [], [], []
    for members in _batched(tiles):
        queries, keys = len(members[0].queries), max(len(tile.keys) for tile in members)
        # Padding repeats a tile's last row. No real query sees such a key, and such a query's output is not used.
        query_rows += [np.pad(tile.queries, (0, queries - len(tile.queries)), "edge") for tile in members]
        key_rows += [np.pad(tile.keys, (0, keys - len(tile.keys)), "edge") for tile in members]
        prefixes = np.array([len(tile.keys) - len(tile.queries) for tile in members])
        plainly_causal = not prefixes.any() and keys <= (window or keys)
        mask = None if plainly_causal else _mask(prefixes, queries, keys, window, like)
        batches.append(_Batch(len(members), queries, keys, mask))
    joined = np.concatenate(query_rows)
    arrays = joined, np.concatenate(key_rows), np.unique(joined, return_index=True)[1]
    return _Plan(batches, *(to_device(array, like.device) for array in arrays))


def _mask(prefixes: Indices, queries: int, keys: int, window: int | None, like: Tensor) -> Tensor:
    positions = to_device(np.minimum(prefixes[:, None] + np.arange(queries), keys - 1), like.device)[:, None, :, None]
    columns = torch.arange(keys, device=like.device)
    hidden = (columns > positions) | (columns <= positions - window) if window else columns > positions
    return like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
