"""The small records of an episode (the model's turns, tool calls and replies), and the exceptions that end one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from megarl.trajectory import Finish

TOOL_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)


@dataclass(frozen=True)
class Call:
    """One tool call that the model made: the tool's name and its arguments."""

    name: str
    arguments: dict[str, Any]
    error: str = ""  # why the call could not be parsed; empty if it could
    id: str = ""


@dataclass(frozen=True)
class Message:
    """One assistant turn, parsed into its content, its tool calls and its reasoning."""

    content: str
    calls: tuple[Call, ...] = ()
    reasoning: str = ""
    cut: bool = False  # truncated by a token limit; its calls are then left out

    def as_dict(self) -> dict[str, Any]:
        """Return this turn as an assistant message in the form that chat templates take."""
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in self.calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: value for key, value in optional.items() if value}


@dataclass(frozen=True)
class Reply:
    """The result of a tool call or an interaction. Returning a plain string is the same as `Reply(text)`."""

    text: str = ""
    reward: float = 0.0  # added to the reward of the turn that this replies to
    done: bool = False  # whether the episode ends here
    metrics: dict[str, float] = field(default_factory=dict)
    error: bool = False
    images: Sequence[Any] = ()  # shown before the text: Pillow images, files' bytes or data: URLs


class Address(NamedTuple):
    """What a client needs to reach one episode on the endpoint. Anthropic's takes the URL without its `/v1`."""

    base_url: str
    api_key: str


class LimitReached(Exception):
    """Raised when an episode has used up its turns or its tokens. An agent loop need not catch it."""

    def __init__(self, finish: Finish, message: str) -> None:
        super().__init__(message)
        self.finish: Finish = finish


class EpisodeError(Exception):
    """An episode failed through no fault of the model. The message is reported as it is, without a traceback."""


class ProgramError(EpisodeError):
    """The external agent program (`agent.command`), or a verifiers environment, ended with an error."""


class EnvironmentFull(Exception):
    """Raised by an environment's `reset` if it has no room for another episode yet. The episode then waits its turn."""
