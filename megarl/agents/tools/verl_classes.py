"""Adapters that run verl's tool and interaction classes the way verl's agent loop does.

Such classes are recognised by their methods, not by their base class.
"""

import uuid
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from megarl.agents.records import Reply
from megarl.agents.tools.functions import PythonTool
from megarl.config.agent import ToolConfig
from megarl.config.verl.arguments import resolved
from megarl.errors import InputError
from megarl.rewards.terms import finite_numbers
from megarl.trajectory import Messages
from megarl.verl import OpenAIFunctionToolSchema


def _settings(entry: ToolConfig) -> Any:
    """Return the entry's `config` with `${oc.env:NAME}` filled in, which happens only here so no secret is saved."""
    return resolved("config", entry.config, {f"config.{key}": value for key, value in entry.config.items()}.__getitem__)


class VerlTool(PythonTool):
    """Adapts a verl `BaseTool` class. As in verl, each call creates, executes and releases an instance."""

    def __init__(self, key: str, kind: Callable[..., Any], entry: ToolConfig) -> None:
        try:
            given = OpenAIFunctionToolSchema.model_validate(entry.tool_schema) if entry.tool_schema else None
            self._tool = kind(config=_settings(entry), tool_schema=given)
            self._schema = self._tool.tool_schema.function.model_dump(exclude_unset=True, exclude_none=True)
        except Exception as error:
            raise InputError(f"{key} cannot be built: {type(error).__name__}: {error}") from None
        self._name = entry.name or self._schema["name"]
        super().__init__(key, self._call, {})

    def describe(self, name: str) -> dict[str, Any]:
        """Return the verl tool's schema. `name`, which comes from the class, is ignored in favour of the schema's."""
        return {**self._schema, "name": self._name}

    def validate_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {"arguments": dict(arguments)}

    async def _call(self, arguments: dict[str, Any], extra_info: Mapping[str, Any]) -> Reply:
        given = extra_info.get("tools_kwargs") or {}
        created = await self._tool.create(create_kwargs=(given.get(self._name) or {}).get("create_kwargs") or {})
        instance = created[0] if isinstance(created, tuple) else created
        try:
            episode = SimpleNamespace(tools_kwargs=given, extra_fields={})
            response, reward, metrics = await self._tool.execute(instance, arguments, agent_data=episode)
        finally:
            await self._tool.release(instance)
        if getattr(response, "video", None):
            raise TypeError("the tool gave video, which is not supported; only text and images are")
        text, images = getattr(response, "text", response) or "", getattr(response, "image", None) or ()
        return Reply(text, reward or 0.0, metrics=finite_numbers(metrics or {}), images=images)


def verl_interaction(key: str, kind: Callable[..., Any], entry: ToolConfig) -> PythonTool:
    """Adapt a verl `BaseInteraction` class: one shared object serves all episodes, each under its own instance id."""
    try:
        shared = kind(config=_settings(entry))
    except Exception as error:
        raise InputError(f"{key} cannot be built: {type(error).__name__}: {error}") from None

    class EpisodeInteraction:
        def __init__(self, extra_info: Mapping[str, Any], **_: Any) -> None:
            self._id, self._kwargs = uuid.uuid4().hex, extra_info.get("interaction_kwargs") or {}

        async def start(self) -> None:
            await shared.start_interaction(self._id, **self._kwargs)

        async def __call__(self, messages: Messages) -> Reply:
            done, text, score, metrics = await shared.generate_response(self._id, messages, **self._kwargs)
            return Reply(text or "", score or 0.0, done, finite_numbers(metrics or {}))

        async def close(self) -> None:
            await shared.finalize_interaction(self._id)

    EpisodeInteraction.__name__ = kind.__name__
    return PythonTool(key, EpisodeInteraction, {})
