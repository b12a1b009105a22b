"""The interface of an engine replica, and the rule that it never generates from incomplete weights."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.errors import RunError
from megarl.trajectory import Finish, Floats, Ints, Sampling
from megarl.weights.architecture import Architecture
from megarl.weights.receiver import Link

_ABORT_INTERVAL_S = 0.5


@dataclass(frozen=True)
class EngineSpec:
    folder: Path  # for config.json; the weights come from the trainer
    architecture: Architecture
    dtype: str
    device: str
    tp: int
    max_sequence_tokens: int
    memory_fraction: float
    args: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Ints
    sampling: Sampling
    seed: int
    group: int  # a group stays on one replica, which then computes its prompt once


@dataclass(frozen=True, eq=False)
class Completion:
    tokens: Ints  # [new], with the stop token if one ended it
    log_probs: Floats  # [new], at the sampling temperature
    version: int
    finish: Finish


class Engine(ABC):
    """It starts without weights. The order is: connect, then begin_update, load_round..., finish_update, wake."""

    def __init__(self) -> None:
        self._version: int | None = None  # of complete weights
        self._incoming: int | None = None
        self._awake = False
        self._running = 0
        self._idle = asyncio.Event()
        self._idle.set()

    async def generate(self, requests: Sequence[Request]) -> list[Completion]:
        if self._version is None:
            raise RunError("the engine's weights are missing or half written; publish them first")
        if not self._awake:
            raise RunError("the engine is asleep; wake it first")
        self._running += 1
        self._idle.clear()
        try:
            return await self._generate(requests, self._version)
        finally:
            self._running -= 1
            if not self._running:
                self._idle.set()

    async def sleep(self) -> None:
        """Abandon running requests, which then fail. Free the KV cache and the weights, which are discarded."""
        self._awake = False
        while self._running:  # a request may be on its way into the engine, and be missed
            self._abort()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), _ABORT_INTERVAL_S)
        await self._quiesce()
        await self._release_memory()

    async def doze(self) -> None:
        """Let running requests end, then free the KV cache alone. `wake` undoes it."""
        self._awake = False
        await self._idle.wait()
        await self._release_cache_memory()

    async def begin_update(self, version: int) -> None:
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

    async def wake(self) -> None:
        await self._claim_cache_memory()
        self._awake = True

    async def _quiesce(self) -> None:
        self._version, self._incoming, self._awake = None, None, False
        await self._idle.wait()

    @abstractmethod
    async def connect(self, links: Sequence[Link]) -> None:
        """Say how weights will reach each rank. By the first update, each has checked its layout against its model."""

    @abstractmethod
    async def load_round(self, index: int) -> None:
        """Copy each rank's inbox into its parameters. The reply acknowledges the inboxes."""

    @abstractmethod
    async def _generate(self, requests: Sequence[Request], version: int) -> list[Completion]: ...

    @abstractmethod
    def _abort(self) -> None:
        """Make each running `_generate` raise RunError soon."""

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
