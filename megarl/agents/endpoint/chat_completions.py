"""OpenAI's chat completions API, `/v1/chat/completions`."""

import json
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from megarl.agents.endpoint.dialect import (
    MODEL,
    Conversations,
    Dialect,
    Json,
    TokenLimit,
    TurnReply,
    TurnRequest,
    WithMarks,
    event,
    new_id,
    template_call,
    with_tool_names,
)
from megarl.data.images.reader import ImageReader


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
    content: Annotated[str | list[_Text] | None, WithMarks] = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


class _Request(BaseModel):
    messages: Annotated[list[_Message], Field(min_length=1)]
    model: str | None = None
    tools: list[Json] | None = None
    max_tokens: TokenLimit = None
    max_completion_tokens: TokenLimit = None
    stop: str | list[str] | None = None
    n: Literal[1] | None = 1
    stream: bool | None = False
    stream_options: Json | None = None


class ChatCompletions(Dialect):
    route = "/v1/chat/completions"

    def __init__(self, body: bytes, earlier: Conversations, images: ImageReader | None) -> None:
        given = _Request.model_validate_json(body, context=images)
        self.request = TurnRequest(
            with_tool_names(list(map(_template_message, given.messages))),
            given.tools or [],
            given.max_completion_tokens or given.max_tokens,
            list(filter(None, [given.stop] if isinstance(given.stop, str) else given.stop or [])),
            bool(given.stream),
        )
        self.head = {"id": new_id("chatcmpl-"), "created": int(time.time()), "model": given.model or MODEL}
        self._streams_usage = (given.stream_options or {}).get("include_usage")

    def whole(self, reply: TurnReply) -> Json:
        message = reply.message.as_dict()
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        finish = "length" if reply.message.cut else "tool_calls" if reply.message.calls else "stop"
        usage = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.sampled_tokens}
        return self.head | {
            "object": "chat.completion",
            "choices": [{"index": 0, "message": message, "finish_reason": finish}],
            "usage": usage | {"total_tokens": sum(usage.values())},
        }

    def begin(self, prompt_tokens: int) -> Iterator[str]:
        yield self._delta({"role": "assistant", "content": ""})

    def reasoning(self, more: str) -> Iterator[str]:
        yield self._delta({"reasoning_content": more})

    def content(self, more: str) -> Iterator[str]:
        yield self._delta({"content": more})

    def end(self, reply: TurnReply) -> Iterator[str]:
        whole = self.whole(reply)
        (choice,) = whole["choices"]
        if calls := choice["message"].get("tool_calls"):
            yield self._delta({"tool_calls": [call | {"index": index} for index, call in enumerate(calls)]})
        yield self._delta({}, choice["finish_reason"])
        if self._streams_usage:
            yield self._chunk(choices=[], usage=whole["usage"])
        yield "data: [DONE]\n\n"

    def _delta(self, delta: Json, finish: str | None = None) -> str:
        return self._chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish}])

    def _chunk(self, **fields: Any) -> str:
        return event(self.head | {"object": "chat.completion.chunk", **fields})


def _template_message(given: _Message) -> Json:
    content = "".join(part.text for part in given.content) if isinstance(given.content, list) else given.content
    message: Json = {"role": given.role.replace("developer", "system"), "content": content or ""}
    if given.tool_calls:
        message["tool_calls"] = [template_call(c.id, c.function.name, c.function.arguments) for c in given.tool_calls]
    if given.role == "tool":
        message["tool_call_id"] = given.tool_call_id
    return message
