"""The interface of an engine replica, and the rule that it never generates from incomplete weights."""

import asyncio
import contextlib
import itertools
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from megarl.cluster.mailbox import Mailbox, Unanswered
from megarl.cluster.object_store import ObjectReference
from megarl.cluster.workers import Process, queueing, queueing_as
from megarl.config.parallel import EngineParallel
from megarl.data.images.processor import ImageProcessor
from megarl.data.tokenizer import Tokenizer
from megarl.errors import RunError
from megarl.models.architecture import Architecture
from megarl.rollout.requests import Answer, Completion, PartialCompletion, Request, completions_of
from megarl.rollout.stop_strings import TokenWatcher, tokens_to_stop
from megarl.trajectory import Choices, Ints

Memory = Literal["weights", "cache"]
ABORT_INTERVAL_S = 0.5  # a request may be on its way into the library, and be missed, so an abort is repeated


@dataclass(frozen=True)
class EngineSpec:
    """All that is needed to start one replica of an inference engine."""

    name: str  # of the library, as in `rollout.engine`
    folder: Path  # for config.json; the weights come from the trainer
    architecture: Architecture
    dtype: str
    device: str
    parallel: EngineParallel
    max_sequence_tokens: int
    memory_fraction: float
    args: Mapping[str, Any]
    metrics: bool = False  # have the library keep its own, for Prometheus
    routes: bool = False  # requests may ask for the experts that it chose
    max_in_flight: int | None = None  # how many requests a router gives a replica at once. None: all that it has
    most_requests: int | None = None  # that the run ever has at once, if that is known. It sizes a CPU's KV cache
    fp8: bool = False  # it holds its large matrices in blocks of FP8
    allowed_sets: bool = False  # requests may ask for each token's allowed set
    tokenizer: Tokenizer | None = None  # if requests may have stop strings
    images: ImageProcessor | None = None  # if requests may have images
    tower_source: Hashable = None  # the actor's, under which a frozen tower's features are cached


@dataclass(frozen=True)
class Site:
    """Where one node's part of a replica runs."""

    scratch: Path  # a folder of its own, not yet made
    rendezvous: str  # the replica's
    address: str
    nodes: int = 1
    node_rank: int = 0
    ports: str | None = None  # the first of a few free ones on the replica's first node, if it needs any
    keeper: Process | None = None  # a process on that node which outlives the replica, and holds its answers' routes


@dataclass
class Counts:
    received: int = 0  # requests
    ended: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0


