"""One tensor-parallel vLLM replica behind the engine interface."""

import asyncio
import contextlib
import itertools
import os
from collections.abc import Awaitable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from megarl.errors import RunError, WorkerLostError
from megarl.rollout.engine import Engine, EngineSpec, Request, Site, Stretch
from megarl.rollout.metrics import LibraryMetrics
from megarl.rollout.processes import EngineProcesses, all_ended
from megarl.rollout.vllm import settings
from megarl.rollout.vllm.plugins import PARENT_VARIABLE

R = TypeVar("R")
_DISCARD_WEIGHTS = 2  # vLLM's level of sleep


class VLLMEngine(Engine):
    def __init__(self, spec: EngineSpec, site: Site) -> None:
        super().__init__()
        site.scratch.mkdir()
        settings.prepare_environment(spec.device)
        os.environ[PARENT_VARIABLE] = str(os.getpid())
        from vllm import AsyncEngineArgs
        from vllm.v1.engine.async_llm import AsyncLLM

        class OwnedLLM(AsyncLLM):  # type: ignore[misc]
            def __del__(self) -> None:
                """`close` shuts it down. A second time, as the interpreter exits, would print a traceback."""

        self._processes, self._metrics = EngineProcesses("vLLM", lambda _: spec.parallel.tp > 1), LibraryMetrics()
        capturing = self._metrics.capturing(site.scratch / "metrics") if spec.metrics else contextlib.nullcontext()
        with capturing, self._processes.starting():
            self._llm = OwnedLLM.from_engine_args(AsyncEngineArgs(**settings.engine_arguments(spec)))
        self._names, self._open = map(str, itertools.count()), set[str]()
        self._aborting: asyncio.Task[None] | None = None
        self._has_weights = self._has_cache = True  # their memory
        self._unsent_links: Sequence[Path] = ()

    def close(self) -> None:
        self._llm.shutdown(timeout=0)
        self._processes.close()

    def own_metrics(self) -> Iterable[Any]:
        return self._metrics.collect()

    async def connect(self, links: Sequence[Path]) -> None:
        self._unsent_links = links  # its weights may have no memory now

    async def load_round(self, index: int) -> None:
        await self._command("load", index)

    async def _generate(self, requests: Sequence[Request], version: int) -> list[Stretch]:
        return await self._guard(all_ended(map(self._complete, requests)))

    async def _complete(self, request: Request) -> Stretch:
        from vllm import SamplingParams
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind

        sampling, name = request.sampling, next(self._names)
        parameters = SamplingParams(
            temperature=sampling.temperature,
            max_tokens=sampling.max_tokens,
            stop_token_ids=list(sampling.stop_tokens),
            ignore_eos=True,  # only those end an answer
            seed=request.seed,
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        self._open.add(name)
        try:
            replies = [own async for own in self._llm.generate(tokens_input(request.prompt.tolist()), parameters, name)]
        finally:
            self._open.discard(name)
        (output,) = replies[-1].outputs
        if output.finish_reason not in ("stop", "length", "abort"):
            raise RunError(f"vLLM ended a request with {output.finish_reason}")
        tokens = list(output.token_ids)
        log_probs = [entry[token].logprob for token, entry in zip(tokens, output.logprobs or (), strict=True)]
        return Stretch(tokens, log_probs, None if output.finish_reason == "abort" else output.finish_reason)

    def _abort(self) -> None:
        self._aborting = asyncio.ensure_future(self._llm.abort(list(self._open)))

    async def _begin_update(self, version: int) -> None:
        await self._pause()
        if self._unsent_links:
            await self._command("connect", list(map(str, self._unsent_links)))
            self._unsent_links = ()
        await self._command("begin", version)

    async def _finish_update(self, version: int) -> None:
        await self._command("finish")
        if not await self._guard(self._llm.reset_prefix_cache()):
            raise RunError("vLLM refused the weight update: the cache was not flushed")
        if self._has_cache:
            await self._guard(self._llm.resume_generation())

    async def _pause(self) -> None:
        """The scheduler learns of an abort a little later than its request does. Without its cache it is paused."""
        if self._has_cache:
            await self._guard(self._llm.pause_generation(mode="abort", clear_cache=False))

    async def _release_memory(self) -> None:
        if self._has_weights:
            await self._guard(self._llm.sleep(_DISCARD_WEIGHTS))
            self._has_weights = self._has_cache = False

    async def _release_cache_memory(self) -> None:
        if self._has_cache:
            await self._pause()
            await self._guard(self._llm.release_kv_cache_memory())
            self._has_cache = False

    async def _claim_weight_memory(self) -> None:
        if not self._has_weights:
            await self._guard(self._llm.wake_up(["weights"]))
            self._has_weights = True

    async def _claim_cache_memory(self) -> None:
        if not self._has_cache:
            await self._guard(self._llm.wake_up())
            self._has_weights = self._has_cache = True

    async def _command(self, name: str, argument: Any = None) -> None:
        failures = await self._guard(self._llm.collective_rpc("megarl_sync", args=(name, argument)))
        if any(failures):
            raise RunError("; ".join(filter(None, failures)))

    async def _guard(self, call: Awaitable[R]) -> R:
        """vLLM may notice a death first."""
        from vllm.v1.engine.exceptions import EngineDeadError

        try:
            return await self._processes.guard(call)
        except EngineDeadError:
            raise WorkerLostError("vLLM's engine died; any traceback of its own is printed above") from None
