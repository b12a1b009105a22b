"""One router's requests in one engine replica: those under way, and the results that it has yet to collect."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial

from megarl.cluster.host import portable
from megarl.cluster.object_store import ObjectReference
from megarl.errors import InputError, RunError
from megarl.rollout.requests import Answer, Completion, Request, completions_of
from megarl.trajectory import Choices

Result = Completion | InputError | RunError | None  # None: the request was aborted


class Mailbox:
    """Runs each request as a task of its own. A router knows its requests by numbers that it chose."""

    def __init__(
        self,
        generate: Callable[[Request], Awaitable[Answer]],
        put: Callable[[Choices], Awaitable[ObjectReference[Choices]]],
    ) -> None:
        self._generate, self._put = generate, put
        self._running: dict[int, asyncio.Task[Answer | InputError | RunError]] = {}
        self._ended: dict[int, Answer | InputError | RunError | None] = {}
        self._has_ended = asyncio.Event()

    def submit(self, requests: Mapping[int, Request]) -> None:
        for number, request in requests.items():
            self._running[number] = asyncio.create_task(self._answer(request))
            self._running[number].add_done_callback(partial(self._note_end, number))

    def abort(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if number in self._running:
                self._running[number].cancel()

    async def collect(self) -> dict[int, Result]:
        """Wait until some request has ended, and return the results of all that have."""
        await self._has_ended.wait()
        self._has_ended.clear()
        ended, self._ended = self._ended, {}
        results: dict[int, Result] = {}
        groups = defaultdict[int, dict[int, Answer]](dict)
        for number, outcome in ended.items():
            if isinstance(outcome, Answer):
                groups[outcome.request.group][number] = outcome
            else:
                results[number] = outcome
        for group in groups.values():  # a learner fetches stored routes whole, and usually trains on a whole group
            results.update(zip(group, await completions_of(list(group.values()), self._put), strict=True))
        return results

    async def _answer(self, request: Request) -> Answer | InputError | RunError:
        try:
            return await self._generate(request)
        except (Exception, SystemExit) as error:
            return portable(error)

    def _note_end(self, number: int, task: asyncio.Task[Answer | InputError | RunError]) -> None:
        del self._running[number]
        self._ended[number] = None if task.cancelled() else task.result()
        self._has_ended.set()
