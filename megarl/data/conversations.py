"""Conversations for supervised training, as trajectories in which the assistant's tokens count as sampled."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from megarl.data.files.columns import Columns
from megarl.data.files.sources import Split, find_files
from megarl.data.rows import as_messages, as_prompt, as_text, filled, records_of, renamed, with_system
from megarl.data.tokenizer import Tokenizer, Tools
from megarl.errors import InputError
from megarl.trajectory import Prompt, Trajectory, as_if_sampled

_Span = tuple[int, int]  # of characters
_USUAL = Columns(supervised=True)


@dataclass(frozen=True)
class Conversation:
    origin: str
    messages: list[dict[str, Any]]
    first_trained: int  # assistant messages before this one belong to the prompt
    tools: Tools | None = None  # the row's own


def read_conversations(sources: Sequence[str], columns: Columns = _USUAL, split: Split = "train") -> list[Conversation]:
    records = (found for source in sources for found in records_of(find_files(source, split), columns))
    return [_conversation(origin, record, columns) for origin, record in records]


def to_trajectories(conversation: Conversation, tokenizer: Tokenizer, tools: Tools = ()) -> list[Trajectory]:
    """One for the whole conversation, unless the template rewrites earlier turns, as Qwen3's drops their reasoning.

    Then each turn is trained in the context in which it would be generated. `tools` are for a row that lists none.
    """
    texts: list[tuple[str, list[_Span]]] = []
    for index, message in enumerate(conversation.messages):
        if message["role"] == "assistant" and index >= conversation.first_trained:
            text, span = _turn(
                conversation, index, tokenizer, tools if conversation.tools is None else conversation.tools
            )
            earlier = texts.pop()[1] if texts and text.startswith(texts[-1][0]) else []
            texts.append((text, [*earlier, span]))
    return [_trajectory(conversation.origin, text, spans, tokenizer) for text, spans in texts]


def _conversation(origin: str, given: dict[str, Any], columns: Columns) -> Conversation:
    record = renamed(origin, given, columns)
    tools = _tools(origin, record)
    if record.get("messages") is not None:
        messages = as_messages(with_system(record, as_prompt(origin, record["messages"], "messages")))
        if messages[0]["role"] == "assistant" or all(message["role"] != "assistant" for message in messages):
            raise InputError(f"{origin}: `messages` needs an assistant message, after at least one other")
        return Conversation(origin, messages, 0, tools)
    if record.get("prompt") is None or record.get("response") is None:
        raise InputError(f"{origin}: a row needs `messages`, or `prompt` and `response`; this one has {filled(given)}")
    if not isinstance(record["response"], str | int | float):
        raise InputError(f"{origin}: `response` must be text")
    prompt = as_messages(with_system(record, as_prompt(origin, record["prompt"])))
    return Conversation(
        origin, [*prompt, {"role": "assistant", "content": as_text(record["response"])}], len(prompt), tools
    )


def _tools(origin: str, record: dict[str, Any]) -> Tools | None:
    tools = record.get("tools")
    try:
        tools = json.loads(tools) if isinstance(tools, str) else tools
        if tools is None or (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            return tools
    except ValueError:
        pass
    raise InputError(f"{origin}: `tools` must be a list of schemas, or such a list as JSON text")


def _turn(conversation: Conversation, index: int, tokenizer: Tokenizer, tools: Tools) -> tuple[str, _Span]:
    """The text up to the end of one assistant message, and where the model's part of it lies."""
    origin, messages = conversation.origin, conversation.messages
    before = tokenizer.render(origin, messages[:index], for_generation=True, tools=tools)
    text = tokenizer.render(origin, messages[: index + 1], for_generation=False, tools=tools)
    if not text.startswith(before):
        raise InputError(f"{origin}: the chat template does not write message {index + 1} after its generation prompt")
    if tokenizer.templated:
        text = text.rstrip()  # a separator after the end token is the template's to write, not the model's
    return text, (len(before), len(text))


def _trajectory(origin: str, text: str, spans: list[_Span], tokenizer: Tokenizer) -> Trajectory:
    tokens, offsets = tokenizer.encode_with_offsets(origin, text)
    trained = np.any([(offsets[:, 1] > start) & (offsets[:, 0] < stop) for start, stop in spans], axis=0)
    trained[0] = False  # nothing predicts it
    if not trained.any():
        raise InputError(f"{origin}: the assistant's text comes to no tokens")
    first = int(trained.argmax())
    return as_if_sampled(Prompt(tokens[:first]), tokens[first:], trained[first:])
