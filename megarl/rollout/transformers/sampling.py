"""Choosing tokens on the device, and noting them on the host as they arrive."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megarl.cluster.transfers import HostCopyQueue, to_device
from megarl.rollout.requests import PartialCompletion, Request
from megarl.trajectory import Choices


@dataclass(eq=False)
class DecodingRow:
    """One request in a batch. Its `partial` has no `finish`, since its tokens show how it ended."""

    request: Request
    partial: PartialCompletion = field(default_factory=lambda: PartialCompletion([], [], None, []))
    drawn: int = 0  # tokens, of which the host may not have seen the last yet
    history: Hashable = None  # equal for two rows of a batch only if all their tokens before the latest are
    stopped: bool = False  # as far as the host has seen, or because the request was aborted

    def add_routes(self, routes: Choices) -> None:
        assert isinstance(self.partial.routes, list)
        if self.request.sampling.routes:
            self.partial.routes.append(routes)


class TokenSampler:
    """Samples a batch's tokens without waiting for the device.

    On a GPU the host sees a stop token two tokens late, and throws away what the row was given meanwhile.
    """

    def __init__(self, device: torch.device) -> None:
        self.rows: list[DecodingRow] = []
        self._device, self._temperatures = device, torch.empty(0, device=device)
        self._generators: list[torch.Generator] = []  # one for each row, so that its tokens do not depend on the others
        self._mailbox: HostCopyQueue[tuple[list[DecodingRow], tuple[int, ...] | None]] | None = None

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
        log_probs = scores = (logits / self._temperatures[last, None]).log_softmax(-1)
        if any(row.request.sampling.temperature for row in rows):
            uniform = torch.empty_like(log_probs)
            for noise, row, generator in zip(uniform, rows, self._generators[last], strict=True):
                if row.request.sampling.temperature:
                    noise.uniform_(generator=generator)
                else:
                    noise.fill_(0.5)  # equal noise leaves a greedy row's order as it is
            scores = torch.sub(log_probs, uniform.log_().neg_().log_(), out=uniform)
        tokens = scores.argmax(-1, keepdim=True)
        columns = [tokens, log_probs.gather(-1, tokens), *([] if routes is None else [routes.flatten(1)])]
        results = torch.cat([column.double() for column in columns], 1)  # which holds all three exactly
        if self._mailbox is None or not self._mailbox.takes(results):
            self._flush()
            self._mailbox = HostCopyQueue(results)
        _note(self._mailbox.post((rows, None if routes is None else routes.shape[1:]), results))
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
        if self._mailbox is not None:
            _note(self._mailbox.empty())


def _note(arrived: Iterable[tuple[tuple[list[DecodingRow], tuple[int, ...] | None], NDArray[Any]]]) -> None:
    for (rows, route_shape), results in arrived:
        for row, result in zip(rows, results, strict=True):
            if not row.stopped:
                sampling, tokens = row.request.sampling, row.partial.tokens
                if route_shape is not None:
                    row.add_routes(result[2:].astype(np.int16).reshape(1, *route_shape))
                tokens.append(int(result[0]))
                row.partial.log_probs.append(float(result[1]))
                row.stopped = tokens[-1] in sampling.stop_tokens or len(tokens) >= sampling.max_tokens
