"""Calling tools and interactions from an episode. They run in child processes, so that none can stall the run."""

import asyncio
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from megarl.agents.clock import EpisodeClock
from megarl.agents.environments.classes import seed_in
from megarl.agents.records import TOOL_NAME, Call, EpisodeError, ProgramError, Reply
from megarl.agents.tools.host import ToolHost, ToolInfo, tool_name
from megarl.cluster.child import Child, ChildLostError
from megarl.config.agent import VERIFIERS, AgentConfig, SandboxConfig
from megarl.data.images.reader import ImageReader
from megarl.errors import InputError, RunError
from megarl.rewards.terms import finite, finite_numbers
from megarl.trajectory import Messages, Prompt

_GRACE_S = 5  # a tool process that overruns its own deadline by this much counts as frozen
_DESCRIBE_TIMEOUT_S = 600
_SPARE_PROCESSES = 4
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.02, 1.0  # between attempts on an environment that is full


def describe_tools(config: AgentConfig, sandbox: SandboxConfig) -> list[ToolInfo]:
    """Load the recipe's tools once in a child process, and return their descriptions, MCP servers' tools included.

    The interactions and the environment are loaded too. Raises InputError for any of them that is unusable.
    """

    async def describe() -> list[ToolInfo]:
        child = Child(ToolHost, config, sandbox)
        try:
            infos: list[ToolInfo] = await child.call("describe", timeout_s=_DESCRIBE_TIMEOUT_S)
            return infos
        except ChildLostError as error:
            raise InputError(f"while it loaded agent.tools, their process {error}") from None
        finally:
            child.stop()

    if not (config.tools or config.interactions or config.env):
        return []
    with ThreadPoolExecutor(1) as thread:  # the caller may or may not be in an event loop
        infos = thread.submit(asyncio.run, describe()).result()
    for name, count in Counter(info.schema["name"] for info in infos).items():
        if not TOOL_NAME.fullmatch(name):
            raise InputError(f"agent.tools: {name!r} cannot name a tool; use up to 64 letters, digits and _ . -")
        if count > 1:
            raise InputError(f"agent.tools has {count} tools called {name}; use `name` or `only` to tell them apart")
    return infos


async def first_observations(
    config: AgentConfig,
    sandbox: SandboxConfig,
    infos: Sequence[ToolInfo],
    prompts: Sequence[Prompt],
    images: ImageReader | None,
) -> list[Messages]:
    """Open and close an episode for each prompt, and return what each would first be shown. Raises InputError."""
    toolbox, observations = Toolbox(config, sandbox, infos, images), []
    try:
        for prompt in prompts:
            session = ToolSession(toolbox, prompt, EpisodeClock(config.timeout_s))
            observations.append(await session.open() if prompt.loop else [])
            await session.close(rewarded=False)
            if session.lost:
                raise EpisodeError(session.lost)
    except EpisodeError as error:
        raise InputError(str(error)) from None
    finally:
        toolbox.stop()
    return observations


def schemas_of(infos: Sequence[ToolInfo]) -> list[dict[str, Any]]:
    """Return the tools' schemas in OpenAI's form, which chat templates take."""
    return [{"type": "function", "function": info.schema} for info in infos]


def interaction_of(config: AgentConfig, extra_info: Mapping[str, Any]) -> str | None:
    """Return the name of the interaction for a dataset row: the one that it names, or else the recipe's only one.

    Returns None if the recipe has no interactions. Raises InputError if the name is unknown, or needed and missing.
    """
    names, given = list(map(tool_name, config.interactions or [])), extra_info.get("interaction_kwargs") or {}
    name = given.get("name") if isinstance(given, dict) else given
    if names and name not in names and (name is not None or len(names) > 1):
        raise InputError(f"`extra_info.interaction_kwargs.name` is {name!r}, and must be one of {', '.join(names)}")
    if not names:
        return None
    return name or names[0]


