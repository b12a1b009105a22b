"""Scoring in processes of its own, so that a scorer can use signals, and one that never returns can be killed."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from typing import Any

from megarl.cluster.signals import deaf_children
from megarl.config.schema import RewardConfig
from megarl.errors import InputError
from megarl.rewards.worker import LENGTH_BYTES, Score, frame
from megarl.trajectory import Prompt

_IMPORT_TIMEOUT_S = 300
_COMMAND = (sys.executable, "-P", "-c", "from megarl.rewards.worker import serve; serve()")


class RewardPool:
    def __init__(self, config: RewardConfig) -> None:
        self._config = config
        self._scorers = [_ScorerProcess(config) for _ in range(config.workers)]
        self._free: asyncio.LifoQueue[_ScorerProcess] = asyncio.LifoQueue()
        for scorer in reversed(self._scorers):
            self._free.put_nowait(scorer)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """One process starts at once, so that a function that cannot be loaded stops the run early."""
        try:
            await self._scorers[0].start()
            yield
        finally:
            for scorer in self._scorers:
                scorer.stop()

    async def score(self, prompt: Prompt, solution: str) -> Score:
        scorer = await self._free.get()
        try:
            await scorer.start()
            arguments = {
                "data_source": prompt.data_source,
                "solution_str": solution,
                "ground_truth": prompt.ground_truth,
                "extra_info": prompt.extra_info,
            }
            return await scorer.ask(arguments, self._config.timeout_s)
        finally:
            self._free.put_nowait(scorer)


class _ScorerProcess:
    """Not an asyncio subprocess: importing SGLang replaces the event loop policy, after which those cannot start."""

    def __init__(self, config: RewardConfig) -> None:
        self._config = config
        self._process: subprocess.Popen[bytes] | None = None

    async def start(self) -> None:
        if self._process is None:
            ours, theirs = socket.socketpair()
            with theirs:
                self._reader, self._writer = await asyncio.open_connection(sock=ours)
                with deaf_children():
                    self._process = subprocess.Popen(_COMMAND, stdin=theirs.fileno(), start_new_session=True)
            reply = await self.ask((self._config.function, self._config.kwargs), _IMPORT_TIMEOUT_S)
            if reply.failure:
                self.stop()
                raise InputError(reply.failure)

    async def ask(self, message: Any, timeout_s: float) -> Score:
        """Any outcome but a reply ends the process, whose next reply would belong to this request."""
        reply = None
        try:
            async with asyncio.timeout(timeout_s):
                self._writer.write(frame(message))
                size = int.from_bytes(await self._reader.readexactly(LENGTH_BYTES))
                reply = Score(*pickle.loads(await self._reader.readexactly(size)))
                return reply
        except TimeoutError:
            return Score(None, {}, f"the scorer was still running after {timeout_s:g} s")
        except (asyncio.IncompleteReadError, ConnectionError):
            return Score(None, {}, "the scorer's process died")
        finally:
            if reply is None:
                self.stop()

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            self._writer.close()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with whatever the scorer started
            process.wait()
