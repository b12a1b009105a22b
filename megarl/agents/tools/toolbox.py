"""Tools and interactions as an episode uses them. They run in other processes, so that none can stall the run."""

import asyncio
import contextlib
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from megarl.agents.clock import EpisodeClock
from megarl.agents.records import TOOL_NAME, Call, EpisodeError, ProgramError, Reply
from megarl.agents.tools.host import ToolHost, ToolInfo, name_of
from megarl.cluster.child import Child, ChildLostError
from megarl.config.agent import AgentConfig, SandboxConfig
from megarl.errors import InputError, RunError
from megarl.trajectory import Messages, Prompt

_GRACE_S = 5  # past a deadline that the process itself keeps, after which it counts as frozen
_DESCRIBE_TIMEOUT_S = 600
_SPARE_PROCESSES = 4


def describe_tools(config: AgentConfig, sandbox: SandboxConfig) -> list[ToolInfo]:
    """Loads the tools and interactions once, and asks MCP servers for theirs. Raises InputError."""

    async def describe() -> list[ToolInfo]:
        child = Child(ToolHost, config, sandbox)
        try:
            infos: list[ToolInfo] = await child.call("describe", timeout_s=_DESCRIBE_TIMEOUT_S)
            return infos
        except ChildLostError as error:
            raise InputError(f"while it loaded agent.tools, their process {error}") from None
        finally:
            child.stop()

    if not config.tools and not config.interactions:
        return []
    with ThreadPoolExecutor(1) as thread:  # the caller may or may not be in an event loop
        infos = thread.submit(asyncio.run, describe()).result()
    for name, count in Counter(info.schema["name"] for info in infos).items():
        if not TOOL_NAME.fullmatch(name):
            raise InputError(f"agent.tools: {name!r} cannot name a tool; use up to 64 letters, digits and _ . -")
        if count > 1:
            raise InputError(f"agent.tools has {count} tools called {name}; use `name` or `only` to tell them apart")
    return infos