class Toolbox:
    """The child processes that run tools for all of one `Runner`'s episodes.

    Plain functions run in a different process from everything that keeps state, so losing their process loses no state.
    """

    def __init__(
        self, config: AgentConfig, sandbox: SandboxConfig, infos: Sequence[ToolInfo], images: ImageReader | None = None
    ) -> None:
        self.config, self.schemas = config, schemas_of(infos)
        self.infos = {info.schema["name"]: info for info in infos}
        self.slots = {name: asyncio.Semaphore(i.max_concurrent) for name, i in self.infos.items() if i.max_concurrent}
        self.numbers, self.timeout_s = itertools.count(), config.tool_timeout_s + _GRACE_S
        self._children = [Child(ToolHost, config, sandbox, images) for _ in range(2 + _SPARE_PROCESSES)]
        self._functions, self._stateful, *spares = self._children
        self._spares: asyncio.LifoQueue[Child] = asyncio.LifoQueue()
        for spare in spares:
            self._spares.put_nowait(spare)
        self._connecting, self._connected = asyncio.Lock(), -1
        self.waiting_for_room = asyncio.Lock()  # held by the next episode to try an environment that is full
        self.full_since: float | None = None

    async def start(self) -> None:
        if any(info.repeatable for info in self.infos.values()):
            await self._functions.start()
        config = self.config
        has_state = config.interactions or config.command or config.has_environment
        if has_state or not all(info.repeatable for info in self.infos.values()):
            await self.stateful_process()

    def stop(self) -> None:
        for child in self._children:
            child.stop()

    async def stateful_process(self) -> Child:
        """Return the process that holds tool instances, MCP connections and agent programs. Start it if needed."""
        async with self._connecting:
            if self._connected != self._stateful.losses:
                await self._stateful.call("describe", timeout_s=_DESCRIBE_TIMEOUT_S)
                self._connected = self._stateful.losses
        return self._stateful

    async def call_function(self, *arguments: Any) -> Any:
        """Call a stateless tool in the shared process, and retry it in a spare process if the shared one is lost.

        One call can freeze or crash the shared process. Each call that was running there is then repeated alone, so
        only the culprit fails.
        """
        with contextlib.suppress(ChildLostError):
            return await self._functions.call("call", *arguments, timeout_s=self.timeout_s)
        spare = await self._spares.get()
        try:
            return await spare.call("call", *arguments, timeout_s=self.timeout_s)
        finally:
            self._spares.put_nowait(spare)


