"""Drop-in replacements for the verl classes that a tool or an interaction written for verl imports."""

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
    """What a verl tool returns to the model. megarl supports `text` and `image`, and not `video`."""

    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None


class BaseTool:
    """The base class of a tool written for verl.

    One object serves all episodes of a worker. For each tool call, megarl calls `create`, `execute` and `release`.
    """

    def __init__(self, config: dict[str, Any], tool_schema: OpenAIFunctionToolSchema | None) -> None:
        self.config, self.tool_schema = config, tool_schema
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        if self.tool_schema is None:
            raise ValueError("it needs a `tool_schema`, or a `get_openai_tool_schema` of its own")
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> OpenAIFunctionToolSchema | None:
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **kwargs: Any) -> tuple[str, ToolResponse]:
        """Create the state for one call, and return its instance id and a response, which megarl ignores."""
        return instance_id or uuid.uuid4().hex, ToolResponse()

    async def execute(
        self, instance_id: str, parameters: dict[str, Any], **kwargs: Any
    ) -> tuple[ToolResponse, float, dict[str, Any]]:
        """Run the tool, and return its response, the call's reward, and metrics to log. Subclasses must define this."""
        raise TypeError(f"{type(self).__name__} must define `execute`")

    async def calc_reward(self, instance_id: str, **kwargs: Any) -> float:
        """Return the instance's reward. megarl never calls this; a subclass's `execute` may."""
        return 0.0

    async def release(self, instance_id: str, **kwargs: Any) -> None:
        """Free the state that `create` made for this instance."""


class BaseInteraction:
    """The base class of an interaction (a simulated user or environment) written for verl.

    One object serves all episodes of a worker, and tells them apart by their instance ids.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        self.config, self.name = config, config.get("name", "interaction_agent")

    async def start_interaction(self, instance_id: str | None = None, **kwargs: Any) -> str:
        """Create the state for one episode, and return its instance id."""
        return instance_id or uuid.uuid4().hex

    async def generate_response(
        self, instance_id: str, messages: list[dict[str, Any]], **kwargs: Any
    ) -> tuple[bool, str, float, dict[str, Any]]:
        """Reply to the conversation so far. Subclasses must define this.

        Returns whether the episode ends, the reply's text, the turn's score, and metrics to log.
        """
        raise TypeError(f"{type(self).__name__} must define `generate_response`")

    async def calculate_score(self, *args: Any, **kwargs: Any) -> float:
        """Return the turn's score. megarl never calls this; a subclass's `generate_response` may."""
        return 0.0

    async def finalize_interaction(self, *args: Any, **kwargs: Any) -> None:
        """Free an episode's state when it ends."""


def rollout_trace_op(function: F) -> F:
    """Return the function unchanged. verl's decorator traces rollouts, which megarl writes to the run folder anyway."""
    return function
