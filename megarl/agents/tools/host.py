"""What runs in a tool process: the recipe's tools and interactions, and each episode's instances of them."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from megarl.agents.records import Reply
from megarl.agents.tools.built_in import TOOLS
from megarl.agents.tools.functions import Lane, PythonTool
from megarl.agents.tools.programs import run_program
from megarl.agents.tools.verl_classes import VerlTool, verl_interaction
from megarl.cluster.child import UnhealthyProcessError
from megarl.cluster.devices import usable_cores
from megarl.cluster.tracebacks import traceback_text
from megarl.config.agent import AgentConfig, SandboxConfig, ToolConfig
from megarl.config.plugins import built_in_or_custom, load_function
from megarl.errors import InputError, RunError
from megarl.rewards.terms import finite, finite_numbers
from megarl.trajectory import Messages

if TYPE_CHECKING:
    from megarl.agents.tools.mcp import McpServer

RowFields = dict[str, Any]  # as `Prompt.row` gives it
_SPARE_BYTES = 256 << 20


class ToolInfo(NamedTuple):
    schema: dict[str, Any]
    stateful: bool  # each episode has an instance of it
    repeatable: bool  # a plain function, which may be called again if its process is lost
    max_concurrent: int | None


@dataclass
class _Instance:
    lane: Lane
    value: Any


def name_of(entry: ToolConfig) -> str:
    return entry.name or str(entry.use).rpartition(":")[2]


def _interaction(entry: ToolConfig) -> PythonTool:
    key, target = f"agent.interactions: {entry.use}", load_function("agent.interactions", str(entry.use))
    return (
        verl_interaction(key, target, entry)
        if hasattr(target, "generate_response")
        else PythonTool(key, target, entry.config)
    )


class ToolHost:
    def __init__(self, config: AgentConfig, sandbox: SandboxConfig) -> None:
        self._config, self._infos = config, list[ToolInfo]()
        self._tools: dict[str, PythonTool] = {}
        self._servers: dict[str, McpServer] = {}  # by tool
        self._sessions: dict[int, dict[PythonTool, _Instance]] = {}
        self._programs: dict[int, asyncio.Task[Any]] = {}
        for entry in (entry for entry in config.tools or [] if entry.use):
            target = built_in_or_custom("agent.tools", str(entry.use), TOOLS)
            settings = entry.config | ({"sandbox": sandbox} if entry.use == "python" else {})
            key, for_verl = f"agent.tools: {entry.use}", hasattr(target, "execute") and hasattr(target, "release")
            if entry.tool_schema and not for_verl:
                raise InputError(f"{key}: `tool_schema` is for a class with verl's `create`, `execute` and `release`")
            tool = VerlTool(key, target, entry) if for_verl else PythonTool(key, target, settings)
            schema = tool.describe(name_of(entry))
            self._tools[schema["name"]] = tool
            at_once = entry.max_concurrent or (usable_cores() if entry.use == "python" else None)
            self._infos.append(ToolInfo(schema, tool.stateful, not tool.stateful, at_once))
        self._interactions = {name_of(entry): _interaction(entry) for entry in config.interactions or []}
        for interaction in self._interactions.values():
            interaction.check_takes_messages()

    async def describe(self) -> list[ToolInfo]:
        """It connects to the MCP servers."""
        infos = list(self._infos)
        for entry in (entry for entry in self._config.tools or [] if entry.mcp):
            from megarl.agents.tools.mcp import McpServer

            for schema in await (server := McpServer(entry)).describe():
                self._servers[schema["name"]] = server
                infos.append(ToolInfo(schema, False, False, entry.max_concurrent))
        return infos

    async def open(self, session: int, row: RowFields, interaction: str | None) -> None:
        """Builds the episode's instances."""
        extra = row["extra_info"]
        given = {tool: (extra.get("tools_kwargs") or {}).get(name) or {} for name, tool in self._tools.items()}
        given = {tool: own.get("create_kwargs", own) for tool, own in given.items()}  # verl's nesting
        if interaction is not None:
            own = extra.get("interaction_kwargs") or {}
            given[self._interactions[interaction]] = {key: value for key, value in own.items() if key != "name"}
        instances = self._sessions[session] = {}
        for tool in (tool for tool in given if tool.stateful):
            instance = instances[tool] = _Instance(Lane(), None)
            async with self._deadline(f"setting up {tool.target.__name__}"):
                instance.value = await instance.lane.run(tool.target, **tool.hidden_arguments(row) | given[tool])
                if hasattr(instance.value, "start"):
                    await instance.lane.run(instance.value.start)

    async def call(self, session: int, row: RowFields, name: str, arguments: dict[str, Any]) -> Reply:
        """Whatever goes wrong is the model's to read."""
        deadline = asyncio.timeout(self._config.tool_timeout_s)
        try:
            async with deadline:
                if name in self._servers:
                    return self._bounded(await self._servers[name].call(name, arguments))
                tool = self._tools[name]
                return self._bounded(await self._invoke(session, row, tool, **tool.checked(arguments)))
        except (Exception, SystemExit) as error:
            _raise_if_worn_out(error)
            late = f"it was still running after {self._config.tool_timeout_s:g} s"
            fault = late if deadline.expired() else f"{type(error).__name__}: {error}"
            return self._bounded(Reply(f"Error: {fault}", error=True))

    async def interact(self, session: int, row: RowFields, name: str, messages: Messages) -> Reply:
        async with self._deadline(f"the interaction {name}"):
            reply = await self._invoke(session, row, self._interactions[name], messages)
            if not isinstance(reply, str | Reply | None):
                raise TypeError(f"it must return text, a megarl.agents.Reply or None, and returned {reply!r:.200}")
            return _checked(Reply(done=True) if reply is None else reply)

    async def close(self, session: int, rewarded: bool) -> float:
        """Returns the sum of the instances' final rewards."""
        if program := self._programs.pop(session, None):
            program.cancel()
        rewards = []
        async with contextlib.AsyncExitStack() as closing:
            instances = self._sessions.pop(session, {}).values()
            for instance in instances:
                closing.callback(instance.lane.close)
                closing.push_async_callback(self._optional, instance, "close")
            for instance in instances if rewarded else ():
                rewards.append(_number(await self._optional(instance, "reward") or 0.0))
        return sum(rewards)

    async def run_program(
        self, session: int, command: Sequence[str], question: str, variables: Mapping[str, str]
    ) -> Any:
        self._programs[session] = task = asyncio.create_task(run_program(command, question, variables))
        await asyncio.wait([task])
        return None if task.cancelled() else task.result()

    async def _invoke(self, session: int, row: RowFields, tool: PythonTool, /, *args: Any, **kwargs: Any) -> Any:
        if tool.stateful:
            instance = self._sessions[session][tool]
            return await instance.lane.run(instance.value.__call__, *args, **kwargs)
        with contextlib.closing(Lane()) as lane:
            return await lane.run(tool.target, *args, **kwargs, **tool.hidden_arguments(row))

    async def _optional(self, instance: _Instance, method: str) -> Any:
        function: Callable[[], Any] | None = getattr(instance.value, method, None)
        async with self._deadline(f"{type(instance.value).__name__}.{method}"):
            return await instance.lane.run(function) if callable(function) else None

    @contextlib.asynccontextmanager
    async def _deadline(self, what: str) -> AsyncIterator[None]:
        """For code whose failure is not the model's doing. Raises InputError, whose message is passed on as it is."""
        try:
            async with asyncio.timeout(self._config.tool_timeout_s) as deadline:
                yield
        except (Exception, SystemExit) as error:
            _raise_if_worn_out(error)
            late = f"it was still running after agent.tool_timeout_s={self._config.tool_timeout_s:g}"
            raise InputError(f"{what} failed: {late if deadline.expired() else traceback_text(error)}") from None

    def _bounded(self, result: Any) -> Reply:
        reply, limit = _checked(result), self._config.max_tool_output_chars
        if (excess := len(text := reply.text) - limit) <= 0:
            return reply
        ends = text[: limit - limit // 2], text[len(text) - limit // 2 :]
        return replace(reply, text=f"\n[{excess} characters left out]\n".join(ends), error=True)


def _raise_if_worn_out(error: BaseException) -> None:
    """The model may ask a tool for an absurd amount of memory. The process has leaked if a little is refused too."""
    if isinstance(error, UnhealthyProcessError):
        raise error
    if isinstance(error, MemoryError):
        bytes(_SPARE_BYTES)


def _checked(result: Any) -> Reply:
    """With plain values alone, so that it can go to another process."""
    reply = result if isinstance(result, Reply) else Reply(result)
    given: Any = reply.text
    text = str(given) if isinstance(given, str) else json.dumps(given, ensure_ascii=False, default=str)
    return Reply(text, _number(reply.reward), bool(reply.done), finite_numbers(reply.metrics), bool(reply.error))


def _number(reward: Any) -> float:
    if (number := finite(reward)) is None:
        raise RunError(f"a reward must be a finite number, not {reward!r:.100}")
    return number
