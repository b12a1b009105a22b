"""Scoring in processes of its own, so that a scorer can use signals, and one that never returns can be killed."""

import asyncio
import contextlib
import os
import pickle
import signal
import sys
from collections.abc import AsyncIterator
from typing import Any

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
                await scorer.stop()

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
    def __init__(self, config: RewardConfig) -> None:
        self._config = config
        self._process: asyncio.subprocess.Process | None = None

    async def start(self) -> None:
        if self._process is None:
            pipe = asyncio.subprocess.PIPE
            self._process = await asyncio.create_subprocess_exec(
                *_COMMAND, stdin=pipe, stdout=pipe, start_new_session=True
            )
            reply = await self.ask((self._config.function, self._config.kwargs), _IMPORT_TIMEOUT_S)
            if reply.failure:
                await self.stop()
                raise InputError(reply.failure)

    async def ask(self, message: Any, timeout_s: float) -> Score:
        """Any outcome but a reply ends the process, whose next reply would belong to this request."""
        assert self._process is not None and self._process.stdin is not None and self._process.stdout is not None
        reply = None
        try:
            async with asyncio.timeout(timeout_s):
                self._process.stdin.write(frame(message))
                size = int.from_bytes(await self._process.stdout.readexactly(LENGTH_BYTES))
                reply = Score(*pickle.loads(await self._process.stdout.readexactly(size)))
                return reply
        except TimeoutError:
            return Score(None, {}, f"the scorer was still running after {timeout_s:g} s")
        except asyncio.IncompleteReadError:
            return Score(None, {}, "the scorer's process died")
        finally:
            if reply is None:
                await self.stop()

    async def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with whatever the scorer started
            await process.wait()
