"""Running multi-turn episodes, in the driver or in a process of their own."""

import contextlib
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace

from megarl.agents.chat import Chat, EpisodeContext
from megarl.agents.chat_format import ChatFormat
from megarl.agents.clock import EpisodeClock
from megarl.agents.endpoint import Endpoint
from megarl.agents.loops import load_loops
from megarl.agents.records import Call, EpisodeError, LimitReached, Message, ProgramError
from megarl.agents.single_turn import Episode
from megarl.agents.tools.host import ToolInfo
from megarl.agents.tools.programs import path_with_own_python
from megarl.agents.tools.toolbox import Toolbox, ToolSession, schemas_of
from megarl.cluster.tracebacks import traceback_text
from megarl.cluster.workers import queueing
from megarl.config.agent import AgentConfig, SandboxConfig
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError
from megarl.rollout.router import Router
from megarl.trajectory import Finish, Trajectory


@dataclass(frozen=True)
class RunnerSpec:
    config: AgentConfig
    sandbox: SandboxConfig
    tokenizer: Tokenizer
    tools: Sequence[ToolInfo]
    end_tokens: tuple[int, ...]
    max_tokens: int  # of one history

    def chat_format(self) -> ChatFormat:
        """Raises InputError. A recipe with interactions alone need not know the format of calls."""
        config = self.config
        no_calls = config.parser == "auto" and not (config.tools or config.command or config.own_loops)
        return ChatFormat(self.tokenizer, "hermes" if no_calls else config.parser, self.end_tokens)

    def checked(self) -> "RunnerSpec":
        """Raises InputError for a loop, command or template that cannot work."""
        load_loops(self.config)
        if (command := self.config.command) and not shutil.which(command[0], path=path_with_own_python()):
            raise InputError(f"agent.command: there is no program {command[0]}; write a list, as in [python, agent.py]")
        form, call = self.chat_format(), Call("tool", {}, id="c00000000")
        form.continuation(-1, Message("?"), [{"role": "user", "content": "?"}], [])
        if self.tools:
            output = {"role": "tool", "content": "?", "name": call.name, "tool_call_id": call.id}
            form.continuation(-1, Message("", (call,)), [output], schemas_of(self.tools))
        return self


class Runner:
    def __init__(self, spec: RunnerSpec, router: Router) -> None:
        self._stage = EpisodeContext(spec.config, spec.chat_format(), router, Endpoint(), spec.max_tokens)
        self._toolbox, self._loops = Toolbox(spec.config, spec.sandbox, spec.tools), load_loops(spec.config)
        self._clocks: set[EpisodeClock] = set()  # of the episodes under way

    async def start(self) -> None:
        await self._toolbox.start()

    async def close(self) -> None:
        self._toolbox.stop()
        await self._stage.endpoint.close()

    def progress(self) -> float:
        """It changes while any episode is in a queue. The engines and the tools have deadlines of their own."""
        return sum(clock.stopped_s for clock in self._clocks)

    @queueing
    async def run(self, episode: Episode) -> Trajectory:
        """A fault of the loop or its tools spoils this episode alone. An engine's is raised."""
        clock = EpisodeClock(self._stage.config.timeout_s)
        self._clocks.add(clock)
        try:
            return await self._run(episode, ToolSession(self._toolbox, episode.prompt, clock))
        finally:
            self._clocks.remove(clock)

    async def _run(self, episode: Episode, tools: ToolSession) -> Trajectory:
        chat, failure = Chat(episode, self._stage, tools), ""
        finish: Finish | None = None
        try:
            finish = await self._play(episode, chat)
        except (Exception, SystemExit) as error:
            finish, failure = self._outcome_of(error, chat)
        if chat.engine_error is not None:
            raise chat.engine_error
        try:
            chat.reward(await tools.close(rewarded=not failure))
        except EpisodeError as error:
            failure = failure or str(error)
        trajectory = chat.trajectory("error" if failure or tools.lost else finish)
        if not trajectory.turns and not tools.lost:
            failure = failure or "the episode ended before the model had said anything"
        return replace(trajectory, failure=failure or tools.lost, blameless=not failure)

    def _outcome_of(self, error: BaseException, chat: Chat) -> tuple[Finish | None, str]:
        """An agent that has been refused a turn usually crashes, and is then scored like any episode at its limit."""
        crashed = isinstance(error, ProgramError)
        if any(history.exchanges for history in chat.histories):
            if chat.limit and (crashed or str(chat.limit) in f"{error!r} {error.__cause__}"):
                return None, ""
            if crashed and self._stage.config.score_crashes:
                return "error", ""
        return "error", str(error) if isinstance(error, EpisodeError) else traceback_text(error)

    async def _play(self, episode: Episode, chat: Chat) -> Finish | None:
        clock = chat.tools.clock
        with self._stage.router.conversation(episode.group), contextlib.suppress(LimitReached):
            async with clock.running():
                await chat.tools.open()
                await self._loops[str(episode.prompt.loop)](chat)
        chat.metrics["timed_out"] = clock.expired
        return "error" if clock.expired else None
