"""The code that runs inside a tool process: the recipe's tools, interactions and environments."""

import asyncio
import contextlib
import functools
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from megarl.agents.environments.classes import EnvironmentClass, first_observation, step_reply
from megarl.agents.environments.verifiers import VerifiersProcess
from megarl.agents.observations import marks_of, observation_text
from megarl.agents.records import EnvironmentFull, Reply
from megarl.agents.tools.built_in import TOOLS
from megarl.agents.tools.functions import PythonTool, SerialExecutor
from megarl.agents.tools.programs import run_program
from megarl.agents.tools.verl_classes import VerlTool, verl_interaction
from megarl.cluster.child import UnhealthyProcessError
from megarl.cluster.devices import usable_cores
from megarl.cluster.tracebacks import traceback_text
from megarl.config.agent import AgentConfig, SandboxConfig, ToolConfig
from megarl.config.plugins import built_in_or_custom, load_function, short_reference
from megarl.data.images.reader import NO_IMAGES, ImageReader, is_picture
from megarl.errors import InputError, RunError
from megarl.images import MARK
from megarl.rewards.terms import finite, finite_numbers
from megarl.trajectory import Messages

if TYPE_CHECKING:
    from megarl.agents.tools.mcp import McpServer

RowFields = dict[str, Any]  # as `Prompt.row` returns them
_SPARE_BYTES = 256 << 20


class ToolInfo(NamedTuple):
    """What the driver knows about one tool: its schema, and how it may be called."""

    schema: dict[str, Any]
    stateful: bool  # each episode has an instance of it
    repeatable: bool  # a plain function, which may be called again if its process is lost
    max_concurrent: int | None


@dataclass
class _Instance:
    """One episode's instance of a stateful tool or interaction, with the executor that runs its methods."""

    executor: SerialExecutor
    value: Any


def tool_name(entry: ToolConfig) -> str:
    """Return a tool's or an interaction's name: its `name` key, or else the name of its function or class."""
    return entry.name or str(entry.use).rpartition(":")[2]


def _load_interaction(entry: ToolConfig) -> PythonTool:
    key = f"agent.interactions: {short_reference(str(entry.use))}"
    target = load_function("agent.interactions", str(entry.use))
    if hasattr(target, "generate_response"):
        return verl_interaction(key, target, entry)
    return PythonTool(key, target, entry.config)


