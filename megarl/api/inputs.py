"""Checking the prompts and samples that a user hands to a `Session`, before any worker sees them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from megarl.config.agent import SINGLE_TURN
from megarl.data.files.columns import Columns
from megarl.data.images.store import check_all_stored
from megarl.data.reading import with_images_read
from megarl.data.rows import to_row
from megarl.data.tokenizer import Tools
from megarl.errors import InputError, located
from megarl.images import has_images, images_in
from megarl.learners.learner import LearnerSpec
from megarl.sample import Sample, token_ids
from megarl.trainer.preflight.job import Job
from megarl.trajectory import Ints, Prompt, Trajectory


def to_prompts(given: Iterable[Any], job: Job, tools: Tools) -> list[Prompt]:
    """Tokenise texts and lists of messages with the chat template, and take token ids and `Prompt`s as they are."""
    prompts = _as_list("prompts", given)
    if prompts and all(isinstance(item, int | np.integer) or _is_message(item) for item in prompts):
        raise InputError("prompts must be a list of prompts, and this looks like one prompt; put it in a list")
    limit, made = job.recipe.data.max_prompt_tokens, []
    limit = min(limit, job.engine.max_sequence_tokens - job.recipe.rollout.max_response_tokens)
    for index, item in enumerate(prompts):
        prompt = _to_prompt(f"prompts[{index}]", item, job, tools, limit)
        with located(f"prompts[{index}]"):
            if not len(prompt.tokens):
                raise InputError("a prompt needs at least one token")
            if len(prompt.tokens) > limit:
                raise _too_long(str(len(prompt.tokens)), limit)
            _check_vocabulary(prompt.tokens, job.actor)
        made.append(prompt)
    return made


def checked_samples(given: Iterable[Any], model: LearnerSpec) -> list[Sample]:
    """Return the samples as a list, or raise InputError for the first one that the model cannot read."""
    samples = _as_list("samples", given)
    for index, sample in enumerate(samples):
        with located(f"samples[{index}]"):
            if not isinstance(sample, Sample):
                advice = "; make one with Sample.of" if isinstance(sample, Trajectory) else ""
                raise InputError(f"this is a {type(sample).__name__}, and not a Sample{advice}")
            _check_vocabulary(np.concatenate([sample.prompt, sample.response]), model)
            if has_images(sample.response[sample.mask]):
                raise InputError("its mask trains an image's tokens, which the model cannot predict")
            if (longest := max(segment.length for segment in sample.segments())) > model.max_tokens:
                raise InputError(
                    f"it has {longest} tokens, and the model and max_tokens_per_microbatch allow {model.max_tokens}"
                )
    return samples


def _as_list(name: str, given: Any) -> list[Any]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise InputError(f"{name} must be a list, and is a {type(given).__name__}; put it in a list")
    return list(given)


def _is_message(item: Any) -> bool:
    return isinstance(item, Mapping) and "role" in item


def _to_prompt(origin: str, item: Any, job: Job, tools: Tools, limit: int) -> Prompt:
    if isinstance(item, Prompt):
        return item
    if isinstance(item, Mapping):
        raise InputError(f"{origin} must be a text, a list of messages or a list of token ids, and is a dictionary")
    is_conversation = isinstance(item, list | tuple) and any(isinstance(part, Mapping) for part in item)
    if not (isinstance(item, str) or is_conversation):
        return Prompt(token_ids(origin, item))
    agent = job.recipe.agent
    loop = agent.default_loop if agent.multi_turn and agent.default_loop != SINGLE_TURN else None
    reader, record = job.tokenizer.image_reader, {"prompt": item if isinstance(item, str) else list(item)}
    record = with_images_read(origin, record, Columns(), reader and replace(reader, folder=Path()))
    rows = [replace(to_row(origin, record), loop=loop)]
    texts = job.tokenizer.rendered(rows, tools)
    if job.tokenizer.tokens_past(texts[0], limit):  # refuse a huge text without tokenising all of it
        with located(origin):
            raise _too_long(f"over {limit}", limit)
    return job.tokenizer.encoded(rows, texts)[0]


def _too_long(tokens: str, limit: int) -> InputError:
    return InputError(
        f"it has {tokens} tokens, and data.max_prompt_tokens and the model's context leave room for {limit}"
    )


def _check_vocabulary(tokens: Ints, model: LearnerSpec) -> None:
    if model.images:
        placed = list(images_in(tokens))
        check_all_stored(model.images.reader.store, (image.key for image in placed))
        tokens = np.delete(tokens, [row for image in placed for row in image.rows])
    if len(outside := tokens[(tokens < 0) | (tokens >= model.architecture.vocab)]):
        raise InputError(f"token id {outside[0]} is outside the model's vocabulary of {model.architecture.vocab}")
