"""Batched sampling: one prefill for each distinct prompt, then a token for each unfinished row at a time."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from megarl.rollout.engine import Request, Stretch
from megarl.rollout.transformers.kv_cache import KVCache
from megarl.trajectory import Choices

_CACHES = ("past_key_values", "cache_params")  # as transformers' models call theirs


@dataclass
class _Row:
    request: Request
    generator: torch.Generator  # its own, so that its tokens do not depend on the rest of the batch
    tokens: list[int]
    log_probs: list[float]
    routes: list[Choices]

    @property
    def stopped(self) -> bool:
        sampling = self.request.sampling
        return self.tokens[-1] in sampling.stop_tokens or len(self.tokens) >= sampling.max_tokens


@torch.inference_mode()
def decode(model: Any, requests: Sequence[Request], stretches: list[Stretch]) -> Iterator[None]:
    """Appends each request's tokens to its stretch, and yields after each token, so that the caller may give up."""
    rows = _rows(model, requests, stretches)
    cache = KVCache([len(request.prompt) for request in requests], model.device)
    live, logits = rows, _prefill(model, cache, rows)
    while True:
        _sample(logits, live)
        going = [index for index, row in enumerate(live) if not row.stopped]
        if not going:
            return
        yield
        if len(going) < len(live):
            live = [live[old] for old in cache.keep(going)]
        tokens = torch.tensor([row.tokens[-1] for row in live], device=model.device)
        logits, routes = _next_logits(model, cache, tokens[:, None], cache.start_step()[:, None], live)
        for index, row in enumerate(live):
            row.routes += [routes[index : index + 1]] if row.request.sampling.routes else []


@torch.inference_mode()
def decode_any(model: Any, requests: Sequence[Request], stretches: list[Stretch]) -> Iterator[None]:
    """`decode` through the model's own attention and cache. Only prompts of one length go together, unpadded."""
    rows, takes = _rows(model, requests, stretches), inspect.signature(model.forward).parameters
    options = {"use_cache": any(name in takes for name in _CACHES)} | (
        {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
    )
    for length in dict.fromkeys(len(request.prompt) for request in requests):
        own, cache = [row for row in rows if len(row.request.prompt) == length], dict[str, Any]()
        tokens = torch.from_numpy(np.stack([row.request.prompt for row in own])).to(model.device, torch.long)
        live = list(range(len(own)))
        while live:
            output = model(input_ids=tokens[:, -1:] if cache else tokens, **cache, **options)
            cache = {name: output[name] for name in _CACHES if name in takes and output.get(name) is not None}
            _sample(output.logits[live, -1].float(), [own[index] for index in live])
            live = [index for index in live if not own[index].stopped]
            tokens = torch.cat([tokens, tokens.new_tensor([row.tokens[-1:] for row in own])], 1)
            yield


def _rows(model: Any, requests: Sequence[Request], stretches: list[Stretch]) -> list[_Row]:
    return [
        _Row(request, torch.Generator(model.device).manual_seed(request.seed), tokens, log_probs, cast(Any, routes))
        for request, (tokens, log_probs, _, routes) in zip(requests, stretches, strict=True)
    ]


def _prefill(model: Any, cache: KVCache, rows: list[_Row]) -> Tensor:
    """The logits of each row's first token, [rows, vocab]."""
    sharing: dict[bytes, list[int]] = {}
    for index, row in enumerate(rows):
        sharing.setdefault(row.request.prompt.tobytes(), []).append(index)
    logits = torch.empty(len(rows), model.config.vocab_size, device=model.device)
    for indices in sharing.values():
        own = [rows[index] for index in indices]
        tokens = torch.tensor(own[0].request.prompt, dtype=torch.long, device=model.device)
        cache.start_prefill(indices)
        positions = torch.arange(len(tokens), device=model.device)
        logits[indices], routes = _next_logits(model, cache, tokens[None], positions[None], own)
        for row in own:
            row.routes += [routes[row.request.known_routes :]] if row.request.sampling.routes else []
    return logits


def _next_logits(
    model: Any, cache: KVCache, tokens: Tensor, positions: Tensor, rows: list[_Row]
) -> tuple[Tensor, Choices]:
    """With the experts that each token went to, if any of the rows wants them."""
    chosen: list[Tensor] = []
    with contextlib.ExitStack() as hooks:
        for layer in model.model.layers if any(row.request.sampling.routes for row in rows) else ():
            if hasattr(layer.mlp, "experts"):
                hooks.enter_context(layer.mlp.gate.register_forward_hook(lambda _, __, found: chosen.append(found[2])))
        output = model(input_ids=tokens, position_ids=positions, use_cache=False, logits_to_keep=1, kv_cache=cache)
    routes = torch.stack(chosen, 1) if chosen else torch.empty(0)
    return output.logits[:, 0].float(), routes.short().cpu().numpy()


def _sample(logits: Tensor, rows: list[_Row]) -> None:
    """Append one token to each row, by the Gumbel-max trick. A greedy row reports log-probs at temperature 1."""
    temperatures = [row.request.sampling.temperature for row in rows]
    log_probs = (logits / logits.new_tensor([t or 1.0 for t in temperatures])[:, None]).log_softmax(-1)
    uniform = torch.full_like(log_probs, 0.5)  # equal noise leaves a greedy row's order as it is
    for noise, row, temperature in zip(uniform, rows, temperatures, strict=True):
        if temperature:
            noise.uniform_(generator=row.generator)
    tokens = (log_probs - uniform.log_().neg_().log_()).argmax(-1, keepdim=True)
    chosen = log_probs.gather(-1, tokens)
    for row, token, log_prob in zip(rows, tokens[:, 0].tolist(), chosen[:, 0].tolist(), strict=True):
        row.tokens.append(token)
        row.log_probs.append(log_prob)
