"""The interface of an engine replica, and the rule that it never generates from incomplete weights."""

import asyncio
import contextlib
import hashlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megarl.cluster.stash import Stash
from megarl.config.parallel import EngineParallel
from megarl.errors import RunError
from megarl.trajectory import Choices, Finish, Floats, Ints, Routes, Sampling
from megarl.weights.architecture import Architecture

_ABORT_INTERVAL_S = 0.5


@dataclass(frozen=True)
class EngineSpec:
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


@dataclass(frozen=True)
class Site:
    """Where one node's part of a replica runs."""

    scratch: Path  # a folder of its own, not yet made
    rendezvous: str  # the replica's
    address: str
    nodes: int = 1
    node_rank: int = 0
    ports: str | None = None  # the first of a few free ones on the replica's first node, if it needs any


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Ints
    sampling: Sampling
    seed: int
    group: int  # a group stays on one replica, which then computes its prompt once
    known_routes: int = 0  # the prompt's first rows, whose routes the caller has from an earlier request


@dataclass(frozen=True, eq=False)
class Completion:
    tokens: Ints  # [new], with the stop token if one ended it
    log_probs: Floats  # [new], at the sampling temperature
    versions: Ints  # [new]: the weights that chose each token
    finish: Finish
    routes: Routes = field(default_factory=Routes)  # if asked for: from the first row not known to the last input

    def first(self, count: int) -> "Completion":
        """As if it had stopped there."""
        routes = self.routes.without_last(len(self.tokens) - count)
        return Completion(self.tokens[:count], self.log_probs[:count], self.versions[:count], "stop", routes)


class Stretch(NamedTuple):
    """What a request produced under one version of the weights."""

    tokens: list[int]
    log_probs: list[float]
    finish: Finish | None  # None: it was aborted
    routes: Sequence[Choices] = ()  # in parts


@dataclass
class _Answer:
    request: Request
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    routes: list[Choices] = field(default_factory=list)
    finish: Finish | None = None

    def rest(self) -> Request:
        """With a new seed: an engine that starts its generator afresh would repeat the first tokens' noise."""
        if not self.tokens:
            return self.request
        request, done = self.request, len(self.tokens)
        seed = int(np.random.SeedSequence([request.seed, done]).generate_state(1, np.uint64)[0]) >> 1
        sampling = replace(request.sampling, max_tokens=request.sampling.max_tokens - done)
        prompt = np.append(request.prompt, np.array(self.tokens, np.int32))
        return Request(prompt, sampling, seed, request.group, known_routes=len(prompt) - 1)

    def add(self, stretch: Stretch, version: int) -> None:
        self.tokens += stretch.tokens
        self.log_probs += stretch.log_probs
        self.versions += [version] * len(stretch.tokens)
        self.routes += stretch.routes if stretch.tokens else ()
        sampling = self.request.sampling  # an abort can meet a request at its last token
        stopped = bool(self.tokens) and self.tokens[-1] in sampling.stop_tokens
        self.finish = stretch.finish or (
            "stop" if stopped else "length" if len(self.tokens) >= sampling.max_tokens else None
        )

    def completion(self) -> Completion:
        assert self.finish is not None
        tokens, versions = np.array(self.tokens, np.int32), np.array(self.versions, np.int32)
        return Completion(tokens, np.array(self.log_probs, np.float32), versions, self.finish)


def _completions(answers: Sequence[_Answer]) -> list[Completion]:
    """The routes of all of them are stashed together."""
    completions, start = [answer.completion() for answer in answers], 0
    if not any(answer.request.sampling.routes and answer.tokens for answer in answers):
        return completions
    joined: Choices = np.concatenate([part for answer in answers for part in answer.routes])
    joined = joined.astype(np.uint8 if joined.max() < 256 else np.int16)
    stash = Stash(joined)
    for index, answer in enumerate(answers):
        prompt, rows = len(answer.request.prompt) - answer.request.known_routes, sum(map(len, answer.routes))
        if answer.request.sampling.routes and answer.tokens:
            if rows != prompt + len(answer.tokens) - 1:
                raise RunError(f"the engine gave {rows} rows of routes for {prompt + len(answer.tokens) - 1} inputs")
            digest = hashlib.sha256(np.sort(joined[start : start + prompt]).astype(np.int16).tobytes()).digest()
            completions[index] = replace(completions[index], routes=Routes(((stash, start, start + rows),), digest))
        start += rows
    return completions


@dataclass
class Counts:
    received: int = 0  # requests
    ended: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0


