"""What a tool or an interaction that was written for verl imports. These have the interfaces of verl's classes."""

import uuid
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict

__all__ = [
    "BaseInteraction",
    "BaseTool",
    "OpenAIFunctionParametersSchema",
    "OpenAIFunctionPropertySchema",
    "OpenAIFunctionSchema",
    "OpenAIFunctionToolSchema",
    "ToolResponse",
    "rollout_trace_op",
]
F = TypeVar("F")


class _Schema(BaseModel):
    model_config = ConfigDict(extra="allow")


class OpenAIFunctionPropertySchema(_Schema):
    type: str | list[str] | None = None
    description: str | None = None
    enum: list[Any] | None = None


class OpenAIFunctionParametersSchema(_Schema):
    type: str = "object"
    properties: dict[str, OpenAIFunctionPropertySchema] = {}
    required: list[str] = []


class OpenAIFunctionSchema(_Schema):
    name: str
    description: str = ""
    parameters: OpenAIFunctionParametersSchema = OpenAIFunctionParametersSchema()


class OpenAIFunctionToolSchema(_Schema):
    type: str = "function"
    function: OpenAIFunctionSchema


class ToolResponse(BaseModel):
    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None


class BaseTool:
    """One object serves a worker. Each call is a `create`, an `execute` and a `release`."""

    def __init__(self, config: dict[str, Any], tool_schema: OpenAIFunctionToolSchema | None) -> None:
        self.config, self.tool_schema = config, tool_schema
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        if self.tool_schema is None:
            raise ValueError("it needs a `tool_schema`, or a `get_openai_tool_schema` of its own")
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> OpenAIFunctionToolSchema | None:
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **kwargs: Any) -> tuple[str, ToolResponse]:
        return instance_id or uuid.uuid4().hex, ToolResponse()

    async def execute(
        self, instance_id: str, parameters: dict[str, Any], **kwargs: Any
    ) -> tuple[ToolResponse, float, dict[str, Any]]:
        """The response, the call's reward, and numbers to log."""
        raise TypeError(f"{type(self).__name__} must define `execute`")

    async def calc_reward(self, instance_id: str, **kwargs: Any) -> float:
        """For `execute` to call; nothing else does."""
        return 0.0

    async def release(self, instance_id: str, **kwargs: Any) -> None:
        """Forget the instance."""


class BaseInteraction:
    """One object serves a worker, and each episode has an id."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.config, self.name = config, config.get("name", "interaction_agent")

    async def start_interaction(self, instance_id: str | None = None, **kwargs: Any) -> str:
        return instance_id or uuid.uuid4().hex

    async def generate_response(
        self, instance_id: str, messages: list[dict[str, Any]], **kwargs: Any
    ) -> tuple[bool, str, float, dict[str, Any]]:
        """Whether the episode ends, the reply, the turn's score, and numbers to log."""
        raise TypeError(f"{type(self).__name__} must define `generate_response`")

    async def calculate_score(self, *args: Any, **kwargs: Any) -> float:
        """For `generate_response` to call; nothing else does."""
        return 0.0

    async def finalize_interaction(self, *args: Any, **kwargs: Any) -> None:
        """Forget the episode."""


def rollout_trace_op(function: F) -> F:
    """Transcripts are in the run folder, so this adds nothing."""
    return function
