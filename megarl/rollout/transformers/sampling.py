"""Choosing tokens on the device, and noting them on the host as they arrive."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megarl.cluster.transfers import HostCopyQueue, to_device
from megarl.rollout.requests import PartialCompletion, Request
from megarl.rollout.stop_strings import TokenWatcher
from megarl.trajectory import Choices, Sampling

_LEAST_NOISE = 1e-30  # a draw of exactly 0 would rule a token out, and that may be the only one that is allowed


@dataclass(eq=False)
class DecodingRow:
    """One request in a batch. Its `partial` has no `finish`, since its tokens show how it ended."""

    request: Request
    watcher: TokenWatcher | None = None
    partial: PartialCompletion = field(default_factory=lambda: PartialCompletion([], [], None, [], []))
    drawn: int = 0  # tokens, of which the host may not have seen the last yet
    history: Hashable = None  # equal for two rows of a batch only if all their tokens before the latest are
    stopped: bool = False  # as far as the host has seen, or because the request was aborted

    def add_routes(self, routes: Choices) -> None:
        assert isinstance(self.partial.routes, list)
        if self.request.sampling.routes:
            self.partial.routes.append(routes)


class _Draw(NamedTuple):
    """How to read a draw's results. Each row has its token, its log-prob, its allowed set and its routes."""

    rows: list[DecodingRow]
    set_width: int  # a shorter set is filled up with -1
    route_shape: tuple[int, ...] | None


class TokenSampler:
    """Samples a batch's tokens without waiting for the device.

    On a GPU the host sees a stop token two tokens late, and throws away what the row was given meanwhile.
    """

    def __init__(self, device: torch.device) -> None:
        self.rows: list[DecodingRow] = []
        self._device, self._temperatures = device, torch.empty(0, device=device)
        self._generators: list[torch.Generator] = []  # one for each row, so that its tokens do not depend on the others
        self._host_copies: HostCopyQueue[_Draw] | None = None

    def add(self, rows: Sequence[DecodingRow]) -> None:
        temperatures = np.array([row.request.sampling.temperature or 1.0 for row in rows], np.float32)
        self._temperatures = torch.cat([self._temperatures, to_device(temperatures, self._device)])
        self._generators += [torch.Generator(self._device).manual_seed(row.request.seed) for row in rows]
        self.rows = [*self.rows, *rows]

    def draw(self, logits: Tensor, routes: Tensor | None = None) -> Tensor:
        """Sample a token for each of the last `len(logits)` rows, [rows, 1], by the Gumbel-max trick.

        Greedy rows report log-probs at temperature 1. `routes` are the experts that the rows' inputs went to.
        """
        last = slice(-len(logits), None)
        rows = self.rows[last]
        log_probs = (logits / self._temperatures[last, None]).log_softmax(-1)
        log_probs, allowed = truncated(log_probs, [row.request.sampling for row in rows])
        scores = log_probs
        if any(row.request.sampling.temperature for row in rows):
            uniform = torch.empty_like(log_probs)
            for noise, row, generator in zip(uniform, rows, self._generators[last], strict=True):
                if row.request.sampling.temperature:
                    noise.uniform_(generator=generator)
                else:
                    noise.fill_(0.5)  # equal noise leaves a greedy row's order as it is
            uniform.clamp_(min=_LEAST_NOISE)
            scores = torch.sub(log_probs, uniform.log_().neg_().log_(), out=uniform)
        tokens = scores.argmax(-1, keepdim=True)
        columns = [tokens, log_probs.gather(-1, tokens), allowed, *([] if routes is None else [routes.flatten(1)])]
        results = torch.cat([column.double() for column in columns], 1)  # which holds them all exactly
        if self._host_copies is None or not self._host_copies.takes(results):
            self._flush()
            self._host_copies = HostCopyQueue(results)
        draw = _Draw(rows, allowed.shape[1], None if routes is None else routes.shape[1:])
        _note(self._host_copies.post(draw, results))
        for row in rows:
            row.drawn += 1
        return tokens

    def going(self) -> list[int]:
        """Return the rows that need another token. If there is none, all tokens have reached the host."""
        going = [
            i for i, row in enumerate(self.rows) if not row.stopped and row.drawn < row.request.sampling.max_tokens
        ]
        if not going:
            self._flush()
        return going

    def keep(self, order: list[int], index: Tensor) -> None:
        """Keep only the rows in `order`, in that order. `index` is the same list on the device."""
        self.rows, self._temperatures = [self.rows[old] for old in order], self._temperatures[index]
        self._generators = [self._generators[old] for old in order]

    def _flush(self) -> None:
        if self._host_copies is not None:
            _note(self._host_copies.empty())


def truncated(log_probs: Tensor, settings: Sequence[Sampling]) -> tuple[Tensor, Tensor]:
    """Apply each row's top-k and then its top-p, as transformers does, and renormalise.

    Also return the allowed sets, [rows, most], filled up with -1. They are empty unless some row asks for its own.
    """
    vocab, device = log_probs.shape[1], log_probs.device
    counts = [min(row.top_k if row.top_k > 0 else vocab, vocab) if row.truncates else 0 for row in settings]
    if not any(counts):
        return log_probs, log_probs[:, :0]
    masses = np.array([row.top_p if row.top_p < 1 else np.inf for row in settings], np.float32)
    top_ks, top_ps = to_device(np.array(counts), device)[:, None], to_device(masses, device)[:, None]
    best, tokens = log_probs.topk(max(counts))
    kept = torch.arange(max(counts), device=device) < top_ks
    probs = best.masked_fill(~kept, -torch.inf).softmax(-1)
    kept &= probs.cumsum(-1) - probs < top_ps
    renormalised = best.masked_fill(~kept, -torch.inf).log_softmax(-1)
    table = torch.full_like(log_probs, -torch.inf).scatter_(1, tokens, renormalised)
    reported = max(count if row.allowed_sets else 0 for count, row in zip(counts, settings, strict=True))
    return torch.where(top_ks > 0, table, log_probs), tokens.masked_fill(~kept, -1)[:, :reported]


def _note(arrived: Iterable[tuple[_Draw, NDArray[Any]]]) -> None:
    for (rows, set_width, route_shape), results in arrived:
        for row, result in zip(rows, results, strict=True):
            if row.stopped:
                continue
            sampling, (tokens, log_probs, _, _, sets) = row.request.sampling, row.partial
            if route_shape is not None:
                row.add_routes(result[2 + set_width :].astype(np.int16).reshape(1, *route_shape))
            if sampling.allowed_sets:
                assert isinstance(sets, list)
                allowed = result[2 : 2 + set_width]
                sets.append(allowed[allowed >= 0].astype(np.int32))
            tokens.append(int(result[0]))
            log_probs.append(float(result[1]))
            ended = tokens[-1] in sampling.stop_tokens or len(tokens) >= sampling.max_tokens
            row.stopped = ended or (row.watcher is not None and row.watcher.has_stopped(tokens))
