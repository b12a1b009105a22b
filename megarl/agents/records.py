"""What the model says in a turn, and what it is told."""

import re
from dataclasses import dataclass, field
from typing import Any

from megarl.trajectory import Finish

TOOL_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    error: str = ""  # why it cannot be read, if so
    id: str = ""


@dataclass(frozen=True)
class Message:
    """One turn of the model's, parsed."""

    content: str
    calls: tuple[Call, ...] = ()
    reasoning: str = ""
    cut: bool = False  # by a limit on tokens; its calls are then left out

    def as_dict(self) -> dict[str, Any]:
        """As chat templates take it."""
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in self.calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: own for key, own in optional.items() if own}


@dataclass(frozen=True)
class Reply:
    """From a tool or an interaction. Plain text stands for one with the defaults."""

    text: str = ""
    reward: float = 0.0  # for the turn that it answers
    done: bool = False  # it ends the episode
    metrics: dict[str, float] = field(default_factory=dict)
    error: bool = False


class LimitReached(Exception):
    """The episode has used up its turns or its tokens. A loop need not catch this."""

    def __init__(self, finish: Finish, message: str) -> None:
        super().__init__(message)
        self.finish: Finish = finish


class EpisodeError(Exception):
    """Something other than the model has spoilt the episode. The message is complete."""


class ProgramError(EpisodeError):
    """`agent.command` has exited with an error."""