class ToolSession:
    """One episode's access to the tools and the interaction or environment in a `Toolbox`, with their state for it."""

    def __init__(self, toolbox: Toolbox, prompt: Prompt, clock: EpisodeClock) -> None:
        self.clock = clock
        self._toolbox, self._number, self.schemas = toolbox, next(toolbox.numbers), toolbox.schemas
        self._prompt, self._row = prompt, prompt.row
        self._has_environment = bool(toolbox.config.env) and prompt.loop != VERIFIERS
        self._interaction = interaction_of(toolbox.config, prompt.extra_info)
        self._has_state = self._interaction is not None or any(info.stateful for info in toolbox.infos.values())
        # The process with its state, and that process's loss count at the time.
        self._opened: tuple[Child, int] | None = None
        self._locks = {name: asyncio.Lock() for name, info in toolbox.infos.items() if info.stateful}
        self.lost = ""  # set if that state is lost: why the episode cannot be scored

    async def open(self, seed: int = 0) -> Messages:
        """Set up the episode's state, and return its first observation. `seed` is for a row that has none."""
        opening = await self._open() if self._has_state or self._has_environment else []
        if self._has_environment:
            own_seed = seed_in(self._prompt.extra_info)
            with contextlib.suppress(ChildLostError):
                opening = await self._reset(seed if own_seed is None else own_seed)
        return opening

    async def _reset(self, seed: int) -> Messages:
        """Reset the environment. While it is full, episodes queue for it, and the first in line keeps trying."""
        toolbox, pause_s = self._toolbox, _FIRST_PAUSE_S
        attempt = partial(self._call_host, "reset", self._prompt.columns, seed, timeout_s=2 * toolbox.timeout_s)
        opening: Messages | None = None if toolbox.waiting_for_room.locked() else await attempt()
        if opening is None:
            with self.clock.stopped():
                async with toolbox.waiting_for_room:
                    while (opening := await attempt()) is None:
                        toolbox.full_since = toolbox.full_since or time.monotonic()
                        if time.monotonic() - toolbox.full_since > (limit_s := toolbox.config.timeout_s):
                            raise EpisodeError(f"the environment has had no room for agent.timeout_s={limit_s:g}")
                        await asyncio.sleep(pause_s)
                        pause_s = min(1.5 * pause_s, _LONGEST_PAUSE_S)
        toolbox.full_since = None
        return opening

    async def call(self, call: Call) -> Reply:
        """Run one tool call. A malformed call, an unknown tool or a lost process gives an error reply."""
        info = self._toolbox.infos.get(call.name)
        if call.error or info is None:
            unknown = f"there is no tool {call.name}; there is {', '.join(self._toolbox.infos) or 'none'}"
            return Reply(f"Error: {call.error or unknown}"[: self._toolbox.config.max_tool_output_chars], error=True)
        arguments = self._row, call.name, call.arguments
        async with self._locks.get(call.name, contextlib.nullcontext()), self._slot(call.name):
            try:
                if info.repeatable:
                    reply: Reply = await self._toolbox.call_function(self._number, *arguments)
                else:
                    reply = await self._call_host("call", *arguments, timeout_s=self._toolbox.timeout_s)
            except ChildLostError as error:
                reply = Reply(f"Error: the tool's process {error}", error=True, done=bool(self.lost))
        return reply

    async def interact(self, messages: Messages) -> Reply:
        """Return the environment's or the interaction's reply to the model's last turn."""
        reply = Reply(done=True)
        if self._has_environment:
            action = next((message["content"] for message in reversed(messages) if message["role"] == "assistant"), "")
            with contextlib.suppress(ChildLostError):
                reply = await self._call_host("step", action, timeout_s=self._toolbox.timeout_s)
        elif self._interaction is not None:
            with contextlib.suppress(ChildLostError):
                reply = await self._call_host(
                    "interact", self._row, self._interaction, messages, timeout_s=self._toolbox.timeout_s
                )
        return reply

    async def run_program(self, command: Sequence[str], question: str, variables: Mapping[str, str]) -> None:
        """Run the external agent program until it exits or the session is closed. Raises ProgramError if it fails."""
        if self._opened is None:
            await self._open()
        with contextlib.suppress(ChildLostError):
            # No timeout here: the episode's clock ends the call, and `close` then detects a frozen process.
            if failure := await self._call_host("run_program", command, question, variables, timeout_s=None):
                raise ProgramError(failure)

    async def run_verifiers(self, request: Mapping[str, Any]) -> Reply:
        """Run an episode of a verifiers environment, and return its reward. Raises ProgramError if it fails."""
        if self._opened is None:
            await self._open()
        with contextlib.suppress(ChildLostError):
            reply = await self._call_host("run_verifiers", request, timeout_s=None)
            if "error" in reply:
                raise ProgramError(f"the verifiers environment failed: {reply['error']}")
            if (reward := finite(reply["reward"])) is None:
                raise EpisodeError(f"the verifiers environment gave the reward {reply['reward']}")
            return Reply(reward=reward, done=True, metrics=finite_numbers(reply["metrics"]))
        return Reply(done=True)

    async def close(self, rewarded: bool) -> float:
        """Close the episode's tool instances, and return the sum of their final rewards (0 unless `rewarded`)."""
        reward = 0.0
        if self._opened is not None:
            with contextlib.suppress(ChildLostError):
                reward = await self._call_host("close", rewarded, timeout_s=self._open_close_timeout_s())
        return reward

    @contextlib.asynccontextmanager
    async def _slot(self, tool: str) -> AsyncIterator[None]:
        """Hold one of a tool's `max_concurrent` slots for the block.

        The wait for a slot counts towards neither the call's deadline nor the episode's.
        """
        async with contextlib.AsyncExitStack() as stack:
            if tool in self._toolbox.slots:
                with self.clock.stopped():
                    await stack.enter_async_context(self._toolbox.slots[tool])
            yield

    async def _open(self) -> Messages:
        child = await self._toolbox.stateful_process()
        self._opened = child, child.losses
        opening: Messages = []
        with contextlib.suppress(ChildLostError):
            opening = await self._call_host(
                "open", self._row, self._interaction, timeout_s=self._open_close_timeout_s()
            )
        return opening

    def _open_close_timeout_s(self) -> float:
        """Return the timeout for opening or closing the session, which makes up to two calls for each instance."""
        return 2 * self._toolbox.timeout_s * (1 + sum(info.stateful for info in self._toolbox.infos.values()))

    async def _call_host(self, method: str, *args: Any, timeout_s: float | None) -> Any:
        """Call a `ToolHost` method for this session in the stateful process. Set `lost` if its state is gone."""
        try:
            if self._opened and self._opened[0].losses != self._opened[1]:
                raise ChildLostError("was lost")
            child = self._opened[0] if self._opened else await self._toolbox.stateful_process()
            return await child.call(method, self._number, *args, timeout_s=timeout_s)
        except ChildLostError as error:
            if self._opened:
                self.lost = self.lost or f"the process that held its tools' state {error}"
            raise
        except (InputError, RunError) as error:
            raise EpisodeError(str(error)) from None
