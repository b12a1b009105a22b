"""Batched generation: a token for each unfinished row at a time. New prompts join the batch as rows leave it."""

import contextlib
import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megarl.cluster.transfers import to_device
from megarl.data.images.processor import ImageProcessor
from megarl.data.prefixes import Indices, shared_length
from megarl.operators.vision import ImageEncoder, rope_positions, splicing, whole_model_inputs
from megarl.rollout.transformers.kv_cache import KVCache, Span, Twins
from megarl.rollout.transformers.sampling import DecodingRow, TokenSampler
from megarl.trajectory import Ints

_CACHES = ("past_key_values", "cache_params")  # as transformers' models call theirs
_FEWEST_SAVED_TOKENS = 8  # for which a node is worth its own attention call in each layer
_PREFILL_TOKENS = 2048  # of one pass, unless a single prompt has more

Admit = Callable[[int], list[DecodingRow]]  # given the number of running rows, returns those that join them now


@torch.inference_mode()
def decode(model: Any, admit: Admit, encoder: ImageEncoder | None = None) -> Iterator[None]:
    """Generate until no row is left, appending to each row's `partial`. It yields after each pass of the model."""
    while rows := admit(0):
        sampler = TokenSampler(model.device)
        cache, tokens = _begin(model, sampler, rows, encoder)
        yield
        while going := sampler.going():
            if len(going) < len(sampler.rows):
                order, index = cache.keep(going)
                sampler.keep(order, index)
                tokens = tokens[index]
            if rows := admit(len(going)):
                new_cache, new_tokens = _begin(model, sampler, rows, encoder)
                cache.extend(new_cache)
                tokens = torch.cat([tokens, new_tokens])
            else:
                tokens = sampler.draw(*_step(model, cache, sampler.rows, tokens))
            yield
        del cache  # before the next batch's exists


