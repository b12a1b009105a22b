"""Computing a group's prompt once for all of its requests that arrive together.

SGLang caches a prompt only when its pass has ended, so requests that are scheduled together would each compute it.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from megarl.data.prefixes import shared_length
from megarl.rollout.requests import Request
from megarl.trajectory import Ints

_FEWEST_SAVED_TOKENS = 32  # for which one more pass is worth making


class _Arrivals(NamedTuple):
    prompts: list[Ints]
    cached: asyncio.Task[None]


class SharedPrefill:
    """Holds a group's requests back until `prefill(group, tokens)` has put their common prefix into the cache."""

    def __init__(self, prefill: Callable[[int, Ints], Awaitable[object]]) -> None:
        self._prefill = prefill
        self._waiting: dict[int, _Arrivals] = {}

    async def wait(self, request: Request) -> None:
        if request.group not in self._waiting:  # the task starts after the other requests of this turn of the loop
            self._waiting[request.group] = _Arrivals([], asyncio.create_task(self._cache(request.group)))
        arrivals = self._waiting[request.group]
        arrivals.prompts.append(request.prompt)
        await asyncio.shield(arrivals.cached)

    async def _cache(self, group: int) -> None:
        # Each request must compute its last token itself, for the logits. A recurrent layer's state is cached only
        # where a request ends, so a prefix with that token would be of no use.
        prompts = self._waiting[group].prompts
        common = min(shared_length(prompts[0], prompt[:-1]) for prompt in prompts)
        try:
            if (len(prompts) - 1) * common >= _FEWEST_SAVED_TOKENS:
                await self._prefill(group, prompts[0][:common])
        finally:
            del self._waiting[group]
