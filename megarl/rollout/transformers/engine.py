"""The transformers engine, which generates inside the trainer's own process."""

import asyncio
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from megarl.cluster.devices import give_back_free_memory
from megarl.config.checks import check_keys
from megarl.errors import InputError
from megarl.operators.delta_net_layers import take_sequences_from
from megarl.rollout.engine import Engine, EngineSpec, Memory, Site
from megarl.rollout.requests import PartialCompletion, Request
from megarl.rollout.transformers.decoding import decode, decode_any
from megarl.rollout.transformers.kv_cache import cached_attention
from megarl.weights.sync.receiver import Receiver, ReceiverSpec

_BATCH_ARGUMENT, _DEFAULT_BATCH = "max_running_requests", 64
_FEW_ROWS = 64


def check(spec: EngineSpec) -> None:
    check_keys("rollout.engine_args", spec.args, [_BATCH_ARGUMENT], "the transformers engine")
    for key, value in spec.args.items():
        if not isinstance(value, int) or value < 1:
            raise InputError(f"rollout.engine_args.{key}={value!r} must be a positive whole number")


class TransformersEngine(Engine):
    def __init__(self, spec: EngineSpec, _site: Site) -> None:
        super().__init__()
        self._device = torch.device(spec.device)
        self._batch = spec.args.get(_BATCH_ARGUMENT, _DEFAULT_BATCH)
        self._model, self._decode = _empty_model(spec), decode if spec.architecture.layers_are_exact else decode_any
        self._decoding = asyncio.Lock()  # one KV cache at a time
        self._waiting: dict[object, dict[Request, PartialCompletion]] = {}  # calls, oldest first
        self._aborts = self._steps = 0

    async def connect(self, links: Sequence[Path]) -> None:
        (link,) = links
        self._receiver = Receiver(self._model, ReceiverSpec.collect(link))

    async def load_round(self, index: int) -> None:
        self._receiver.load(index)

    async def _generate(self, requests: Sequence[Request], version: int) -> list[PartialCompletion]:
        """Generate in batches. Calls that are waiting for their turn, as tool episodes' do, join to fill a batch."""
        # They have no `finish`, since their tokens show how they ended.
        partials = {request: PartialCompletion([], [], None, []) for request in requests}
        aborts, key = self._aborts, object()
        self._waiting[key] = partials
        try:
            async with self._decoding:
                joined = dict(self._waiting.pop(key, {}))
                while joined and self._waiting and len(joined) + len(next(iter(self._waiting.values()))) <= self._batch:
                    joined |= self._waiting.pop(next(iter(self._waiting)))
                batches = _batches(list(joined), self._batch)
                steps = (
                    True for batch in batches for _ in self._decode(self._model, batch, [joined[r] for r in batch])
                )
                while self._aborts == aborts and next(steps, False):
                    self._steps += 1
                    await asyncio.sleep(0)  # this may be the driver's event loop
        finally:
            self._waiting.pop(key, None)
        return [partials[request] for request in requests]

    def _decoding_progress(self) -> float:
        return self._steps

    def _abort(self) -> None:
        self._aborts += 1

    async def _begin_update(self, version: int) -> None:
        self._receiver.begin(version)

    async def _finish_update(self, version: int) -> None:
        self._receiver.finish()

    async def _release(self, parts: Sequence[Memory]) -> None:
        if "weights" in parts:
            for parameter in self._model.parameters():
                parameter.untyped_storage().resize_(0)
        give_back_free_memory(self._device.type)

    async def _claim(self, part: Memory) -> None:
        if part == "weights":  # each batch allocates its own KV cache, and none outlives it
            for parameter in self._model.parameters():
                parameter.untyped_storage().resize_(parameter.nbytes)
            self._receiver.note_addresses()


def _empty_model(spec: EngineSpec) -> Any:
    from transformers import AttentionInterface

    from megarl.weights.hf_model import give_memory, skeleton

    AttentionInterface.register("megarl", cached_attention)
    dtype = getattr(torch, spec.dtype)
    options = {"attn_implementation": "megarl"} if spec.architecture.layers_are_exact else {}
    model = skeleton(spec.folder, dtype, None, dict(spec.architecture.config_changes), **options).requires_grad_(False)
    give_memory(model, lambda like: torch.empty(like.shape, dtype=dtype, device=spec.device))
    if spec.architecture.layers_are_exact:
        take_sequences_from("kv_cache", model)
    if spec.device == "cpu" and dtype == torch.float32 and platform.machine() == "x86_64":
        for layer in (module for module in model.modules() if type(module) is nn.Linear):
            layer.__class__ = _FewRowsLinear
    return model.to(spec.device)


class _FewRowsLinear(nn.Linear):
    """A linear layer for decoding on a CPU. For few rows, oneDNN with the weights on the left is up to 3x as fast."""

    def forward(self, hidden: Tensor) -> Tensor:
        rows = hidden.reshape(-1, self.in_features)
        if not 1 < len(rows) <= _FEW_ROWS:
            return super().forward(hidden)
        transposed: Tensor = torch.ops.mkldnn._linear_pointwise(self.weight, rows.contiguous(), None, "none", [], "")
        output = transposed.T.contiguous().view(*hidden.shape[:-1], -1)
        return output if self.bias is None else output.add_(self.bias)


def _batches(requests: Sequence[Request], size: int) -> list[list[Request]]:
    """Divide requests into batches of similar prompt lengths. A group is split only if it is larger than a batch."""
    groups: dict[int, list[Request]] = {}
    for request in sorted(requests, key=lambda request: len(request.prompt)):
        groups.setdefault(request.group, []).append(request)
    batches: list[list[Request]] = []
    for members in (group[i : i + size] for group in groups.values() for i in range(0, len(group), size)):
        if not batches or len(batches[-1]) + len(members) > size:
            batches.append([])
        batches[-1] += members
    return batches