class Engine(ABC):
    """One replica of an inference engine.

    It starts without weights. Call `connect` once, and then for each sync `update` and `wake`.

    A router calls `submit`, `collect` and `abort`. An update that finds the engine awake pauses the answers under way,
    and they go on under the new weights.
    """

    def __init__(self, tokenizer: Tokenizer | None = None) -> None:
        self._tokenizer = tokenizer
        self._version: int | None = None  # of complete weights
        # Held while memory or weights change. A caller that has given up on one such call may make another at once.
        self._changing = asyncio.Lock()
        self._awake = False
        self._held: set[Memory] = {"weights", "cache"}
        self._running = 0
        self._idle = asyncio.Event()
        self._idle.set()
        self._tickets = itertools.count()
        self._paused: dict[int, asyncio.Event] | None = None  # during a pause, the requests that wait, by ticket
        self._mailboxes = defaultdict[str, Mailbox[Request, Answer]](lambda: Mailbox(self.generate))  # by router
        self._streams: dict[str, Answer] = {}  # the answers that are being streamed, by their requests' names
        self._watchers: dict[str, TokenWatcher] = {}  # which have those answers' tokens since the last pause
        self.counts = Counts()

    def status(self) -> tuple[int, bool]:
        """Return the version of the engine's weights, or -1 if they are incomplete, and whether it is awake."""
        return -1 if self._version is None else self._version, self._awake

    def own_metrics(self) -> Iterable[Any]:
        """Return the metrics that SGLang or vLLM itself keeps, for Prometheus."""
        return ()

    def progress(self) -> tuple[float, ...]:
        """A value that changes for as long as any request is getting tokens, or is paused for an update.

        An update has deadlines of its own, and may be waiting out another replica's.
        """
        paused = 0.0 if self._paused is None else time.monotonic()
        return self.counts.generated_tokens, self._decoding_progress(), paused

    def submit(self, router: str, requests: Mapping[int, Request]) -> None:
        """Begin these requests, which the router has numbered. They reach the library together."""
        self._mailboxes[router].submit(requests)

    def abort(self, router: str, numbers: Sequence[int]) -> None:
        """Stop working on these requests. `collect` reports them too, once they have left the engine."""
        self._mailboxes[router].abort(numbers)

    @queueing_as("generate")
    async def collect(self, router: str) -> dict[int, Completion | Unanswered]:
        """Wait until one of the router's requests has ended, and return the results of all that have."""
        results: dict[int, Completion | Unanswered] = {}
        groups = defaultdict[int, dict[int, Answer]](dict)
        for number, outcome in (await self._mailboxes[router].collect()).items():
            if isinstance(outcome, Answer):
                groups[outcome.request.group][number] = outcome
            else:
                results[number] = outcome
        for group in groups.values():  # a learner fetches stored routes whole, and usually trains on a whole group
            results.update(zip(group, await completions_of(list(group.values()), self._put), strict=True))
        return results

    def tokens_so_far(self, known: Mapping[str, int]) -> dict[str, list[int]]:
        """Return, for each of these streams that is under way, its tokens after the number that the caller knows."""
        found = {}
        for name in known.keys() & self._streams.keys():
            latest = self._watchers[name].tokens if name in self._watchers else ()
            found[name] = [*self._streams[name].tokens, *latest][known[name] :]
        return found

    async def generate(self, request: Request) -> Answer:
        """Answer one request, through any number of pauses."""
        answer, ticket = Answer(request), next(self._tickets)
        self.counts.received += 1
        self.counts.prompt_tokens += len(request.prompt)
        if request.stream:
            self._streams[request.stream] = answer
        try:
            while answer.finish is None:
                while self._paused is not None:  # the next update may begin before a woken task has run
                    await self._paused.setdefault(ticket, asyncio.Event()).wait()
                await self._advance(answer)
        finally:
            self.counts.ended += 1
            self._streams.pop(request.stream or "", None)
        return answer

    async def _put(self, routes: Choices) -> ObjectReference[Choices]:
        return ObjectReference(routes)

    async def _advance(self, answer: Answer) -> None:
        if (version := self._version) is None:
            raise RunError("the engine's weights are missing or half written; publish them first")
        if not self._awake:
            raise RunError("the engine is asleep; wake it first")
        self._running += 1
        self._idle.clear()
        try:
            partial = await self._generate(answer.rest(), version)
        finally:
            self._watchers.pop(answer.request.stream or "", None)
            self._running -= 1
            if not self._running:
                self._idle.set()
        answer.add(partial, version)
        self.counts.generated_tokens += len(partial.tokens)
        stop_strings = answer.request.sampling.stop_strings
        if stop_strings and (count := tokens_to_stop(answer.tokens, stop_strings, self._text_of)):
            answer.stop_after(count)  # so the answer does not depend on how soon the library was stopped
        if self._paused is None and answer.finish is None:
            raise RunError("the engine abandoned a request")

    def _watcher_for(self, request: Request) -> TokenWatcher | None:
        if not (request.sampling.stop_strings or request.stream):
            return None
        watcher = TokenWatcher(request.sampling.stop_strings, self._text_of)
        if request.stream:
            self._watchers[request.stream] = watcher
        return watcher

    def _text_of(self, tokens: Ints) -> str:
        assert self._tokenizer is not None
        return self._tokenizer.decode(tokens, special=True)

    async def sleep(self, pause: bool = False) -> None:
        """Free the KV cache and the weights, which are discarded.

        Requests fail or, with `pause`, wait for the next `wake`, and then go on from the tokens that they have.
        """
        async with self._changing:
            if pause:
                self._pause()
            else:
                self._unpause()
            await self._quiesce()
            await self._give_up("cache", "weights")

    @queueing
    async def release_kv_cache(self, pause: bool = False) -> None:
        """Let running requests end, or `pause` them, and then free the KV cache alone. `wake` undoes it."""
        self._awake = False
        if pause:
            self._pause()
            await self._abort_running()
        await self._idle.wait()
        async with self._changing:
            await self._give_up("cache")

    async def update(self, version: int, sync: int) -> None:
        """Take in the weights that the senders of the sync with this number hand over, as `version`.

        They are used only once every piece is known to have arrived, and the prefix cache is flushed.
        """
        async with self._changing:
            if self._awake:
                self._pause()
            await self._quiesce()
            await self._take("weights")
            await self._receive(version, sync)
            self._version = version

    async def probe(self, request: Request) -> PartialCompletion:
        """Answer one request just before `wake`, so that it does not wait behind paused ones."""
        assert self._version is not None
        async with self._changing:
            await self._take("cache")
        return await self._generate(request, self._version)

    async def wake(self) -> None:
        async with self._changing:
            await self._take("cache")
            self._awake = True
            self._unpause()

    async def _give_up(self, *parts: Memory) -> None:
        if held := [part for part in parts if part in self._held]:
            await self._release(held)
            self._held.difference_update(held)

    async def _take(self, part: Memory) -> None:
        if part not in self._held:
            await self._claim(part)
            self._held.add(part)

    def _pause(self) -> None:
        self._paused = self._paused or {}

    def _unpause(self) -> None:
        """Resume the paused requests, the oldest first, since the trainer is waiting for those."""
        paused, self._paused = self._paused or {}, None
        for ticket in sorted(paused):
            paused[ticket].set()

    async def _quiesce(self) -> None:
        self._version, self._awake = None, False
        await self._abort_running()

    async def _abort_running(self) -> None:
        while self._running:
            self._abort()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), ABORT_INTERVAL_S)

    @abstractmethod
    async def connect(self, links: Sequence[Path]) -> None:
        """Read each rank's `ReceiverSpec` from these files. Ranks check their layouts before the first update."""

    @abstractmethod
    async def _receive(self, version: int, sync: int) -> None:
        """Run every rank's receiver, check the result, and flush the prefix cache."""

    @abstractmethod
    async def _generate(self, request: Request, version: int) -> PartialCompletion:
        """Run one request. If the caller is cancelled, the engine must stop working on it."""

    @abstractmethod
    def _decoding_progress(self) -> float:
        """Return a number that changes while tokens are being generated, and not when requests merely arrive."""

    @abstractmethod
    def _abort(self) -> None:
        """Make each running `_generate` return soon, with what it has."""

    @abstractmethod
    async def _release(self, parts: Sequence[Memory]) -> None:
        """Free the device memory of the weights, the KV cache, or both. Their contents are lost."""

    @abstractmethod
    async def _claim(self, part: Memory) -> None: ...
