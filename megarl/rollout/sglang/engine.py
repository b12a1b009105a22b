"""One tensor-parallel SGLang replica behind the engine interface."""

import base64
import functools
import itertools
import json
from collections.abc import Awaitable, Sequence
from typing import Any

import numpy as np
import torch

from megarl.errors import RunError
from megarl.images import has_images
from megarl.rollout.engine import EngineSpec, Memory, Site
from megarl.rollout.requests import PartialCompletion, Request
from megarl.rollout.served import Argument, Command, ServedEngine
from megarl.rollout.sglang import settings
from megarl.rollout.sglang.images import ImageInputs
from megarl.rollout.sglang.prefill import SharedPrefill
from megarl.rollout.sglang.server import SGLangServer
from megarl.trajectory import Choices, Ints

_TAGS = {"weights": ["weights"], "cache": ["kv_cache", "cuda_graph"]}
_DRAIN_TIMEOUT_S = 60
_TOKENS_BETWEEN_LOOKS = 8  # for a stop string, or to stream them


def start_server(spec: EngineSpec, site: Site) -> SGLangServer:
    """Start the replica's ranks on this node. Those on its other nodes must start at the same time."""
    settings.select_device(spec.device)
    settings.select_network(site)
    return SGLangServer(settings.engine_arguments(spec, site))


