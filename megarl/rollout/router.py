"""Spreading requests over engine replicas, and sending those of a lost replica to the others."""

import asyncio
import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from megarl.cluster.replaceable import MAX_REPLACEMENTS
from megarl.cluster.workers import Worker, queueing, together
from megarl.errors import WorkerLostError
from megarl.rollout.engine import Engine
from megarl.rollout.requests import Completion, Request


class EnginesLostError(WorkerLostError):
    """A request that no replica will answer. Whoever made the request is not the worker that was lost."""


@dataclass(frozen=True)
class Roster:
    """The replicas that take requests."""

    replicas: Mapping[int, Worker[Engine]]  # by their number
    error: Exception | None = None  # for requests that find no replica. Without one they wait for the next roster


@dataclass
class _Pending:
    request: Request
    reply: asyncio.Future[Completion]
    losses: int = 0  # of replicas, while they had this request


class Router:
    """Sends generation requests to engine replicas.

    Requests made in one turn of the event loop leave together, and each new group goes to the least loaded replica.

    An engine that `batches_by_call` gets all of its share in one call, which also makes its batches repeatable.
    Any other gets a call for each group, so that early groups can be scored while later ones are generated.

    `on_loss` is told the key of a replica that died or stalled, and why, and the replica's requests start again on
    the others. Without `on_loss` those requests fail.
    """

    def __init__(
        self, roster: Roster, batches_by_call: bool, on_loss: Callable[[int, str], None] | None = None
    ) -> None:
        self.roster, self._batches_by_call, self._on_loss = roster, batches_by_call, on_loss
        self._roster_changed = asyncio.Event()
        self._lost: set[int] = set()  # a replica is known here by its worker's key, which a replacement does not share
        self._load: Counter[int] = Counter()  # requests under way, by replica
        self._homes: dict[int, int] = {}  # replicas by group
        self._holds: Counter[int] = Counter()
        self._waiting: dict[int, list[_Pending]] = defaultdict(list)
        self._calls: dict[asyncio.Task[None], tuple[Worker[Engine], list[_Pending]]] = {}

    def route_to(self, roster: Roster) -> None:
        self.roster = roster
        changed, self._roster_changed = self._roster_changed, asyncio.Event()
        changed.set()
        self._reroute()

    async def rosters(self) -> AsyncIterator[Roster]:
        """Yield the present roster, and then the latest one after each change."""
        while True:
            changed = self._roster_changed
            yield self.roster
            await changed.wait()

    def for_worker(self, index: int, count: int) -> "WorkerRouter":
        """Return a router for one of `count` episode workers. `keep_in_step` connects it to this one."""
        return WorkerRouter(self.roster, self._batches_by_call, self._on_loss is not None, index, count)

    async def keep_in_step(self, router: "Worker[WorkerRouter]") -> None:
        """Send a worker's router each roster, and take on the losses that it notices. Ends only by an error."""

        async def send_rosters() -> None:
            async for roster in self.rosters():
                await router.call(WorkerRouter.route_to, roster)

        async def fetch_losses() -> None:
            while True:
                self._lose(*await router.call(WorkerRouter.next_loss))

        await together([send_rosters(), fetch_losses()])

    @contextlib.contextmanager
    def conversation(self, group: int) -> Iterator[None]:
        """Keep a group's requests on one replica during the block, so that its prefix cache has their earlier turns."""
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
        self._waiting[request.group].append(_Pending(request, reply))
        with self.conversation(request.group):
            return await reply

    def _usable(self) -> list[Worker[Engine]]:
        """Return the replicas that are not lost, in the order that breaks ties between equal loads."""
        return [replica for replica in self.roster.replicas.values() if replica.key not in self._lost]

    def _dispatch(self) -> None:
        replicas = {replica.key: replica for replica in self._usable()}
        if not replicas:
            if self.roster.error is not None:
                _fail([pending for group in self._waiting.values() for pending in group], self.roster.error)
                self._waiting.clear()
            return
        calls: dict[tuple[int, int | None], list[_Pending]] = defaultdict(list)
        # Those with a home go first, so that the others see their load.
        for group in sorted(self._waiting.keys() & self._holds.keys(), key=lambda g: (g not in self._homes, g)):
            if group not in self._homes:
                self._homes[group] = min(replicas, key=self._load.__getitem__)
            key = self._homes[group]
            self._load[key] += len(self._waiting[group])
            calls[key, None if self._batches_by_call else group] += self._waiting[group]
        self._waiting.clear()
        for (key, _), members in calls.items():
            task = asyncio.create_task(self._call(replicas[key], members))
            self._calls[task] = replicas[key], members
            task.add_done_callback(lambda done: self._calls.pop(done, None))

    async def _call(self, replica: Worker[Engine], members: list[_Pending]) -> None:
        try:
            completions = await replica.call(Engine.generate, [pending.request for pending in members])
            for pending, completion in zip(members, completions, strict=True):
                if not pending.reply.done():
                    pending.reply.set_result(completion)
        except WorkerLostError as error:
            if self._on_loss is None:
                _fail(members, EnginesLostError(str(error)))
            else:
                self._lose(replica.key, str(error))
        except Exception as error:
            _fail(members, error)
        finally:
            self._load[replica.key] -= len(members)

    def _lose(self, key: int, cause: str) -> None:
        assert self._on_loss is not None
        if key not in self._lost:
            self._lost.add(key)
            self._reroute()
            self._on_loss(key, cause)

    def _reroute(self) -> None:
        """Take back what was sent to replicas that are gone, and dispatch it with whatever is waiting."""
        usable = {replica.key for replica in self._usable()}
        self._homes = {group: key for group, key in self._homes.items() if key in usable}
        for task, (replica, members) in list(self._calls.items()):
            if replica.key not in usable:
                task.cancel()
                del self._calls[task]
                for pending in members:
                    self._resend(pending, replica)
        asyncio.get_running_loop().call_soon(self._dispatch)

    def _resend(self, pending: _Pending, lost: Worker[Engine]) -> None:
        """Queue a lost replica's request again, but only a few times, since it may be what kills the replicas."""
        pending.losses += 1
        if pending.losses > MAX_REPLACEMENTS:
            message = (
                f"{pending.losses} replicas in a row were lost while they had one request. The last was {lost.name}"
            )
            _fail([pending], EnginesLostError(message))
        elif not pending.reply.done():
            self._waiting[pending.request.group].append(pending)


class WorkerRouter(Router):
    """The router of an episode worker, which cannot call the driver. It queues its losses for the driver to fetch."""

    def __init__(self, roster: Roster, batches_by_call: bool, resends: bool, index: int, count: int) -> None:
        super().__init__(roster, batches_by_call, self._queue_loss if resends else None)
        self._index, self._count = index, count
        self._losses: asyncio.Queue[tuple[int, str]] = asyncio.Queue()

    def progress(self) -> float:
        """Return a value that always changes, so that `next_loss` never times out while this process answers."""
        return time.monotonic()

    @queueing
    async def next_loss(self) -> tuple[int, str]:
        return await self._losses.get()

    def _queue_loss(self, key: int, cause: str) -> None:
        self._losses.put_nowait((key, cause))

    def _usable(self) -> list[Worker[Engine]]:
        """Return the replicas, starting at another one in each worker, since a worker sees only its own load."""
        replicas = super()._usable()
        first = self._index * len(replicas) // self._count
        return [*replicas[first:], *replicas[:first]]


def _fail(members: Sequence[_Pending], error: Exception) -> None:
    for pending in members:
        if not pending.reply.done():
            pending.reply.set_exception(error)
