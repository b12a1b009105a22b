"""The transformers engine, which generates inside the trainer's own process."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from megarl.cluster.devices import give_back_free_memory
from megarl.config.checks import check_keys
from megarl.config.engines import TRANSFORMERS
from megarl.errors import InputError
from megarl.operators.delta_net_layers import take_sequences_from
from megarl.operators.vision import ImageEncoder
from megarl.rollout.engine import Engine, EngineSpec, Memory, Site
from megarl.rollout.requests import PartialCompletion, Request
from megarl.rollout.transformers.cpu_layers import speed_up
from megarl.rollout.transformers.decoding import Admit, decode, decode_any, decode_whole
from megarl.rollout.transformers.kv_cache import cached_attention
from megarl.rollout.transformers.sampling import DecodingRow
from megarl.weights.sync.receiver import Receiver, ReceiverSpec

_BATCH_ARGUMENT, _DEFAULT_BATCH = TRANSFORMERS.running_limit_argument, 64
_ROOM_TO_JOIN = 0.25  # of a batch


def check(spec: EngineSpec) -> None:
    check_keys("rollout.engine_args", spec.args, [_BATCH_ARGUMENT], "the transformers engine")
    for key, value in spec.args.items():
        if not isinstance(value, int) or value < 1:
            raise InputError(f"rollout.engine_args.{key}={value!r} must be a positive whole number")


class TransformersEngine(Engine):
    def __init__(self, spec: EngineSpec, _site: Site) -> None:
        super().__init__(spec.tokenizer)
        self._device = torch.device(spec.device)
        self._batch = spec.args.get(_BATCH_ARGUMENT, _DEFAULT_BATCH)
        self._model, model = _empty_model(spec), spec.architecture
        self._encoder: ImageEncoder | None = None
        self._decode: Callable[[Any, Admit], Iterator[None]] = decode if model.layers_are_exact else decode_any
        if model.tower and spec.images and model.tower.spliced:
            self._encoder = ImageEncoder(self._model.vision, model.tower, spec.images, spec.tower_source)
            self._decode = partial(decode, encoder=self._encoder)
        elif model.tower and spec.images:
            self._decode = partial(decode_whole, images=spec.images)
        is_fp32_on_cpu = (spec.device, spec.dtype) == ("cpu", "float32")
        self._products = speed_up(self._model, model) if is_fp32_on_cpu and not model.runs_whole else []
        self._waiting: deque[DecodingRow] = deque()  # oldest first
        self._replies: dict[DecodingRow, asyncio.Future[None]] = {}
        self._admitted: list[DecodingRow] = []  # that have not been replied to
        self._decoding: asyncio.Task[None] | None = None
        self._steps = 0

    def close(self) -> None:
        self._abort()

    async def connect(self, links: Sequence[Path]) -> None:
        (link,) = links
        self._receiver = Receiver(self._model, ReceiverSpec.collect(link))

    async def _generate(self, request: Request, version: int) -> PartialCompletion:
        row = DecodingRow(request, self._watcher_for(request))
        self._waiting.append(row)
        self._replies[row] = asyncio.get_running_loop().create_future()
        # The task starts after the other requests of this turn of the event loop, so equal calls give equal batches.
        self._decoding = self._decoding or asyncio.create_task(self._decode_all())
        try:
            await self._replies[row]
        finally:
            row.stopped = True
            del self._replies[row]
        return row.partial

    async def _decode_all(self) -> None:
        """Generate for as long as there are requests, and reply to each as soon as it ends."""
        try:
            for _ in self._decode(self._model, self._admit):
                self._steps += 1
                self._reply([row for row in self._admitted if row.stopped])
                self._admitted = [row for row in self._admitted if not row.stopped]
                await asyncio.sleep(0)  # this may be the driver's event loop
            self._reply(self._admitted)
        except (Exception, SystemExit) as error:
            for reply in self._replies.values():
                if not reply.done():
                    reply.set_exception(error)
            self._waiting.clear()
        self._admitted, self._decoding = [], None

    def _admit(self, running: int) -> list[DecodingRow]:
        """Take the oldest waiting rows, in whole groups. Joining costs a pass, so they wait for enough room."""
        room, rows = self._batch - running, list[DecodingRow]()
        if room < min(len(self._waiting), self._batch * _ROOM_TO_JOIN):
            return rows
        while self._waiting and len(rows) < room:
            if not (row := self._waiting.popleft()).stopped:
                rows.append(row)
        cut = self._waiting[0].request.group if self._waiting else None
        if running or any(row.request.group != cut for row in rows):  # else the group is larger than a batch
            while rows and rows[-1].request.group == cut:
                self._waiting.appendleft(rows.pop())
        self._admitted += rows
        return rows

    def _reply(self, rows: Iterable[DecodingRow]) -> None:
        for row in rows:
            if row in self._replies and not self._replies[row].done():
                self._replies[row].set_result(None)

    def _decoding_progress(self) -> float:
        return self._steps

    def _abort(self) -> None:
        if self._decoding is not None:
            self._decoding.cancel()  # it makes no further pass, and its cache goes with it
        self._reply(self._replies)
        self._waiting.clear()
        self._admitted, self._decoding = [], None

    async def _receive(self, version: int, sync: int) -> None:
        self._forget_products()
        if self._encoder and self._encoder.tower.trained:
            self._encoder.name = object()  # the features that it has cached are those of older weights
        await self._receiver.receive(sync)
        self._receiver.check()

    async def _release(self, parts: Sequence[Memory]) -> None:
        if "weights" in parts:
            self._forget_products()
            for parameter in self._model.parameters():
                parameter.untyped_storage().resize_(0)
        if self._device.type == "cuda":  # on a CPU, the trainer reuses it from this process's heap
            give_back_free_memory("cuda")

    def _forget_products(self) -> None:
        for weights in self._products:
            weights.forget()

    async def _claim(self, part: Memory) -> None:
        if part == "weights":  # each batch allocates its own KV cache, and none outlives it
            for parameter in self._model.parameters():
                parameter.untyped_storage().resize_(parameter.nbytes)
            self._receiver.note_addresses()


def _empty_model(spec: EngineSpec) -> Any:
    from transformers import AttentionInterface

    from megarl.weights.hf_model import give_memory, skeleton
    from megarl.weights.hf_tower import WholeModel

    AttentionInterface.register("megarl", cached_attention)
    dtype = getattr(torch, spec.dtype)
    options = {"attn_implementation": "megarl"} if spec.architecture.layers_are_exact else {}
    if spec.architecture.runs_whole:
        model: Any = WholeModel.of(spec.folder, spec.architecture, dtype)
    else:
        model = skeleton(spec.folder, dtype, None, dict(spec.architecture.config_changes), **options)
        if spec.architecture.layers_are_exact:
            take_sequences_from("kv_cache", model)
        if spec.architecture.tower:
            model.vision = WholeModel.of(spec.folder, spec.architecture, dtype).vision
    give_memory(model.requires_grad_(False), lambda like: torch.empty(like.shape, dtype=dtype, device=spec.device))
    return model.to(spec.device)
