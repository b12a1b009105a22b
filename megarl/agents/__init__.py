"""Episodes: how a prompt becomes a trajectory. A user's tools import `Reply` from here, which must stay light."""

from megarl.agents.records import Call, LimitReached, Message, Reply

__all__ = ["Call", "LimitReached", "Message", "Reply"]
