"""Choosing tokens on the device, and noting them on the host as they arrive."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megarl.cluster.transfers import HostCopyQueue, to_device
from megarl.rollout.requests import PartialCompletion, Request
from megarl.trajectory import Choices


@dataclass
class DecodingRow:
    request: Request
    partial: PartialCompletion
    generator: torch.Generator  # its own, so that its tokens do not depend on the rest of the batch
    stopped: bool = False  # as far as the host has seen

    def add_routes(self, routes: Choices) -> None:
        assert isinstance(self.partial.routes, list)
        if self.request.sampling.routes:
            self.partial.routes.append(routes)


class TokenSampler:
    """Samples a batch's tokens without waiting for the device.

    On a GPU the host sees a stop token two tokens late, and throws away what the row was given meanwhile.
    """

    def __init__(
        self, requests: Sequence[Request], partials: Sequence[PartialCompletion], device: torch.device
    ) -> None:
        self.rows = [
            DecodingRow(request, partial, torch.Generator(device).manual_seed(request.seed))
            for request, partial in zip(requests, partials, strict=True)
        ]
        temperatures = np.array([request.sampling.temperature or 1.0 for request in requests], np.float32)
        self._temperatures, self._drawn = to_device(temperatures, device), 0
        self._mailbox: HostCopyQueue[tuple[list[DecodingRow], tuple[int, ...] | None]] | None = None

    def draw(self, logits: Tensor, routes: Tensor | None = None) -> Tensor:
        """Sample a token for each row, [rows, 1], by the Gumbel-max trick.

        Greedy rows report log-probs at temperature 1.

        `routes` are the experts that the rows' inputs went to. Give them from the first call on, or never.
        """
        log_probs = scores = (logits / self._temperatures[:, None]).log_softmax(-1)
        if any(row.request.sampling.temperature for row in self.rows):
            uniform = torch.full_like(log_probs, 0.5)  # equal noise leaves a greedy row's order as it is
            for noise, row in zip(uniform, self.rows, strict=True):
                if row.request.sampling.temperature:
                    noise.uniform_(generator=row.generator)
            scores = uniform.log_().neg_().log_().neg_().add_(log_probs)
        tokens = scores.argmax(-1, keepdim=True)
        columns = [tokens, log_probs.gather(-1, tokens), *([] if routes is None else [routes.flatten(1)])]
        results = torch.cat([column.double() for column in columns], 1)  # which holds all three exactly
        self._mailbox = self._mailbox or HostCopyQueue(results)
        _note(self._mailbox.post((self.rows, None if routes is None else routes.shape[1:]), results))
        self._drawn += 1
        return tokens

    def going(self) -> list[int]:
        """Return the rows that need another token. If there is none, all tokens have reached the host."""
        going = [i for i, r in enumerate(self.rows) if not r.stopped and self._drawn < r.request.sampling.max_tokens]
        if not going and self._mailbox is not None:
            _note(self._mailbox.empty())
        return going

    def keep(self, order: list[int], index: Tensor) -> None:
        """Keep only the rows in `order`, in that order. `index` is the same list on the device."""
        self.rows, self._temperatures = [self.rows[old] for old in order], self._temperatures[index]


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