class ToolHost:
    """Loads the recipe's tools and interactions in a child process, and runs them for episodes.

    Methods identify an episode by its `session` number.
    """

    def __init__(self, config: AgentConfig, sandbox: SandboxConfig, images: ImageReader | None = None) -> None:
        self._config, self._images, self._infos = config, images, list[ToolInfo]()
        self._tools: dict[str, PythonTool] = {}
        self._servers: dict[str, McpServer] = {}  # by tool name
        self._sessions: dict[int, dict[PythonTool | EnvironmentClass, _Instance]] = {}
        self._programs: dict[int, asyncio.Task[Any]] = {}
        for entry in (entry for entry in config.tools or [] if entry.use):
            target = built_in_or_custom("agent.tools", str(entry.use), TOOLS)
            settings = entry.config | ({"sandbox": sandbox} if entry.use == "python" else {})
            key = f"agent.tools: {short_reference(str(entry.use))}"
            for_verl = hasattr(target, "execute") and hasattr(target, "release")
            if entry.tool_schema and not for_verl:
                raise InputError(f"{key}: `tool_schema` is for a class with verl's `create`, `execute` and `release`")
            tool = VerlTool(key, target, entry) if for_verl else PythonTool(key, target, settings)
            schema = tool.describe(tool_name(entry))
            self._tools[schema["name"]] = tool
            at_once = entry.max_concurrent or (usable_cores() if entry.use == "python" else None)
            self._infos.append(ToolInfo(schema, tool.stateful, not tool.stateful, at_once))
        self._interactions = {tool_name(entry): _load_interaction(entry) for entry in config.interactions or []}
        for interaction in self._interactions.values():
            interaction.check_takes_messages()
        self._environment = EnvironmentClass(config) if config.env else None
        self._verifiers = VerifiersProcess(config, sandbox)

    async def describe(self) -> list[ToolInfo]:
        """Connect to the MCP servers, and return the descriptions of all tools, local and remote."""
        infos = list(self._infos)
        for entry in (entry for entry in self._config.tools or [] if entry.mcp):
            from megarl.agents.tools.mcp import McpServer

            server = McpServer(entry)
            for schema in await server.describe():
                self._servers[schema["name"]] = server
                infos.append(ToolInfo(schema, False, False, entry.max_concurrent))
        return infos

    async def open(self, session: int, row: RowFields, interaction: str | None) -> Messages:
        """Create and start an episode's instances of the stateful tools and of its interaction.

        Return the first observation, if the interaction's `start` gives one.
        """
        extra = row["extra_info"]
        given = {tool: (extra.get("tools_kwargs") or {}).get(name) or {} for name, tool in self._tools.items()}
        given = {tool: kwargs.get("create_kwargs", kwargs) for tool, kwargs in given.items()}  # verl nests them
        if interaction is not None:
            kwargs = extra.get("interaction_kwargs") or {}
            given[self._interactions[interaction]] = {key: value for key, value in kwargs.items() if key != "name"}
        instances, opening = self._sessions.setdefault(session, {}), []
        for tool in (tool for tool in given if tool.stateful):
            instance = instances[tool] = _Instance(SerialExecutor(), None)
            async with self._deadline(f"setting up {tool.target.__name__}"):
                instance.value = await instance.executor.run(tool.target, **tool.hidden_arguments(row) | given[tool])
                started = (
                    await instance.executor.run(instance.value.start) if hasattr(instance.value, "start") else None
                )
                if tool in self._interactions.values() and isinstance(started, str | list | Reply):
                    opening = first_observation(started, self._images)
                    _say_once(f"The model reads what {tool.target.__name__}.start returns, after the row's prompt")
                elif started is not None:
                    _say_once(f"Warning: the model does not see what {tool.target.__name__}.start returns")
        return opening

    async def reset(self, session: int, columns: Mapping[str, Any], seed: int) -> Messages | None:
        """Create and reset an episode's environment. Return its first observation, or None if it has no room yet."""
        environment = self._environment
        assert environment is not None
        instances = self._sessions.setdefault(session, {})
        instance = instances[environment] = _Instance(SerialExecutor(), None)
        async with self._deadline(f"{environment.name}.reset"):
            with contextlib.suppress(EnvironmentFull):
                instance.value = await instance.executor.run(environment.new_instance, columns)
                arguments = environment.reset_arguments(columns, seed)
                return first_observation(await instance.executor.run(instance.value.reset, **arguments), self._images)
        with contextlib.closing(instances.pop(environment).executor):
            await self._call_if_defined(instance, "close")
        return None

    async def step(self, session: int, action: str) -> Reply:
        """Give the model's text to an episode's environment, and return its reply."""
        assert self._environment is not None
        instance = self._sessions[session][self._environment]
        async with self._deadline(f"{self._environment.name}.step"):
            return step_reply(await instance.executor.run(instance.value.step, action), self._images)

    async def call(self, session: int, row: RowFields, name: str, arguments: dict[str, Any]) -> Reply:
        """Run one tool call. An exception or a timeout becomes an error reply for the model to read."""
        deadline = asyncio.timeout(self._config.tool_timeout_s)
        try:
            async with deadline:
                if name in self._servers:
                    return self._truncated(
                        await self._servers[name].call(name, arguments, with_images=bool(self._images))
                    )
                tool = self._tools[name]
                return self._truncated(await self._invoke(session, row, tool, **tool.validate_arguments(arguments)))
        except (Exception, SystemExit) as error:
            _raise_if_unhealthy(error)
            late = f"it was still running after {self._config.tool_timeout_s:g} s"
            fault = late if deadline.expired() else f"{type(error).__name__}: {error}"
            if NO_IMAGES in fault:
                _say_once(f"Warning: the tool {name} failed: {NO_IMAGES}")
            return self._truncated(Reply(f"Error: {fault}", error=True))

    async def interact(self, session: int, row: RowFields, name: str, messages: Messages) -> Reply:
        """Return the named interaction's reply to the conversation so far."""
        async with self._deadline(f"the interaction {name}"):
            reply = await self._invoke(session, row, self._interactions[name], messages)
            if not (isinstance(reply, str | Reply | None) or is_picture(reply)):
                raise TypeError(f"it must return text, a megarl.agents.Reply or None, and returned {reply!r:.200}")
            return _plain_reply(Reply(done=True) if reply is None else reply, self._images)

    async def close(self, session: int, rewarded: bool) -> float:
        """Close an episode's instances. Return the sum of their final rewards if `rewarded`, and otherwise 0."""
        if program := self._programs.pop(session, None):
            program.cancel()
        rewards = []
        async with contextlib.AsyncExitStack() as closing:
            instances = self._sessions.pop(session, {})
            for instance in instances.values():
                closing.callback(instance.executor.close)
                closing.push_async_callback(self._call_if_defined, instance, "close")
            if rewarded:
                for instance in (instances[kind] for kind in instances if kind is not self._environment):
                    rewards.append(_finite_reward(await self._call_if_defined(instance, "reward") or 0.0))
        return sum(rewards)

    async def run_program(
        self, session: int, command: Sequence[str], question: str, variables: Mapping[str, str]
    ) -> Any:
        """Run an episode's external agent program. Return why it failed, or None if it succeeded or was cancelled."""
        return await self._until_closed(session, run_program(command, question, variables))

    async def run_verifiers(self, session: int, request: Mapping[str, Any]) -> Any:
        """Run an episode of a verifiers environment. Return the bridge's reply, or None if it was cancelled."""
        return await self._until_closed(session, self._verifiers.run(request))

    async def _until_closed(self, session: int, work: Coroutine[None, None, Any]) -> Any:
        self._programs[session] = task = asyncio.create_task(work)
        await asyncio.wait([task])
        return None if task.cancelled() else task.result()

    async def _invoke(self, session: int, row: RowFields, tool: PythonTool, /, *args: Any, **kwargs: Any) -> Any:
        if tool.stateful:
            instance = self._sessions[session][tool]
            return await instance.executor.run(instance.value.__call__, *args, **kwargs)
        with contextlib.closing(SerialExecutor()) as executor:
            return await executor.run(tool.target, *args, **kwargs, **tool.hidden_arguments(row))

    async def _call_if_defined(self, instance: _Instance, method: str) -> Any:
        """Call a method of the instance if it has one, and otherwise return None."""
        function: Callable[[], Any] | None = getattr(instance.value, method, None)
        async with self._deadline(f"{type(instance.value).__name__}.{method}"):
            return await instance.executor.run(function) if callable(function) else None

    @contextlib.asynccontextmanager
    async def _deadline(self, what: str) -> AsyncIterator[None]:
        """Run a block of user code under `agent.tool_timeout_s`, where a failure would not be the model's fault.

        An exception or a timeout is raised as InputError, whose message reaches the driver unchanged.
        """
        try:
            async with asyncio.timeout(self._config.tool_timeout_s) as deadline:
                yield
        except (Exception, SystemExit) as error:
            _raise_if_unhealthy(error)
            late = f"it was still running after agent.tool_timeout_s={self._config.tool_timeout_s:g}"
            raise InputError(f"{what} failed: {late if deadline.expired() else traceback_text(error)}") from None

    def _truncated(self, result: Any) -> Reply:
        """Convert a tool's result to a `Reply`, cutting out the middle of text over `agent.max_tool_output_chars`."""
        reply, limit = _plain_reply(result, self._images), self._config.max_tool_output_chars
        marks = [mark[0] for mark in MARK.finditer(reply.text)] if self._images else []
        text = MARK.sub("", reply.text) if marks else reply.text  # images are all kept, and then come first
        excess = len(text) - limit
        if excess <= 0:
            return reply
        ends = text[: limit - limit // 2], text[len(text) - limit // 2 :]
        return replace(reply, text="".join(marks) + f"\n[{excess} characters left out]\n".join(ends), error=True)


@functools.cache
def _say_once(message: str) -> None:
    print(message, file=sys.stderr)


def _raise_if_unhealthy(error: BaseException) -> None:
    """Raise if `error` shows that this process must be replaced.

    A MemoryError alone does not, since the model may ask a tool for an absurd amount of memory. The process has leaked
    only if a small allocation fails too.
    """
    if isinstance(error, UnhealthyProcessError):
        raise error
    if isinstance(error, MemoryError):
        bytes(_SPARE_BYTES)


def _plain_reply(result: Any, images: ImageReader | None) -> Reply:
    """Convert a tool's result to a `Reply` that holds only plain values, so that it can be sent to another process."""
    reply = result if isinstance(result, Reply) else Reply(result)
    text = marks_of(reply.images, images) + observation_text(reply.text, images, str)
    return Reply(text, _finite_reward(reply.reward), bool(reply.done), finite_numbers(reply.metrics), bool(reply.error))


def _finite_reward(reward: Any) -> float:
    if (number := finite(reward)) is None:
        raise RunError(f"a reward must be a finite number, not {reward!r:.100}")
    return number
