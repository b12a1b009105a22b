"""A router's connection to one engine replica."""

import asyncio
import itertools
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from megarl.cluster.workers import Worker
from megarl.errors import WorkerLostError
from megarl.rollout.engine import Engine
from megarl.rollout.requests import Completion, Request


@dataclass(eq=False)
class Pending:
    """A request that has no answer yet."""

    request: Request
    reply: asyncio.Future[Completion]
    losses: int = 0  # of replicas, while they had this request

    def fail(self, error: Exception) -> None:
        if not self.reply.done():
            self.reply.set_exception(error)


class Channel:
    """Sends a replica requests, and aborts those whose reply is cancelled. One open call brings back all that end.

    What is sent in one turn of the event loop leaves in one call. `on_room` is called when requests have ended.
    `on_error` is called if the replica itself fails, and must `close` the channel.
    """

    def __init__(
        self, replica: Worker[Engine], on_room: Callable[[], None], on_error: Callable[["Channel", Exception], None]
    ) -> None:
        self.replica, self._on_room, self._on_error = replica, on_room, on_error
        self._name, self._numbers = uuid.uuid4().hex, itertools.count()
        self._in_flight: dict[int, Pending] = {}
        self._to_submit: dict[int, Request] = {}
        self._to_abort: list[int] = []
        self._tasks: dict[str, asyncio.Task[None]] = {}  # at most one that sends, and one that collects

    @property
    def load(self) -> int:
        """The number of requests that the replica has."""
        return len(self._in_flight)

    def send(self, pending: Pending) -> None:
        number = next(self._numbers)
        self._in_flight[number], self._to_submit[number] = pending, pending.request
        pending.reply.add_done_callback(lambda _: self._abort(number))
        self._start(self._send_all)
        self._start(self._collect_all)

    def close(self) -> list[Pending]:
        """Stop calling the replica, and return the requests that it had."""
        for task in self._tasks.values():
            task.cancel()
        unanswered, self._in_flight = list(self._in_flight.values()), {}
        return unanswered

    def _abort(self, number: int) -> None:
        if number in self._in_flight:
            self._to_abort.append(number)
            self._start(self._send_all)

    def _start(self, work: Callable[[], Awaitable[None]]) -> None:
        async def run() -> None:
            try:
                await work()
            except Exception as error:
                self._on_error(self, error)
            finally:
                del self._tasks[work.__name__]

        if work.__name__ not in self._tasks:
            self._tasks[work.__name__] = asyncio.create_task(run())

    async def _send_all(self) -> None:
        """Make the calls one after another, so that an abort never overtakes its request."""
        while self._to_submit or self._to_abort:
            if self._to_submit:
                requests, self._to_submit = self._to_submit, {}
                await self.replica.call(Engine.submit, self._name, requests)
            else:
                numbers, self._to_abort = self._to_abort, []
                await self.replica.call(Engine.abort, self._name, numbers)

    async def _collect_all(self) -> None:
        while self._in_flight:
            for number, result in (await self.replica.call(Engine.collect, self._name)).items():
                if isinstance(result, Exception):
                    result = type(result)(f"{self.replica.name} failed in generate: {result}")
                if isinstance(result, WorkerLostError):
                    raise result
                pending = self._in_flight.pop(number)
                if isinstance(result, Exception):
                    pending.fail(result)
                elif result is not None and not pending.reply.done():
                    pending.reply.set_result(result)
            self._on_room()
