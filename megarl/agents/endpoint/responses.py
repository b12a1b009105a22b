"""OpenAI's responses API, `/v1/responses`."""

import itertools
import json
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from megarl.agents.endpoint.dialect import (
    MODEL,
    Conversations,
    Dialect,
    Json,
    Refusal,
    TokenLimit,
    TurnReply,
    TurnRequest,
    WithMarks,
    event,
    new_id,
    template_call,
    template_tool,
    with_tool_names,
)
from megarl.agents.records import Call
from megarl.data.images.reader import ImageReader
from megarl.trajectory import Messages

_PART_OF = {"reasoning": "reasoning_text", "message": "output_text"}  # by the type of an item that has text


def _as_items(given: Any) -> Any:
    """Spell out the short forms: a text is a user's message, and an item with no type is a message."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    return [item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item for item in items]


class _Text(BaseModel):
    type: Literal["input_text", "output_text", "text"]
    text: str


_Texts = Annotated[
    list[_Text], BeforeValidator(lambda v: [{"type": "text", "text": v}] if isinstance(v, str) else v), WithMarks
]


class _Message(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Texts


class _Reasoning(BaseModel):
    type: Literal["reasoning"]


class _Call(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _Output(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: _Texts


_Item = Annotated[_Message | _Reasoning | _Call | _Output, Field(discriminator="type")]


class _Tool(BaseModel):
    type: Literal["function"]  # the others are run, or defined, by OpenAI's own servers
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Request(BaseModel):
    input: Annotated[list[_Item], BeforeValidator(_as_items), Field(min_length=1)]
    instructions: str | None = None
    previous_response_id: str | None = None
    model: str | None = None
    tools: list[_Tool] | None = None
    max_output_tokens: TokenLimit = None
    stream: bool | None = False
    # These name things that OpenAI's servers store, and ignoring one would change what the model reads.
    conversation: None = None
    prompt: None = None
    background: Literal[False] | None = None


class Responses(Dialect):
    route = "/v1/responses"

    def __init__(self, body: bytes, earlier: Conversations, images: ImageReader | None) -> None:
        given = _Request.model_validate_json(body, context=images)
        if (previous := given.previous_response_id) is not None and previous not in earlier:
            raise Refusal(f"this episode has had no response {previous:.100}", code="previous_response_not_found")
        before = earlier[previous][0] if previous else []
        self._earlier, self._conversation = earlier, with_tool_names([*before, *_template_messages(given.input)])
        system = [{"role": "system", "content": given.instructions}] if given.instructions else []
        tools = [template_tool(tool.name, tool.description, tool.parameters) for tool in given.tools or []]
        self.request = TurnRequest(system + self._conversation, tools, given.max_output_tokens, (), bool(given.stream))
        self.head = given.model_dump(include={"instructions", "previous_response_id", "max_output_tokens"}) | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": given.model or MODEL,
            "tools": [tool.model_dump() for tool in given.tools or []],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "error": None,
        }
        self._ids = {"reasoning": new_id("rs_"), "message": new_id("msg_")}
        self._numbers, self._index = itertools.count(), -1  # of the stream's events, and of its latest item
        self._open, self._texts = "", list[str]()  # that item's type while it is open, and its text

    def whole(self, reply: TurnReply) -> Json:
        message = reply.message
        self._earlier[self.head["id"]] = [*self._conversation, message.as_dict()], self.request.tools
        items = [self._text_item("reasoning", message.reasoning)] if message.reasoning else []
        if message.content or not message.calls:
            items.append(self._text_item("message", message.content))
        return self.head | {
            "output": [*items, *map(_call_item, message.calls)],
            "status": "incomplete" if message.cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if message.cut else None,
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0},
                "output_tokens": reply.sampled_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": reply.prompt_tokens + reply.sampled_tokens,
            },
        }

    def begin(self, prompt_tokens: int) -> Iterator[str]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self.head | {"output": [], "status": "in_progress"})

    def reasoning(self, more: str) -> Iterator[str]:
        return self._more("reasoning", more)

    def content(self, more: str) -> Iterator[str]:
        return self._more("message", more)

    def end(self, reply: TurnReply) -> Iterator[str]:
        whole = self.whole(reply)
        if not (reply.message.content or reply.message.calls):
            yield from self.content("")
        yield from self._end_text()
        for item in map(_call_item, reply.message.calls):
            self._index += 1
            place = {"output_index": self._index, "item_id": item["id"]}
            empty = item | {"arguments": "", "status": "in_progress"}
            yield self._event("output_item.added", output_index=self._index, item=empty)
            yield self._event("function_call_arguments.delta", **place, delta=item["arguments"])
            yield self._event("function_call_arguments.done", **place, name=item["name"], arguments=item["arguments"])
            yield self._event("output_item.done", output_index=self._index, item=item)
        yield self._event(whole["status"], response=whole)

    def _more(self, kind: str, more: str) -> Iterator[str]:
        if self._open != kind:
            yield from self._end_text()
            self._index, self._open, self._texts = self._index + 1, kind, []
            item = self._text_item(kind, "")
            empty = item | {"content": [], "status": "in_progress"}
            yield self._event("output_item.added", output_index=self._index, item=empty)
            yield self._event("content_part.added", **self._place(), part=item["content"][0])
        self._texts.append(more)
        yield self._event(f"{_PART_OF[kind]}.delta", **self._place(), delta=more, logprobs=[])

    def _end_text(self) -> Iterator[str]:
        if self._open:
            item = self._text_item(self._open, text := "".join(self._texts))
            yield self._event(f"{_PART_OF[self._open]}.done", **self._place(), text=text, logprobs=[])
            yield self._event("content_part.done", **self._place(), part=item["content"][0])
            yield self._event("output_item.done", output_index=self._index, item=item)

    def _text_item(self, kind: str, text: str) -> Json:
        item = {"id": self._ids[kind], "type": kind, "status": "completed"}
        part = {"type": _PART_OF[kind], "text": text}
        if kind == "reasoning":
            return {**item, "summary": [], "content": [part]}
        return {**item, "role": "assistant", "content": [{**part, "annotations": []}]}

    def _place(self) -> Json:
        return {"output_index": self._index, "item_id": self._ids[self._open], "content_index": 0}

    def _event(self, kind: str, **fields: Any) -> str:
        name = f"response.{kind}"
        return event({"type": name, "sequence_number": next(self._numbers), **fields}, name)


def _call_item(call: Call) -> Json:
    fields = {"id": f"fc_{call.id}", "call_id": call.id, "name": call.name, "arguments": json.dumps(call.arguments)}
    return {"type": "function_call", "status": "completed", **fields}


def _template_messages(items: list[_Item]) -> Messages:
    """Convert input items to messages. A turn's text and its calls are separate items, and become one message."""
    messages: Messages = []
    for item in items:
        if isinstance(item, _Message):
            messages.append({"role": item.role.replace("developer", "system"), "content": _joined(item.content)})
        elif isinstance(item, _Output):
            messages.append({"role": "tool", "content": _joined(item.output), "tool_call_id": item.call_id})
        elif isinstance(item, _Call):
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            messages[-1].setdefault("tool_calls", []).append(template_call(item.call_id, item.name, item.arguments))
    if not messages:
        raise Refusal("input has only reasoning, and no message")
    return messages


def _joined(parts: list[_Text]) -> str:
    return "".join(part.text for part in parts)
