"""Sampling the turn that a request asks for, from the exact tokens of any conversation that it continues."""

from typing import Any

from megarl.agents.chat import Chat
from megarl.agents.endpoint.dialect import Refusal, TurnReply, TurnRequest
from megarl.agents.history import History
from megarl.agents.live_turn import LiveTurn
from megarl.agents.records import LimitReached
from megarl.errors import InputError

_GONE = 410


async def sample_turn(chat: Chat, request: TurnRequest, live: LiveTurn | None) -> TurnReply:
    """Sample a turn of the episode. Raises Refusal.

    If the request's messages extend one of the episode's histories, sampling continues from that history's exact
    tokens. Any other request opens a new history.
    """
    messages = request.messages

    def is_continued(history: History) -> bool:
        known = history.messages[: history.tokenized_count]
        extends = 0 < len(known) < len(messages) and all(map(_same_message, known, messages))
        return extends and not history.busy and list(history.tools) == request.tools

    continued = max(filter(is_continued, chat.histories), key=lambda history: history.tokenized_count, default=None)
    history = continued or chat.open_history([], request.tools, errors_as_text=True)
    history.messages[history.tokenized_count :] = messages[history.tokenized_count :]
    try:
        turn = await chat.generate_in(history, request.max_tokens, request.stop, live)
    except LimitReached as limit:
        code = "context_length_exceeded" if limit.finish == "length" else "max_turns_exceeded"
        raise Refusal(str(limit), code=code) from None
    except InputError as error:
        raise Refusal(str(error)) from None
    except Exception as error:
        raise Refusal(str(error), _GONE) from None
    sampled = turn.completion.tokens
    text = chat.format.tokenizer.decode(sampled) if request.stop else ""
    stop_text = min((stop for stop in request.stop if stop in text), key=text.index, default=None)
    return TurnReply(turn.message, len(history.tokens()) - len(sampled), len(sampled), stop_text)


def count_tokens(chat: Chat, request: TurnRequest) -> int:
    """Return the number of tokens of a request's conversation, as a new history would have it. Raises Refusal."""
    text = "\n".join(message["content"] for message in request.messages)
    try:
        return chat.format.tokenizer.tokens_past(text, chat.max_tokens) or len(
            chat.format.opening(request.messages, request.tools)
        )
    except InputError as error:
        raise Refusal(str(error)) from None


def _same_message(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    """Return whether two messages are equal, ignoring what clients drop or change when they send a turn back.

    Reasoning, tool call ids and surrounding whitespace are ignored.
    """

    def compared_fields(message: dict[str, Any]) -> tuple[Any, ...]:
        calls = [call["function"] for call in message.get("tool_calls", [])]
        return message["role"], (message.get("content") or "").strip(), calls

    return compared_fields(ours) == compared_fields(theirs)
