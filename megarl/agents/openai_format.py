"""Converting between OpenAI's chat API (requests, completions, streams) and the messages that chat templates take."""

import contextlib
import json
import secrets
import time
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from megarl.agents.records import Message
from megarl.trajectory import Messages


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _Call(BaseModel):
    id: str = ""
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


class ChatRequest(BaseModel):
    """The fields of an OpenAI chat completion request that the endpoint reads.

    Sampling settings such as `temperature` are ignored. The run's own apply, since the trainer must know the
    distribution that the tokens were sampled from.
    """

    messages: Annotated[list[_Message], Field(min_length=1)]
    model: str | None = None
    tools: list[dict[str, Any]] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stop: str | list[str] | None = None
    n: Literal[1] | None = 1
    stream: bool | None = False
    stream_options: dict[str, Any] | None = None

    @property
    def stop_texts(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or []))

    def template_messages(self) -> Messages:
        """Return the request's messages in the form that chat templates take."""
        names, messages = dict[str, str](), []
        for given in self.messages:
            content = "".join(part.text for part in given.content) if isinstance(given.content, list) else given.content
            message: dict[str, Any] = {"role": given.role.replace("developer", "system"), "content": content or ""}
            if given.tool_calls:
                message["tool_calls"] = list(map(_template_call, given.tool_calls))
                names |= {call.id: call.function.name for call in given.tool_calls}
            if given.role == "tool":
                message |= {"tool_call_id": given.tool_call_id, "name": names.get(given.tool_call_id or "", "")}
            messages.append(message)
        return messages


def same_message(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    """Return whether two messages are equal, ignoring what clients drop or change when they send a turn back.

    Reasoning, tool call ids and surrounding whitespace are ignored.
    """

    def compared_fields(message: dict[str, Any]) -> tuple[Any, ...]:
        calls = [call["function"] for call in message.get("tool_calls", [])]
        return message["role"], (message.get("content") or "").strip(), calls

    return compared_fields(ours) == compared_fields(theirs)


def as_completion(turn: Message, model: str, prompt_tokens: int, sampled_tokens: int) -> dict[str, Any]:
    """Return a parsed turn as the body of an OpenAI `chat.completion` response."""
    message = turn.as_dict()
    for call in message.get("tool_calls", []):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    if turn.cut:
        finish = "length"
    elif turn.calls:
        finish = "tool_calls"
    else:
        finish = "stop"
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": sampled_tokens}
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": usage | {"total_tokens": prompt_tokens + sampled_tokens},
    }


def as_chunks(completion: dict[str, Any], request: ChatRequest) -> list[dict[str, Any]]:
    """Convert a chat completion to the chunks of a streamed response, in which the whole turn arrives at once."""
    (choice,) = completion["choices"]
    head = {key: completion[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    calls = [call | {"index": index} for index, call in enumerate(choice["message"].get("tool_calls", []))]
    deltas: list[tuple[Any, Any]] = [
        (choice["message"] | ({"tool_calls": calls} if calls else {}), None),
        ({}, choice["finish_reason"]),
    ]
    chunks = [head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]} for delta, finish in deltas]
    usage: list[dict[str, Any]] = [head | {"choices": [], "usage": completion["usage"]}]
    return chunks + (usage if (request.stream_options or {}).get("include_usage") else [])


def _template_call(call: _Call) -> dict[str, Any]:
    arguments = call.function.arguments
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        arguments = json.loads(arguments)  # type: ignore[arg-type]
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}
