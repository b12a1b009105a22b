"""Computing a prompt once for all requests that arrive with it.

SGLang caches a prompt only when its pass has ended, so requests that are scheduled together would each compute it.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from megarl.rollout.requests import Request

_FEWEST_SAVED_TOKENS = 32  # for which one more pass is worth making


@dataclass
class _Arrivals:
    count: int
    cached: asyncio.Task[None]


class SharedPrefill:
    """Holds back requests with equal prompts until `prefill` has put their prompt into the prefix cache."""

    def __init__(self, prefill: Callable[[Request], Awaitable[object]]) -> None:
        self._prefill = prefill
        self._waiting: dict[tuple[int, bytes], _Arrivals] = {}  # by group too, which decides the attention rank

    async def wait(self, request: Request) -> None:
        key = request.group, request.prompt.tobytes()
        if key not in self._waiting:  # the task starts after the other requests of this turn of the event loop
            self._waiting[key] = _Arrivals(0, asyncio.create_task(self._cache(key, request)))
        arrivals = self._waiting[key]
        arrivals.count += 1
        await asyncio.shield(arrivals.cached)

    async def _cache(self, key: tuple[int, bytes], request: Request) -> None:
        try:
            if (self._waiting[key].count - 1) * (len(request.prompt) - 1) >= _FEWEST_SAVED_TOKENS:
                await self._prefill(request)
        finally:
            del self._waiting[key]
