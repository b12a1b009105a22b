"""Conversations as trajectories, in which the tokens of the trained messages count as sampled."""

import numpy as np

from megarl.data.chat.reasoning import THINK
from megarl.data.conversations import Conversation
from megarl.data.tokenizer import Tokenizer, Tools
from megarl.errors import InputError
from megarl.trajectory import Prompt, Trajectory, as_if_sampled

_Span = tuple[int, int]  # of characters


def to_trajectories(conversation: Conversation, tokenizer: Tokenizer, tools: Tools = ()) -> list[Trajectory]:
    """One for the whole conversation, unless the template rewrites earlier turns, as Qwen3's drops their reasoning.

    Then each turn is trained in the context in which it would be generated. `tools` are for a row that lists none.
    """
    texts: list[tuple[str, list[_Span]]] = []
    for index in conversation.trained:
        text, span = _turn(conversation, index, tokenizer, conversation.offered(tools))
        earlier = texts.pop()[1] if texts and text.startswith(texts[-1][0]) else []
        texts.append((text, [*earlier, span]))
    return [_trajectory(conversation.origin, text, spans, tokenizer) for text, spans in texts]


def loses_text(conversation: Conversation, tokenizer: Tokenizer, tools: Tools = ()) -> bool:
    """Whether the chat template leaves out what the assistant says beside a tool call."""
    if not any(message.get("tool_calls") and message.get("content") for message in conversation.messages):
        return False
    return tokenizer.templated and tokenizer.turns.template.drops_text_beside_calls(conversation.offered(tools))


def _turn(conversation: Conversation, index: int, tokenizer: Tokenizer, tools: Tools) -> tuple[str, _Span]:
    """The text up to the end of one assistant message, and where the model's part of it lies."""
    origin, history, message = conversation.origin, conversation.messages[:index], conversation.messages[index]
    context, turn = tokenizer.written_turn(origin, history, message, tools)
    names = [str(call.get("function", call).get("name", "")) for call in message.get("tool_calls") or []]
    for name in names:
        if turn.count(name) < names.count(name):
            raise InputError(f"{origin}: the chat template leaves out a call to {name} in message {index + 1}")
    if index == conversation.trained[0] and conversation.prefill:
        prompt = tokenizer.prompt_text(
            origin, [*history, {"role": "assistant", "content": conversation.prefill}], tools
        )
        rest = (context + turn).removeprefix(prompt) if (context + turn).startswith(prompt) else None
        context, turn = prompt, rest or _after_prefill(origin, turn, conversation.prefill)
    return context + turn, (len(context), len(context) + len(turn))


def _after_prefill(origin: str, turn: str, prefill: str) -> str:
    """For a template that writes a finished turn's beginning otherwise than an unfinished one's."""
    last_words = prefill.rpartition(THINK.closing)[2].lstrip().removeprefix(THINK.opening).lstrip()
    if not last_words or last_words not in turn:
        raise InputError(f"{origin}: the chat template does not continue the prompt's last message with the response")
    return turn.partition(last_words)[2]


def _trajectory(origin: str, text: str, spans: list[_Span], tokenizer: Tokenizer) -> Trajectory:
    tokens, offsets = tokenizer.encode_with_offsets(origin, text)
    trained = np.any([(offsets[:, 1] > start) & (offsets[:, 0] < stop) for start, stop in spans], axis=0)
    trained[0] = False  # nothing predicts it
    if not trained.any():
        raise InputError(f"{origin}: the assistant's text comes to no tokens")
    first = int(trained.argmax())
    return as_if_sampled(Prompt(tokens[:first]), tokens[first:], trained[first:])