@torch.inference_mode()
def decode_any(model: Any, admit: Admit) -> Iterator[None]:
    """Do as `decode` for a generic model, with its own attention and cache.

    Only prompts of one length are batched, and none joins a running batch.
    """
    takes = inspect.signature(model.forward).parameters
    options = {"use_cache": any(name in takes for name in _CACHES)} | (
        {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
    )
    while rows := admit(0):
        for length in dict.fromkeys(len(row.request.prompt) for row in rows):
            sampler, cache = TokenSampler(model.device), dict[str, Any]()
            sampler.add([row for row in rows if len(row.request.prompt) == length])
            tokens = to_device(np.stack([row.request.prompt for row in sampler.rows]).astype(np.int64), model.device)
            while sampler.going():
                output = model(input_ids=tokens[:, -1:] if cache else tokens, **cache, **options)
                cache = {name: output[name] for name in _CACHES if name in takes and output.get(name) is not None}
                tokens = torch.cat([tokens, sampler.draw(output.logits[:, -1].float())], 1)
                yield


@torch.inference_mode()
def decode_whole(model: Any, admit: Admit, images: ImageProcessor) -> Iterator[None]:
    """Do as `decode` for a `WholeModel`. Only equal prompts are batched, and they are computed once."""
    while rows := admit(0):
        for prompt in dict.fromkeys(row.request.prompt.tobytes() for row in rows):
            sampler = TokenSampler(model.device)
            sampler.add([row for row in rows if row.request.prompt.tobytes() == prompt])
            with whole_model_inputs(model, images, sampler.rows[0].request.prompt) as inputs:
                output = model.whole(**inputs, use_cache=True, logits_to_keep=1)
            first = torch.zeros(len(sampler.rows), dtype=torch.long, device=model.device)
            cache, tokens = output.past_key_values, sampler.draw(output.logits[first, -1].float())
            cache.reorder_cache(first)
            yield
            while sampler.going():
                output = model.whole(input_ids=tokens, past_key_values=cache, use_cache=True)
                tokens = sampler.draw(output.logits[:, -1].float())
                yield


def _begin(
    model: Any, sampler: TokenSampler, rows: list[DecodingRow], encoder: ImageEncoder | None
) -> tuple[KVCache, Tensor]:
    """Compute new rows' prompts, and add the rows to the sampler. Return their cache and their first tokens."""
    rows = sorted(rows, key=lambda row: row.request.prompt.tobytes())
    for row in rows:
        row.history = row.request.prompt.tobytes()
    lengths, positions, shifts = [len(row.request.prompt) for row in rows], None, None
    if encoder and encoder.tower.rope_axes:  # with that of the token after the prompt
        positions = [rope_positions(np.append(row.request.prompt, 0), encoder.images) for row in rows]
        shifts = [int(found[0, -1]) - length for found, length in zip(positions, lengths, strict=True)]
    cache = KVCache(lengths, model.device, shifts)
    sampler.add(rows)
    return cache, sampler.draw(*_prefill(model, cache, rows, encoder, positions))


def _step(model: Any, cache: KVCache, rows: list[DecodingRow], tokens: Tensor) -> tuple[Tensor, Tensor | None]:
    """Pass each row's latest token through the model. Return the rows' logits and expert routes."""
    routed = any(row.request.sampling.routes for row in rows)
    if (twins := _twins(rows, model.device)) is None:
        return _forward(model, cache, tokens, cache.start_step()[:, None], 1, routed)
    logits, routes = _forward(model, cache, tokens[twins.distinct], cache.start_step(twins)[:, None], 1, routed)
    return logits[twins.kinds], None if routes is None else routes[twins.kinds]


def _twins(rows: list[DecodingRow], device: torch.device) -> Twins | None:
    """Find the rows whose prompts and answers are equal so far. On a GPU the host sees tokens too late to tell."""
    if any(row.drawn > len(row.partial.tokens) for row in rows):
        for row in rows:
            row.history = (id(row),)
        return None
    kinds: dict[tuple[Hashable, int], int] = {}
    # Rows are equal if they were a token ago, and have drawn the same one.
    by_row = [kinds.setdefault((row.history, row.partial.tokens[-1]), len(kinds)) for row in rows]
    for row, kind in zip(rows, by_row, strict=True):
        row.history = kind
    if len(kinds) == len(rows):
        return None
    return Twins(to_device(np.unique(by_row, return_index=True)[1], device), to_device(np.array(by_row), device))


def _prefill(
    model: Any, cache: KVCache, rows: list[DecodingRow], encoder: ImageEncoder | None, by_axis: list[Indices] | None
) -> tuple[Tensor, Tensor | None]:
    """Fill the cache with the prompts. `by_axis` has each one's positions under multimodal RoPE.

    Return each row's logits for its first token, and the expert routes of its last prompt token. The routes of the
    earlier prompt tokens are added to the rows.
    """
    prompts, routed = [row.request.prompt for row in rows], any(row.request.sampling.routes for row in rows)
    spans, logits, routes = _spans(prompts), [], []
    for together in _passes(spans):
        tokens = np.concatenate([prompts[span.rows.start][span.start : span.stop] for span in together])
        positions = np.concatenate([np.arange(span.start, span.stop) for span in together])
        ends = np.cumsum([span.stop - span.start for span in together]) - 1
        cache.start_prefill(together)
        inputs = [to_device(array.astype(np.int64), model.device) for array in (tokens.clip(0), positions, ends)]
        axes = [by_axis[span.rows.start][:, span.start : span.stop] for span in together] if by_axis else None
        with _with_images(model, encoder, tokens, np.concatenate(axes, 1) if axes else None):
            found, chosen = _forward(model, cache, inputs[0][None], inputs[1][None], inputs[2], routed)
        logits.append(found)
        routes += [] if chosen is None else [chosen]
    last_span = np.empty(len(rows), np.int64)
    for number, span in enumerate(spans):
        last_span[span.rows] = number
    first_logits = torch.cat(logits)[to_device(last_span, model.device)]
    if not routed:
        return first_logits, None
    by_span = np.split(torch.cat(routes).short().cpu().numpy(), np.cumsum([span.stop - span.start for span in spans]))
    for index, row in enumerate(rows):
        path = [
            chosen for span, chosen in zip(spans, by_span, strict=False) if span.rows.start <= index < span.rows.stop
        ]
        row.add_routes(np.concatenate(path)[row.request.known_routes : -1])
    return first_logits, to_device(np.stack([by_span[number][-1] for number in last_span]), model.device)


def _with_images(
    model: Any, encoder: ImageEncoder | None, tokens: Ints, positions: Indices | None
) -> contextlib.AbstractContextManager[None]:
    return splicing(model.model, encoder, tokens, positions) if encoder else contextlib.nullcontext()


def _spans(prompts: list[Ints]) -> list[Span]:
    """Return the nodes of the sorted prompts' prefix tree, each after its parent. A short one joins its children."""
    spans, waiting = [], [(range(len(prompts)), 0)]
    links = [0, *map(shared_length, prompts, prompts[1:])]  # what each shares with the one before it
    while waiting:
        rows, start = waiting.pop()
        common = min(links[rows.start + 1 : rows.stop], default=len(prompts[rows.start]))
        longer = [row for row in rows if len(prompts[row]) > common]
        firsts = [row for row in longer if row == rows.start or links[row] == common]
        children = list(map(range, firsts, [*firsts[1:], rows.stop]))
        if len(longer) < len(rows) or (common - start) * (len(children) - 1) >= _FEWEST_SAVED_TOKENS:
            spans.append(Span(slice(rows.start, rows.stop), start, common))
            start = common
        waiting += [(child, start) for child in children]
    return spans


def _passes(spans: list[Span]) -> Iterator[list[Span]]:
    together: list[Span] = []
    for span in spans:
        if together and sum(member.stop - member.start for member in (*together, span)) > _PREFILL_TOKENS:
            yield together
            together = []
        together.append(span)
    yield together


def _forward(
    model: Any, cache: KVCache, tokens: Tensor, positions: Tensor, wanted: int | Tensor, routed: bool
) -> tuple[Tensor, Tensor | None]:
    """Run the model. Return the `wanted` logits, [rows, vocab], and each token's experts, [tokens, layers, chosen]."""
    chosen: list[Tensor] = []
    with contextlib.ExitStack() as hooks:
        for layer in model.model.layers if routed else ():
            if hasattr(layer.mlp, "experts"):
                router = layer.mlp.router if hasattr(layer.mlp, "router") else layer.mlp.gate
                hooks.enter_context(router.register_forward_hook(lambda _, __, found: chosen.append(found[2])))
        output = model(input_ids=tokens, position_ids=positions, use_cache=False, logits_to_keep=wanted, kv_cache=cache)
    return output.logits.flatten(0, 1).float(), torch.stack(chosen, 1) if routed else None