def schemas_of(infos: Sequence[ToolInfo]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": info.schema} for info in infos]


def interaction_of(config: AgentConfig, extra_info: Mapping[str, Any]) -> str | None:
    """The one that a row names, or else the only one. Raises InputError."""
    names, given = list(map(name_of, config.interactions or [])), extra_info.get("interaction_kwargs") or {}
    name = given.get("name") if isinstance(given, dict) else given
    if names and name not in names and (name is not None or len(names) > 1):
        raise InputError(f"`extra_info.interaction_kwargs.name` is {name!r}, and must be one of {', '.join(names)}")
    return name or names[0] if names else None


class Toolbox:
    """Plain functions have a process apart from all that keeps state, so that losing theirs loses nothing."""

    def __init__(self, config: AgentConfig, sandbox: SandboxConfig, infos: Sequence[ToolInfo]) -> None:
        self.config, self.schemas = config, schemas_of(infos)
        self.infos = {info.schema["name"]: info for info in infos}
        self.slots = {name: asyncio.Semaphore(i.max_concurrent) for name, i in self.infos.items() if i.max_concurrent}
        self.numbers, self.timeout_s = itertools.count(), config.tool_timeout_s + _GRACE_S
        self._children = [Child(ToolHost, config, sandbox) for _ in range(2 + _SPARE_PROCESSES)]
        self._functions, self._keeper, *spares = self._children
        self._spares: asyncio.LifoQueue[Child] = asyncio.LifoQueue()
        for spare in spares:
            self._spares.put_nowait(spare)
        self._connecting, self._connected = asyncio.Lock(), -1

    async def start(self) -> None:
        if any(info.repeatable for info in self.infos.values()):
            await self._functions.start()
        if self.config.interactions or self.config.command or not all(i.repeatable for i in self.infos.values()):
            await self.keeper()

    def stop(self) -> None:
        for child in self._children:
            child.stop()

    async def keeper(self) -> Child:
        """The process of instances, MCP connections and programs."""
        async with self._connecting:
            if self._connected != self._keeper.losses:
                await self._keeper.call("describe", timeout_s=_DESCRIBE_TIMEOUT_S)
                self._connected = self._keeper.losses
        return self._keeper

    async def call_function(self, *arguments: Any) -> Any:
        """One call can freeze or crash the process of all. Each is then repeated alone, and only that one fails."""
        with contextlib.suppress(ChildLostError):
            return await self._functions.call("call", *arguments, timeout_s=self.timeout_s)
        spare = await self._spares.get()
        try:
            return await spare.call("call", *arguments, timeout_s=self.timeout_s)
        finally:
            self._spares.put_nowait(spare)


class ToolSession:
    """One episode's use of a toolbox."""

    def __init__(self, toolbox: Toolbox, prompt: Prompt, clock: EpisodeClock) -> None:
        self.clock = clock
        self._box, self._number, self.schemas = toolbox, next(toolbox.numbers), toolbox.schemas
        self._row = prompt.row
        self._interaction = interaction_of(toolbox.config, prompt.extra_info)
        self._has_state = self._interaction is not None or any(info.stateful for info in toolbox.infos.values())
        self._opened: tuple[Child, int] | None = None  # where its state is, and that child's losses by then
        self._turns = {name: asyncio.Lock() for name, info in toolbox.infos.items() if info.stateful}
        self.lost = ""  # why the episode cannot be scored, if it has lost that state

    async def open(self) -> None:
        if self._has_state:
            await self._open()

    async def call(self, call: Call) -> Reply:
        info = self._box.infos.get(call.name)
        if call.error or info is None:
            unknown = f"there is no tool {call.name}; there is {', '.join(self._box.infos) or 'none'}"
            return Reply(f"Error: {call.error or unknown}"[: self._box.config.max_tool_output_chars], error=True)
        arguments = self._row, call.name, call.arguments
        async with self._turns.get(call.name, contextlib.nullcontext()), self._slot(call.name):
            try:
                if info.repeatable:
                    reply: Reply = await self._box.call_function(self._number, *arguments)
                else:
                    reply = await self._ask("call", *arguments, timeout_s=self._box.timeout_s)
            except ChildLostError as error:
                reply = Reply(f"Error: the tool's process {error}", error=True, done=bool(self.lost))
        return reply

    async def interact(self, messages: Messages) -> Reply:
        reply = Reply(done=True)
        if self._interaction is not None:
            with contextlib.suppress(ChildLostError):
                reply = await self._ask(
                    "interact", self._row, self._interaction, messages, timeout_s=self._box.timeout_s
                )
        return reply

    async def run_program(self, command: Sequence[str], question: str, variables: Mapping[str, str]) -> None:
        """Until it exits, or the session is closed. Raises ProgramError if it fails."""
        if self._opened is None:
            await self._open()
        with contextlib.suppress(ChildLostError):
            # The episode's clock ends it, and `close` then finds out if the process has frozen.
            if failure := await self._ask("run_program", command, question, variables, timeout_s=None):
                raise ProgramError(failure)

    async def close(self, rewarded: bool) -> float:
        """Returns the instances' final rewards."""
        reward = 0.0
        if self._opened is not None:
            with contextlib.suppress(ChildLostError):
                reward = await self._ask("close", rewarded, timeout_s=self._for_each_instance())
        return reward

    @contextlib.asynccontextmanager
    async def _slot(self, tool: str) -> AsyncIterator[None]:
        """The wait behind other episodes' calls counts towards neither the call's deadline nor the episode's."""
        async with contextlib.AsyncExitStack() as stack:
            if tool in self._box.slots:
                with self.clock.stopped():
                    await stack.enter_async_context(self._box.slots[tool])
            yield

    async def _open(self) -> None:
        child = await self._box.keeper()
        self._opened = child, child.losses
        with contextlib.suppress(ChildLostError):
            await self._ask("open", self._row, self._interaction, timeout_s=self._for_each_instance())

    def _for_each_instance(self) -> float:
        return 2 * self._box.timeout_s * (1 + sum(info.stateful for info in self._box.infos.values()))

    async def _ask(self, method: str, *args: Any, timeout_s: float | None) -> Any:
        try:
            if self._opened and self._opened[0].losses != self._opened[1]:
                raise ChildLostError("was lost")
            child = self._opened[0] if self._opened else await self._box.keeper()
            return await child.call(method, self._number, *args, timeout_s=timeout_s)
        except ChildLostError as error:
            if self._opened:
                self.lost = self.lost or f"the process that held its tools' state {error}"
            raise
        except (InputError, RunError) as error:
            raise EpisodeError(str(error)) from None
