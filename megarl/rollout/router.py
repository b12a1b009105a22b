"""Spreading requests over engine replicas."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator

from megarl.cluster.workers import WorkerGroup
from megarl.rollout.engine import Engine
from megarl.rollout.requests import Completion, Request

_Waiting = tuple[Request, asyncio.Future[Completion]]


class Router:
    """Requests made in one turn of the event loop leave together, each new group for the least loaded replica.

    An engine that `batches_by_call` gets all of its share in one call, which also makes its batches repeatable.
    Any other gets a call for each group, so that early groups can be scored while later ones are generated.
    """

    def __init__(self, replicas: WorkerGroup[Engine], batches_by_call: bool) -> None:
        self._replicas, self._batches_by_call = replicas.workers, batches_by_call
        self._load = [0] * len(self._replicas)  # requests under way
        self._homes: dict[int, int] = {}  # replicas by group
        self._holds: Counter[int] = Counter()
        self._waiting: dict[int, list[_Waiting]] = defaultdict(list)
        self._calls: set[asyncio.Task[None]] = set()

    def for_worker(self, index: int, count: int) -> "Router":
        """A new router, for one of so many processes. Each sees only its own load, so they start at other replicas."""
        first = index * len(self._replicas) // count
        return Router(WorkerGroup([*self._replicas[first:], *self._replicas[:first]]), self._batches_by_call)

    @contextlib.contextmanager
    def conversation(self, group: int) -> Iterator[None]:
        """While any of a group's is open, its requests go to one replica, whose cache has their earlier turns."""
        self._holds[group] += 1
        try:
            yield
        finally:
            self._holds[group] -= 1
            if not self._holds[group]:
                del self._holds[group]
                self._homes.pop(group, None)

    async def generate(self, request: Request) -> Completion:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._dispatch)
        reply: asyncio.Future[Completion] = loop.create_future()
        self._waiting[request.group].append((request, reply))
        with self.conversation(request.group):
            return await reply

    def _dispatch(self) -> None:
        calls: dict[tuple[int, int | None], list[_Waiting]] = defaultdict(list)
        # Those with a home go first, so that the others see their load.
        for group in sorted(self._waiting.keys() & self._holds.keys(), key=lambda g: (g not in self._homes, g)):
            replica = self._homes.setdefault(group, self._load.index(min(self._load)))
            self._load[replica] += len(self._waiting[group])
            calls[replica, None if self._batches_by_call else group] += self._waiting[group]
        self._waiting.clear()
        for (replica, _), members in calls.items():
            task = asyncio.create_task(self._call(replica, members))
            self._calls.add(task)
            task.add_done_callback(self._calls.discard)

    async def _call(self, replica: int, members: list[_Waiting]) -> None:
        try:
            completions = await self._replicas[replica].call(Engine.generate, [request for request, _ in members])
            for (_, reply), completion in zip(members, completions, strict=True):
                if not reply.done():
                    reply.set_result(completion)
        except Exception as error:
            for _, reply in members:
                if not reply.done():
                    reply.set_exception(error)
        finally:
            self._load[replica] -= len(members)
