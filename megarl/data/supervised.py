"""Conversations as trajectories, in which the tokens of the trained messages count as sampled."""

from collections import Counter

import numpy as np

from megarl.data.chat.reasoning import THINK
from megarl.data.chat.turns import WrittenTurn
from megarl.data.conversations import Conversation
from megarl.data.tokenizer import Tokenizer, Tools
from megarl.errors import InputError
from megarl.trajectory import Prompt, Trajectory, as_if_sampled

_Span = tuple[int, int]  # of characters
_Sequence = tuple[str, list[_Span]]  # a text, and the parts of it that are trained
_SHORT_HISTORY = 16  # messages. A turn that comes later is rendered without the middle of its history


def to_trajectories(
    conversation: Conversation, tokenizer: Tokenizer, tools: Tools = (), limit: int | None = None
) -> list[Trajectory]:
    """One for the whole conversation, unless the template rewrites earlier turns, as Qwen3's drops their reasoning.

    Then each turn is trained in the context in which it would be generated. `tools` are for a row that lists none.
    The list is empty if a sequence would have over `limit` tokens.
    """
    origin, tools = conversation.origin, conversation.offered(tools)

    def fitting(text: str, spans: list[_Span]) -> Trajectory | None:
        if limit is not None and tokenizer.tokens_past(text, limit):
            return None
        made = _trajectory(origin, text, spans, tokenizer)
        return made if limit is None or len(made.prompt.tokens) + len(made.response) <= limit else None

    if limit is not None and len(conversation.messages) > _SHORT_HISTORY:  # before the work on every other turn
        text, span = _turn(conversation, conversation.trained[-1], tokenizer, tools)
        if fitting(text, [span]) is None:
            return []
    sequences = _sequences(conversation, tokenizer, tools, abridge=True)
    trajectories = []
    for text, spans in sequences or _sequences(conversation, tokenizer, tools, abridge=False):
        if (trajectory := fitting(text, spans)) is None:
            return []
        trajectories.append(trajectory)
    return trajectories


def _sequences(conversation: Conversation, tokenizer: Tokenizer, tools: Tools, abridge: bool) -> list[_Sequence]:
    """Rendering each turn after all of its history takes quadratic time, so `abridge` renders only what a turn adds.

    A sequence that was put together so is compared with one whole rendering. If they differ, the list is empty.
    """
    sequences: list[_Sequence] = []
    turns, position = conversation.trained, 0
    while position < len(turns):
        text, span = _turn(conversation, turns[position], tokenizer, tools)
        spans = sequences.pop()[1] if sequences and text.startswith(sequences[-1][0]) else []
        spans.append(span)
        parts, position = [text], position + 1
        while abridge and position < len(turns):
            added = _addition(conversation, turns[position - 1], turns[position], tokenizer, tools)
            if added is None:
                break
            context, turn = added
            start = spans[-1][1] + len(context)
            spans.append((start, start + len(turn)))
            parts.append(context + turn)
            position += 1
        text = "".join(parts)
        if len(parts) > 1 and (text, spans[-1]) != _turn(conversation, turns[position - 1], tokenizer, tools):
            return []
        sequences.append((text, spans))
    return sequences


def _addition(
    conversation: Conversation, before: int, index: int, tokenizer: Tokenizer, tools: Tools
) -> WrittenTurn | None:
    """What a late turn adds to the text that ends with the turn `before`, going by the opening messages and those two.

    None if the history is short anyway, or the template does more than add to that text.
    """
    messages = conversation.messages
    opening = next(number for number, message in enumerate(messages) if message["role"] == "assistant")
    if before < opening + _SHORT_HISTORY:
        return None
    head = messages[:opening]
    try:
        earlier = "".join(tokenizer.written_turn(conversation.origin, head, messages[before], tools))
        context, turn = tokenizer.written_turn(
            conversation.origin, head + messages[before:index], messages[index], tools
        )
    except InputError:  # the whole history decides, and gives the message its right number
        return None
    _check_calls(conversation, index, turn)
    return WrittenTurn(context.removeprefix(earlier), turn) if context.startswith(earlier) else None


def loses_text(conversation: Conversation, tokenizer: Tokenizer, tools: Tools = ()) -> bool:
    """Whether the chat template leaves out what the assistant says beside a tool call."""
    if not any(message.get("tool_calls") and message.get("content") for message in conversation.messages):
        return False
    return tokenizer.templated and tokenizer.turns.template.drops_text_beside_calls(conversation.offered(tools))


def _turn(conversation: Conversation, index: int, tokenizer: Tokenizer, tools: Tools) -> tuple[str, _Span]:
    """The text up to the end of one assistant message, and where the model's part of it lies."""
    origin, history, message = conversation.origin, conversation.messages[:index], conversation.messages[index]
    context, turn = tokenizer.written_turn(origin, history, message, tools)
    _check_calls(conversation, index, turn)
    if index == conversation.trained[0] and conversation.prefill:
        prompt = tokenizer.prompt_text(
            origin, [*history, {"role": "assistant", "content": conversation.prefill}], tools
        )
        rest = (context + turn).removeprefix(prompt) if (context + turn).startswith(prompt) else None
        context, turn = prompt, rest or _after_prefill(origin, turn, conversation.prefill)
    return context + turn, (len(context), len(context) + len(turn))


def _check_calls(conversation: Conversation, index: int, turn: str) -> None:
    calls = conversation.messages[index].get("tool_calls") or []
    for name, count in Counter(str(call.get("function", call).get("name", "")) for call in calls).items():
        if turn.count(name) < count:
            raise InputError(
                f"{conversation.origin}: the chat template leaves out a call to {name} in message {index + 1}"
            )


def _after_prefill(origin: str, turn: str, prefill: str) -> str:
    """For a template that writes a finished turn's beginning otherwise than an unfinished one's."""
    last_words = prefill.rpartition(THINK.closing)[2].lstrip().removeprefix(THINK.opening).lstrip()
    if not last_words or last_words not in turn:
        raise InputError(f"{origin}: the chat template does not continue the prompt's last message with the response")
    return turn.partition(last_words)[2]


def _trajectory(origin: str, text: str, spans: list[_Span], tokenizer: Tokenizer) -> Trajectory:
    tokens, offsets = tokenizer.encode_with_offsets(origin, text)
    starts, stops = np.array(spans).T
    last_begun = np.searchsorted(starts, offsets[:, 1]) - 1  # the last span that begins before each token ends
    trained = (last_begun >= 0) & (offsets[:, 0] < stops[last_begun])
    trained[0] = False  # nothing predicts it
    if not trained.any():
        raise InputError(f"{origin}: the assistant's text comes to no tokens")
    first = int(trained.argmax())
    return as_if_sampled(Prompt(tokens[:first]), tokens[first:], trained[first:])
