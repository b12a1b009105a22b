"""Episodes: how a prompt becomes a trajectory. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

from megarl.agents.records import Call, LimitReached, Message, Reply

if TYPE_CHECKING:
    from megarl.agents.chat import Chat

__all__ = ["Call", "Chat", "LimitReached", "Message", "Reply"]


def __getattr__(name: str) -> Any:
    """On demand, since every tool's process imports this package."""
    if name != "Chat":
        raise AttributeError(f"module 'megarl.agents' has no attribute {name!r}")
    return importlib.import_module("megarl.agents.chat").Chat
