"""The turns that an episode's client has asked the endpoint for. A request that is sent again is still one turn."""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from megarl.cluster.workers import cancel_all

Completion = dict[str, Any]
_RETRY_COUNT = "X-Stainless-Retry-Count"  # which the `openai` clients send


@dataclass
class AskedTurn:
    completion: asyncio.Task[Completion]
    connection: asyncio.Transport | None  # of the latest request for it
    delivered: bool = False

    @property
    def abandoned(self) -> bool:
        return not self.delivered and (self.connection is None or self.connection.is_closing())


class AskedTurns:
    def __init__(self) -> None:
        self._by_body: dict[bytes, list[AskedTurn]] = defaultdict(list)

    def find_or_begin(
        self, request: web.Request, body: bytes, answer: Callable[[], Coroutine[None, None, Completion]]
    ) -> AskedTurn:
        """An equal request is a retry only if the earlier one's reply went unread. Otherwise it wants a new sample."""
        equal = self._by_body[hashlib.sha256(body).digest()]
        unread = [turn for turn in equal if turn.abandoned]
        if not unread and request.headers.get(_RETRY_COUNT, "0") != "0":  # it gave up just as the reply was written
            unread = [turn for turn in equal if turn.delivered][-1:]
        if unread:
            unread[0].connection, unread[0].delivered = request.transport, False
            return unread[0]
        equal.append(AskedTurn(asyncio.create_task(answer()), request.transport))
        return equal[-1]

    async def cancel(self) -> None:
        await cancel_all([turn.completion for equal in self._by_body.values() for turn in equal])