class SGLangEngine(ServedEngine):
    def _launch(self, spec: EngineSpec, site: Site) -> None:
        self._server, self._ranks, self._model = start_server(spec, site), spec.parallel.tp, spec.architecture
        turns = itertools.cycle(range(spec.parallel.dp) if spec.parallel.dp > 1 else [None])
        self._attention_rank = functools.lru_cache(1 << 16)(lambda _group: next(turns))  # each has a cache of its own
        self._manager, self._failure_file = self._server.manager, site.scratch / "failure"
        self._in_session, self._drained, self._aborts = False, True, 0
        self._shared_prefill = None if spec.args.get("disable_radix_cache") else SharedPrefill(self._prefill)
        self._images = ImageInputs(spec.images, spec.dtype) if spec.images and spec.architecture.tower else None

        from sglang.srt.managers import io_struct

        self._messages = io_struct

    def close(self) -> None:
        self._server.close()
        if self._images:
            self._images.close()

    async def _complete(self, request: Request, version: int, name: str) -> PartialCompletion:
        self._drained, aborts = False, self._aborts
        if self._shared_prefill is not None:
            await self._shared_prefill.wait(request)
        asking = await self._request_for(request.prompt, request.group, **self._options_of(request), rid=name)
        if self._aborts != aborts:
            return PartialCompletion([], [], None)
        return await self._server.guard(self._ask(asking, request, version))

    async def _prefill(self, group: int, tokens: Ints) -> None:
        asking = await self._request_for(tokens, group, sampling_params={"max_new_tokens": 0})
        await self._server.guard(anext(self._manager.generate_request(asking, None)))

    async def _request_for(self, tokens: Ints, group: int, **options: Any) -> Any:
        """Build SGLang's own request, since `Engine.async_generate` cannot ask for allowed sets."""
        inputs = await self._images.of(tokens) if self._images and has_images(tokens) else None
        ids = inputs.input_ids if inputs else tokens.tolist()
        asking = self._messages.GenerateReqInput(input_ids=ids, routed_dp_rank=self._attention_rank(group), **options)
        asking.multimodal_inputs = inputs
        return asking

    async def _settle(self) -> None:
        """Wait until the scheduler is idle.

        It holds a request briefly after replying, and refuses to release or flush.
        """
        if not self._drained:
            reply = await self._server.guard(self._manager.flush_cache(timeout_s=_DRAIN_TIMEOUT_S))
            if not reply.success:
                raise RunError(f"SGLang did not become idle: {reply.message}")
            self._drained = True

    def _decoding_progress(self) -> float:
        """Return when the scheduler last reported. It does so for each request every 50 tokens, and at its end."""
        return float(self._manager.last_receive_tstamp)

    def _abort(self) -> None:
        self._aborts += 1
        self._manager.abort_request(abort_all=True)

    def _abort_request(self, name: str) -> None:
        self._manager.abort_request(name)

    def _options_of(self, request: Request) -> dict[str, Any]:
        sampling = request.sampling
        parameters = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": min(sampling.top_k, self._model.vocab),
            "max_new_tokens": sampling.max_tokens,
            "stop_token_ids": list(sampling.stop_tokens),
            "ignore_eos": not sampling.stop_tokens,
            "sampling_seed": request.seed,
            "stream_interval": _TOKENS_BETWEEN_LOOKS,
        }
        return {
            "sampling_params": parameters,
            "return_logprob": True,
            "return_routed_experts": sampling.routes,
            "routed_experts_start_len": request.known_routes if sampling.routes else 0,
            "return_sampling_mask": sampling.allowed_sets,
        }

    async def _ask(self, asking: Any, request: Request, version: int) -> PartialCompletion:
        sampling, watcher, name = request.sampling, self._watcher_for(request), asking.rid
        asking.stream = watcher is not None
        async for reply in self._manager.generate_request(asking, None):
            if watcher and not reply["meta_info"]["finish_reason"] and watcher.has_stopped(reply["output_ids"]):
                self._abort_request(name)
        meta = reply["meta_info"]
        finish = meta["finish_reason"]["type"]
        if finish not in ("stop", "length", "abort"):
            raise RunError(f"SGLang ended a request with {meta['finish_reason']}")
        if meta["weight_version"] != str(version):
            raise RunError(f"SGLang served weight version {meta['weight_version']}, not {version}")
        entries = meta.get("output_token_logprobs") or []
        tokens, log_probs, allowed = [entry[1] for entry in entries], [entry[0] for entry in entries], []
        if sampling.allowed_sets and tokens:  # the usual log-probs are those before truncation
            allowed, log_probs = meta["output_token_sampling_mask"], meta["output_token_sampling_logprobs"]
        routes = [self._routes(meta.get("routed_experts") or "")] if sampling.routes else []
        return PartialCompletion(tokens, log_probs, None if finish == "abort" else finish, routes, allowed)

    def _routes(self, encoded: str) -> Choices:
        """Decode a reply's expert routes, [tokens, layers with experts, chosen]. SGLang includes the dense layers."""
        shape = -1, len(self._model.layers), self._model.experts_per_token
        routes = np.frombuffer(base64.b64decode(encoded), np.int32).reshape(shape)
        return routes[:, list(self._model.expert_layers)].astype(np.int16, order="C")

    async def _receive_and_flush(self, version: int, sync: int) -> None:
        await self._command("receive", sync, flush_cache=True, weight_version=str(version))
        self._in_session = False
        await self._expect(self._manager.end_weight_update(self._messages.EndWeightUpdateReqInput()))

    async def _release(self, parts: Sequence[Memory]) -> None:
        await self._settle()
        message = self._messages.ReleaseMemoryOccupationReqInput(tags=[tag for part in parts for tag in _TAGS[part]])
        await self._server.guard(self._manager.release_memory_occupation(message))

    async def _claim(self, part: Memory) -> None:
        asking = self._messages.RpcReqInput(method=settings.CHECK_ROOM, parameters={"part": part})
        room = await self._server.guard(self._manager.collective_rpc(asking))
        if not room.success:
            raise RunError(room.message)
        message = self._messages.ResumeMemoryOccupationReqInput(tags=_TAGS[part])
        await self._server.guard(self._manager.resume_memory_occupation(message))

    async def _command(self, name: Command, argument: Argument, **options: Any) -> None:
        """Send a sync command to every rank's loader, opening the update session that SGLang needs for it."""
        from sglang.srt.utils.serialization import MultiprocessingSerializer

        if not self._in_session:
            await self._expect(self._manager.begin_weight_update(self._messages.BeginWeightUpdateReqInput()))
            self._in_session = True
        command = json.dumps([name, argument, str(self._failure_file)])
        payloads = [MultiprocessingSerializer.serialize([(command, torch.empty(0))]) for _ in range(self._ranks)]
        message = self._messages.UpdateWeightsFromTensorReqInput(
            serialized_named_tensors=payloads, load_format=settings.LOADER, **{"flush_cache": False} | options
        )
        await self._expect(self._manager.update_weights_from_tensor(message))
        if self._failure_file.exists():
            failures = self._failure_file.read_text()
            self._failure_file.unlink()
            raise RunError(failures)

    async def _expect(self, call: Awaitable[tuple[bool, Any]]) -> None:
        succeeded, message = await self._server.guard(call)
        if not succeeded:
            raise RunError(f"SGLang refused the weight update: {message}")