class Engine(ABC):
    """It starts without weights. The order is: connect, then begin_update, load_round..., finish_update, wake.

    An update that finds it awake pauses the answers under way, and they go on under the new weights.
    """

    def __init__(self) -> None:
        self._version: int | None = None  # of complete weights
        self._incoming: int | None = None
        self._awake = False
        self._running = 0
        self._idle = asyncio.Event()
        self._idle.set()
        self._tickets = itertools.count()
        self._paused: dict[int, asyncio.Event] | None = None  # during a pause, the calls that wait, by ticket
        self.counts = Counts()

    def status(self) -> tuple[int, bool]:
        """The version of its weights, or -1, and whether it is awake."""
        return -1 if self._version is None else self._version, self._awake

    def own_metrics(self) -> Iterable[Any]:
        """The library's, as Prometheus metrics."""
        return ()

    async def generate(self, requests: Sequence[Request]) -> list[Completion]:
        answers, ticket = [_Answer(request) for request in requests], next(self._tickets)
        self.counts.received += len(requests)
        self.counts.prompt_tokens += sum(len(request.prompt) for request in requests)
        try:
            while unfinished := [answer for answer in answers if answer.finish is None]:
                while self._paused is not None:  # the next update may begin before a woken task has run
                    await self._paused.setdefault(ticket, asyncio.Event()).wait()
                await self._advance(unfinished)
        finally:
            self.counts.ended += len(requests)
        return _completions(answers)

    async def _advance(self, answers: list[_Answer]) -> None:
        if (version := self._version) is None:
            raise RunError("the engine's weights are missing or half written; publish them first")
        if not self._awake:
            raise RunError("the engine is asleep; wake it first")
        self._running += 1
        self._idle.clear()
        try:
            stretches = await self._generate([answer.rest() for answer in answers], version)
        finally:
            self._running -= 1
            if not self._running:
                self._idle.set()
        for answer, stretch in zip(answers, stretches, strict=True):
            answer.add(stretch, version)
            self.counts.generated_tokens += len(stretch.tokens)
        if self._paused is None and any(answer.finish is None for answer in answers):
            raise RunError("the engine abandoned a request")

    async def sleep(self) -> None:
        """Abandon running requests, which then fail. Free the KV cache and the weights, which are discarded."""
        self._unpause()
        await self._quiesce()
        await self._release_memory()

    async def doze(self) -> None:
        """Let running requests end, then free the KV cache alone. `wake` undoes it."""
        self._awake = False
        await self._idle.wait()
        await self._release_cache_memory()

    async def begin_update(self, version: int) -> None:
        if self._awake:
            self._paused = {}
        await self._quiesce()
        await self._claim_weight_memory()
        await self._begin_update(version)
        self._incoming = version

    async def finish_update(self) -> None:
        """Check that every piece arrived, and flush the prefix cache. Only then do the weights count."""
        version, self._incoming = self._incoming, None
        if version is None:
            raise RunError("no weight update is under way")
        await self._finish_update(version)
        self._version = version

    async def probe(self, request: Request) -> Stretch:
        """After an update that paused answers, and before `wake` lets them go on, so it waits behind none."""
        assert self._version is not None
        return (await self._generate([request], self._version))[0]

    async def wake(self) -> None:
        await self._claim_cache_memory()
        self._awake = True
        self._unpause()

    def _unpause(self) -> None:
        """The oldest calls go first, since the trainer is waiting for them."""
        paused, self._paused = self._paused or {}, None
        for ticket in sorted(paused):
            paused[ticket].set()

    async def _quiesce(self) -> None:
        self._version, self._incoming, self._awake = None, None, False
        while self._running:  # a request may be on its way into the engine, and be missed
            self._abort()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), _ABORT_INTERVAL_S)

    @abstractmethod
    async def connect(self, links: Sequence[Path]) -> None:
        """Where each rank's `Link` was left. By the first update, each has checked its layout against its model."""

    @abstractmethod
    async def load_round(self, index: int) -> None:
        """Copy each rank's inbox into its parameters. The reply acknowledges the inboxes."""

    @abstractmethod
    async def _generate(self, requests: Sequence[Request], version: int) -> list[Stretch]: ...

    @abstractmethod
    def _abort(self) -> None:
        """Make each running `_generate` return soon, with what it has."""

    @abstractmethod
    async def _begin_update(self, version: int) -> None: ...

    @abstractmethod
    async def _finish_update(self, version: int) -> None: ...

    @abstractmethod
    async def _release_memory(self) -> None: ...

    @abstractmethod
    async def _release_cache_memory(self) -> None: ...

    @abstractmethod
    async def _claim_weight_memory(self) -> None: ...

    @abstractmethod
    async def _claim_cache_memory(self) -> None: ...
