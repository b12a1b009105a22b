"""Anthropic's messages API, `/v1/messages`."""

import json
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
from megarl.data.images.reader import ImageReader
from megarl.trajectory import Messages

_SIGNATURE = "unsigned"  # clients expect a thinking block to have one
_TextOrBlocks = BeforeValidator(lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given)


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Thinking(BaseModel):
    type: Literal["thinking", "redacted_thinking"]


class _ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[_Text] | None, _TextOrBlocks, WithMarks] = None
    is_error: bool | None = False


_Block = Annotated[_Text | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]


class _Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[_Block], _TextOrBlocks, WithMarks]


class _Tool(BaseModel):
    type: Literal["custom"] | None = None  # the others are run, or defined, by Anthropic's own servers
    name: str
    description: str | None = None
    input_schema: Json


class _Thread(BaseModel):
    """A conversation that the server holds. The client's own tool runner sends only each turn's new messages."""

    type: Literal["create", "continue"]
    previous_message_id: str = ""


class _Request(BaseModel):
    messages: Annotated[list[_Message], Field(min_length=1)]
    system: Annotated[list[_Text] | None, _TextOrBlocks] = None
    model: str | None = None
    tools: list[_Tool] | None = None
    max_tokens: TokenLimit = None
    stop_sequences: list[str] | None = None
    stream: bool | None = False
    thread: _Thread | None = None
    mcp_servers: Annotated[list[Any], Field(max_length=0)] | None = None  # Anthropic's servers would call those


class AnthropicMessages(Dialect):
    route = "/v1/messages"

    def __init__(self, body: bytes, earlier: Conversations, images: ImageReader | None) -> None:
        given = _Request.model_validate_json(body, context=images)
        if given.messages[-1].role == "assistant":
            raise Refusal("the last message must be the user's: a prefill of the assistant's turn is not supported")
        before, tools = list[Json](), list[Json]()
        if given.thread and given.thread.type == "continue":
            if given.thread.previous_message_id not in earlier:
                raise Refusal(f"this episode has no thread with the message {given.thread.previous_message_id:.100}")
            before, tools = earlier[given.thread.previous_message_id]
        if system := _joined(given.system):
            before = [{"role": "system", "content": system}, *(m for m in before if m["role"] != "system")]
        if given.tools is not None:
            tools = [template_tool(tool.name, tool.description, tool.input_schema) for tool in given.tools]
        self._earlier = earlier if given.thread else {}
        self.request = TurnRequest(
            with_tool_names([*before, *(part for message in given.messages for part in _template_messages(message))]),
            tools,
            given.max_tokens,
            list(filter(None, given.stop_sequences or [])),
            bool(given.stream),
        )
        self.head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": given.model or MODEL}
        self._index, self._open = -1, ""  # the stream's latest block, and its type while it is open

    def whole(self, reply: TurnReply) -> Json:
        message = reply.message
        self._earlier[self.head["id"]] = [*self.request.messages, message.as_dict()], self.request.tools
        blocks: list[Json] = []
        if message.reasoning:
            blocks.append({"type": "thinking", "thinking": message.reasoning, "signature": _SIGNATURE})
        if message.content or not message.calls:
            blocks.append({"type": "text", "text": message.content})
        blocks += [{"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments} for c in message.calls]
        if message.cut or message.calls:
            ending = {"stop_reason": "max_tokens" if message.cut else "tool_use", "stop_sequence": None}
        else:
            ending = {
                "stop_reason": "stop_sequence" if reply.stop_text else "end_turn",
                "stop_sequence": reply.stop_text,
            }
        usage = {"input_tokens": reply.prompt_tokens, "output_tokens": reply.sampled_tokens}
        return self.head | {"content": blocks, **ending, "usage": usage}

    def begin(self, prompt_tokens: int) -> Iterator[str]:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield _event("message_start", message=self.head | empty)

    def reasoning(self, more: str) -> Iterator[str]:
        if self._open != "thinking":
            yield from self._begin_block({"type": "thinking", "thinking": "", "signature": ""})
        yield self._delta("thinking_delta", thinking=more)

    def content(self, more: str) -> Iterator[str]:
        if self._open != "text":
            yield from self._begin_block({"type": "text", "text": ""})
        yield self._delta("text_delta", text=more)

    def end(self, reply: TurnReply) -> Iterator[str]:
        whole = self.whole(reply)
        if not (reply.message.content or reply.message.calls):
            yield from self.content("")
        for block in (block for block in whole["content"] if block["type"] == "tool_use"):
            yield from self._begin_block(block | {"input": {}})
            yield self._delta("input_json_delta", partial_json=json.dumps(block["input"]))
        yield from self._end_block()
        ending = {name: whole[name] for name in ("stop_reason", "stop_sequence")}
        yield _event("message_delta", delta=ending, usage=whole["usage"])
        yield _event("message_stop")

    def failure(self, refusal: Refusal) -> Iterator[str]:
        yield event(self.error(refusal), "error")

    @staticmethod
    def error(refusal: Refusal) -> Json:
        kind = "authentication_error" if refusal.status == 401 else "invalid_request_error"
        lead = "prompt is too long: " if refusal.code == "context_length_exceeded" else ""  # which agents look for
        return {"type": "error", "error": {"type": kind, "message": f"{lead}{refusal}"}}

    def _begin_block(self, block: Json) -> Iterator[str]:
        yield from self._end_block()
        self._index, self._open = self._index + 1, block["type"]
        yield _event("content_block_start", index=self._index, content_block=block)

    def _end_block(self) -> Iterator[str]:
        if self._open == "thinking":
            yield self._delta("signature_delta", signature=_SIGNATURE)
        if self._open:
            yield _event("content_block_stop", index=self._index)

    def _delta(self, kind: str, **fields: str) -> str:
        return _event("content_block_delta", index=self._index, delta={"type": kind, **fields})


def _event(kind: str, **fields: Any) -> str:
    return event({"type": kind, **fields}, kind)


def _joined(blocks: list[_Text] | None) -> str:
    return "\n\n".join(block.text for block in blocks or [])


def _template_messages(given: _Message) -> Messages:
    """Convert one message. A user's holds the tools' outputs too, which templates take as messages of their own."""
    messages: Messages = []
    for block in (block for block in given.content if isinstance(block, _ToolResult)):
        text = _joined(block.content)
        text = f"Error: {text}" if block.is_error and not text.lower().startswith("error") else text
        messages.append({"role": "tool", "content": text, "tool_call_id": block.tool_use_id})
    text = _joined([block for block in given.content if isinstance(block, _Text)])
    calls = [template_call(block.id, block.name, block.input) for block in given.content if isinstance(block, _ToolUse)]
    if text or calls or not messages:
        messages.append({"role": given.role, "content": text} | ({"tool_calls": calls} if calls else {}))
    return messages
