"""`Runner`, which runs multi-turn episodes in the driver or in an episode worker."""

import contextlib
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace

from megarl.agents.chat import Chat, EpisodeContext
from megarl.agents.chat_format import ChatFormat
from megarl.agents.clock import EpisodeClock
from megarl.agents.endpoint.server import Endpoint
from megarl.agents.loops import load_loops
from megarl.agents.records import Call, EpisodeError, LimitReached, Message, ProgramError
from megarl.agents.single_turn import Episode
from megarl.agents.tools.host import ToolInfo
from megarl.agents.tools.programs import path_with_current_python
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
    """Everything that is needed to build a `Runner`, in a form that can be sent to another process."""

    config: AgentConfig
    sandbox: SandboxConfig
    tokenizer: Tokenizer
    tools: Sequence[ToolInfo]
    end_tokens: tuple[int, ...]
    max_tokens: int  # the length limit of any one history
    blocked_by_updates: bool = False  # the trainer runs on the episodes' event loop, while some are under way

    def chat_format(self) -> ChatFormat:
        """Build the model's `ChatFormat`. Raises InputError.

        A recipe that has only interactions makes no tool calls, so the template's call format need not be recognised.
        """
        config = self.config
        no_calls = config.parser == "auto" and not (config.tools or config.brings_own_agent)
        return ChatFormat(self.tokenizer, "hermes" if no_calls else config.parser, self.end_tokens)

    def checked(self) -> "RunnerSpec":
        """Return this spec after checking that its loops, command and chat template can work. Raises InputError."""
        load_loops(self.config)
        if (command := self.config.command) and not shutil.which(command[0], path=path_with_current_python()):
            raise InputError(f"agent.command: there is no program {command[0]}; write a list, as in [python, agent.py]")
        chat_format, call = self.chat_format(), Call("tool", {}, id="c00000000")
        chat_format.continuation(-1, Message("?"), [{"role": "user", "content": "?"}], [])
        if self.tools:
            output = {"role": "tool", "content": "?", "name": call.name, "tool_call_id": call.id}
            chat_format.continuation(-1, Message("", (call,)), [output], schemas_of(self.tools))
        return self


class Runner:
    """Runs many multi-turn episodes concurrently in one process. They share a toolbox and an endpoint."""

    def __init__(self, spec: RunnerSpec, router: Router) -> None:
        self._discounts_stalls = spec.blocked_by_updates
        images = spec.tokenizer.image_reader
        self._endpoint = Endpoint(spec.config.endpoint_address, spec.config.endpoint_host, images)
        self._context = EpisodeContext(spec.config, spec.chat_format(), router, self._endpoint.serving, spec.max_tokens)
        self._toolbox, self._loops = Toolbox(spec.config, spec.sandbox, spec.tools, images), load_loops(spec.config)
        self._clocks: set[EpisodeClock] = set()  # one for each running episode

    async def start(self) -> None:
        self._endpoint.check()
        await self._toolbox.start()

    async def close(self) -> None:
        self._toolbox.stop()
        await self._endpoint.close()

    def progress(self) -> float:
        """Return a number that keeps changing while any episode is queueing, so the driver does not time it out.

        The engines and the tools, which episodes queue for, have deadlines of their own.
        """
        return sum(clock.stopped_s for clock in self._clocks)

    @queueing
    async def run(self, episode: Episode) -> Trajectory:
        """Run one episode, and return its trajectory.

        A failure of the agent loop or its tools is recorded in the trajectory, and affects this episode alone. An
        engine's failure is raised.
        """
        clock = EpisodeClock(self._context.config.timeout_s, self._discounts_stalls)
        self._clocks.add(clock)
        try:
            return await self._run(episode, ToolSession(self._toolbox, episode.prompt, clock))
        finally:
            self._clocks.remove(clock)

    async def _run(self, episode: Episode, tools: ToolSession) -> Trajectory:
        chat, failure = Chat(episode, self._context, tools), ""
        finish: Finish | None = None
        try:
            finish = await self._run_loop(episode, chat)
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
            cause = f": {chat.limit}" if chat.limit else ""
            failure = failure or f"the episode ended before the model had said anything{cause}"
        return replace(trajectory, failure=failure or tools.lost, blameless=not failure)

    def _outcome_of(self, error: BaseException, chat: Chat) -> tuple[Finish | None, str]:
        """Return the finish reason and the failure message of an episode whose loop raised `error`.

        An external agent usually crashes when it is refused a turn. That is no failure: the episode is scored like any
        other that reached its limit.
        """
        crashed = isinstance(error, ProgramError)
        if any(history.turns for history in chat.histories):
            if chat.limit and (crashed or str(chat.limit) in f"{error!r} {error.__cause__}"):
                return None, ""
            if crashed and self._context.config.score_crashes:
                return "error", ""
        return "error", str(error) if isinstance(error, EpisodeError) else traceback_text(error)

    async def _run_loop(self, episode: Episode, chat: Chat) -> Finish | None:
        """Run the episode's agent loop under its time limit. Return "error" if it timed out, and otherwise None."""
        clock = chat.tools.clock
        with self._context.router.conversation(episode.group), contextlib.suppress(LimitReached):
            async with clock.running():
                await chat.open()
                await self._loops[str(episode.prompt.loop)](chat)
        chat.metrics["timed_out"] = clock.expired
        return "error" if clock.expired else None
