"""OpenAI's chat requests and replies, to and from messages as chat templates take them."""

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
    """Sampling settings are not read: the run's own apply, since the trainer must know the distribution."""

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
    """Up to what clients drop or change when they send a turn back: reasoning, ids, and space around it."""

    def essence(message: dict[str, Any]) -> tuple[Any, ...]:
        calls = [call["function"] for call in message.get("tool_calls", [])]
        return message["role"], (message.get("content") or "").strip(), calls

    return essence(ours) == essence(theirs)


def as_completion(said: Message, model: str, prompt_tokens: int, sampled_tokens: int) -> dict[str, Any]:
    message = said.as_dict()
    for call in message.get("tool_calls", []):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    finish = "length" if said.cut else "tool_calls" if said.calls else "stop"
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": sampled_tokens}
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": usage | {"total_tokens": prompt_tokens + sampled_tokens},
    }


def as_chunks(completion: dict[str, Any], asked: ChatRequest) -> list[dict[str, Any]]:
    """A stream in which the whole turn arrives at once."""
    (choice,) = completion["choices"]
    head = {key: completion[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    calls = [call | {"index": index} for index, call in enumerate(choice["message"].get("tool_calls", []))]
    deltas: list[tuple[Any, Any]] = [
        (choice["message"] | ({"tool_calls": calls} if calls else {}), None),
        ({}, choice["finish_reason"]),
    ]
    chunks = [head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]} for delta, finish in deltas]
    usage: list[dict[str, Any]] = [head | {"choices": [], "usage": completion["usage"]}]
    return chunks + (usage if (asked.stream_options or {}).get("include_usage") else [])


def _template_call(call: _Call) -> dict[str, Any]:
    arguments = call.function.arguments
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        arguments = json.loads(arguments)  # type: ignore[arg-type]
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}
