"""What the endpoint needs from each API that it speaks, and the forms of a request and a reply that they all share."""

import contextlib
import json
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, ValidationInfo

from megarl.agents.records import Message
from megarl.data.images.reader import ImageReader, is_image_part, mark_of
from megarl.errors import InputError
from megarl.trajectory import Messages

MODEL = "policy"  # the model name that the server reports; a request may name any model
Json = dict[str, Any]
TokenLimit = Annotated[int, Field(ge=1)] | None
# An episode's conversations that a request may continue by naming their last reply, each with its tools.
Conversations = dict[str, tuple[Messages, list[Json]]]


@dataclass(frozen=True)
class TurnRequest:
    """A request for one turn, with its messages and tools in the form that chat templates take.

    It has no sampling settings such as a temperature. The run's own apply, since the trainer must know the distribution
    that the tokens were sampled from.
    """

    messages: Messages
    tools: list[Json]
    max_tokens: int | None
    stop: Sequence[str]
    stream: bool


@dataclass(frozen=True)
class TurnReply:
    message: Message
    prompt_tokens: int
    sampled_tokens: int
    stop_text: str | None  # the stop string that ended it


class Refusal(Exception):
    """A request that gets an HTTP error, which each dialect words in its own way."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class Dialect(ABC):
    """One request in some API, and the reply to it. The methods that stream yield server-sent events.

    A stream is `begin`, then any `reasoning`, then any `content`, and then `end` or `failure`.
    """

    route: ClassVar[str]
    request: TurnRequest
    head: Json  # the reply's fields that are known from the start, among them its `id`

    @abstractmethod
    def __init__(self, body: bytes, earlier: Conversations, images: ImageReader | None) -> None:
        """Read a request, and store its images. Raises pydantic's ValidationError, or Refusal."""

    @abstractmethod
    def whole(self, reply: TurnReply) -> Json:
        """Return the body of a reply that is not streamed."""

    @abstractmethod
    def begin(self, prompt_tokens: int) -> Iterator[str]: ...

    @abstractmethod
    def reasoning(self, more: str) -> Iterator[str]: ...

    @abstractmethod
    def content(self, more: str) -> Iterator[str]: ...

    @abstractmethod
    def end(self, reply: TurnReply) -> Iterator[str]:
        """Yield the tool calls, and the events that close the stream."""

    def failure(self, refusal: Refusal) -> Iterator[str]:
        yield event(self.error(refusal))

    @staticmethod
    def error(refusal: Refusal) -> Json:
        """Return the body of an HTTP error. This is OpenAI's form."""
        return {
            "error": {"message": str(refusal), "type": "invalid_request_error", "code": refusal.code, "param": None}
        }


def _with_marks(parts: Any, info: ValidationInfo) -> Any:
    def as_text(part: Any) -> Any:
        if isinstance(part, dict) and (medium := re.search("video|audio", str(part.get("type")))):
            raise Refusal(f"{medium[0]} is not supported; only text and images are")
        try:
            return {"type": "text", "text": mark_of(part, info.context)} if is_image_part(part) else part
        except InputError as error:
            raise Refusal(str(error)) from None

    return list(map(as_text, parts)) if isinstance(parts, list) else parts


# Stores each image among a message's parts, and replaces it with a text part that holds its mark. The validation's
# context is the `ImageReader`.
WithMarks = BeforeValidator(_with_marks)


def event(data: Json, name: str | None = None) -> str:
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n"


def new_id(prefix: str) -> str:
    return f"{prefix}{secrets.token_hex(12)}"


def template_call(call_id: str, name: str, arguments: Any) -> Json:
    """Return a tool call as chat templates take it. Arguments that are JSON text are parsed."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        arguments = json.loads(arguments)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def template_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    described = {} if description is None else {"description": description}
    shape = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, **described, "parameters": shape}}


def with_tool_names(messages: Messages) -> Messages:
    """Give each tool's output the name of the call that it answers, which some templates write."""
    names, named = dict[str, str](), []
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", [])}
        is_output = message["role"] == "tool"
        named.append(message | {"name": names.get(message["tool_call_id"] or "", "")} if is_output else message)
    return named
