"""An episode under way, as a loop sees it."""

import bisect
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from megarl.agents.chat_format import ChatFormat
from megarl.agents.endpoint import Address, Endpoint
from megarl.agents.history import History, RecordedTurn, join
from megarl.agents.records import Call, LimitReached, Message, Reply
from megarl.agents.single_turn import Episode
from megarl.agents.tools.toolbox import ToolSession
from megarl.cluster.workers import together
from megarl.config.agent import AgentConfig
from megarl.data.tokenizer import Tools
from megarl.rewards.terms import finite
from megarl.rollout.requests import Completion, Request
from megarl.rollout.router import Router
from megarl.trajectory import Finish, Ints, Messages, Prompt, Trajectory, prefill_of


@dataclass(frozen=True)
class EpisodeContext:
    """What all episodes of a process share."""

    config: AgentConfig
    format: ChatFormat
    router: Router
    endpoint: Endpoint
    max_tokens: int  # of any one history


class Chat:
    prompt: Prompt
    done: bool  # a tool or an interaction has ended the episode
    metrics: Counter[str]

    def __init__(self, episode: Episode, stage: EpisodeContext, tools: ToolSession) -> None:
        self.prompt, self.done, self.metrics, self.tools = episode.prompt, False, Counter(), tools
        self.limit: LimitReached | None = None  # what has refused the latest turn
        self.engine_error: Exception | None = None  # the run's to handle, even if a loop has caught it
        self._episode, self._stage, self._config = episode, stage, stage.config
        self._histories = [History(list(self.prompt.messages), tools.schemas)]
        self._current = self._histories[0]
        self._turns = self._calls = 0
        self._last: RecordedTurn | None = None
        self._early_reward = 0.0

    @property
    def messages(self) -> Messages:
        """A copy of the current history."""
        return list(self._current.messages)

    async def generate(self, max_tokens: int | None = None, stop: Sequence[str] = ()) -> Message:
        """The model's next turn. Raises LimitReached."""
        return (await self.speak(self._current, max_tokens, stop)).message

    def add(self, role: str, content: str, **fields: Any) -> None:
        """Something for the model to read. It is never trained on."""
        self._current.messages.append({"role": role, "content": content, **fields})

    def restart(self, messages: Messages) -> None:
        """Go on from another history, such as a summary. The earlier one is still trained."""
        self._current = self.open(messages, self.tools.schemas)

    def reward(self, value: float) -> None:
        """For the latest turn."""
        if (number := finite(value)) is None:
            raise ValueError(f"a reward must be a finite number, not {value!r}")
        if self._last is None:
            self._early_reward += number
        else:
            self._last.reward += number

    async def run_tools(self, message: Message) -> None:
        """Its calls run concurrently, and their outputs are added in its order."""
        allowed = self._config.max_parallel_calls
        excess = Reply(f"Error: only {allowed} call(s) are run in a turn", error=True)
        replies = await together(map(self.tools.call, message.calls[:allowed]))
        for index, call in enumerate(message.calls):
            reply = replies[index] if index < allowed else excess
            self.metrics.update(tool_calls=1, tool_errors=reply.error)
            self._take(reply)
            self.add("tool", reply.text, name=call.name, tool_call_id=call.id)

    async def interact(self) -> None:
        """Let the row's interaction answer. If it has none, that ends the episode."""
        reply = await self.tools.interact(self.messages)
        self._take(reply)
        if reply.text or not reply.done:
            self.add("user", reply.text)

    @contextlib.asynccontextmanager
    async def endpoint(self) -> AsyncIterator[Address]:
        """A URL and key for an OpenAI client, whose requests become this episode's turns."""
        async with self._stage.endpoint.serving(self) as address:
            yield address

    # The rest is internal, for the endpoint and the runner.

    @property
    def histories(self) -> Sequence[History]:
        return self._histories

    def open(self, messages: Messages, tools: Tools, errors_as_text: bool = False) -> History:
        self._histories.append(History(list(messages), tools, errors_as_text))
        return self._histories[-1]

    async def speak(self, history: History, max_tokens: int | None, stop: Sequence[str]) -> RecordedTurn:
        if history.busy:
            raise RuntimeError("the model is still speaking in this history")
        if self._turns >= self._config.max_turns:
            raise self._refuse("turns", f"the episode has had its agent.max_turns={self._config.max_turns}")
        read, sampling = self._unread(history), self._episode.sampling
        context, opening = np.append(history.tokens(), read), history.exchanges[0].read if history.exchanges else read
        room = min(len(opening) + sampling.max_tokens, self._stage.max_tokens) - len(context)
        if room < 1:
            raise self._refuse("length", f"the conversation has {len(context)} tokens, which leaves no room to answer")
        sampling = replace(sampling, max_tokens=min(room, max_tokens or room, self._config.max_turn_tokens or room))
        number, self._turns, history.busy = self._turns, self._turns + 1, True
        self.limit = None
        try:
            seed = self._episode.request_seed(number)
            request = Request(context, sampling, seed, self._episode.group, history.routes().rows)
            with self.tools.clock.stopped():
                completion = await self._stage.router.generate(request)
        except Exception as error:
            self.engine_error = error
            raise
        finally:
            history.busy = False
        if not len(completion.tokens):
            raise self._refuse("length", "the engine had no room to answer")
        prefill = prefill_of(history.messages) if read is self.prompt.tokens else None
        self._last = RecordedTurn(number, read, *self._understood(context, completion, history, stop, prefill))
        self._last.reward, self._early_reward = self._early_reward, 0.0
        history.exchanges.append(self._last)
        if prefill is not None:
            history.messages.pop()  # the turn holds it
        history.messages.append(self._last.message.as_dict())
        history.seen = len(history.messages)
        return self._last

    def trajectory(self, finish: Finish | None = None) -> Trajectory:
        natural = self._last.completion.finish if self._last else "error"
        joined = join(self._episode, self._histories, finish or (self.limit.finish if self.limit else natural))
        return replace(joined, episode_metrics={"tool_calls": 0.0, "tool_errors": 0.0} | dict(self.metrics))

    def _unread(self, history: History) -> Ints:
        form = self._stage.format
        given = (message for message in history.messages[history.seen :] if message["role"] != "assistant")
        text = "\n".join(str(message.get("content")) for message in given)
        if count := form.tokenizer.tokens_past(text, self._stage.max_tokens):  # all of it could take gigabytes
            raise self._refuse("length", f"the conversation has over {count} tokens, which leaves no room to answer")
        if not history.exchanges:
            as_loaded = history.messages == self.prompt.messages and history.tools == self.tools.schemas
            return self.prompt.tokens if as_loaded else form.opening(history.messages, history.tools)
        last, new = history.exchanges[-1], history.messages[history.seen :]
        answered = last.message if any(message["role"] == "tool" for message in new) else Message("")
        return form.continuation(int(last.completion.tokens[-1]), answered, new, history.tools)

    def _understood(
        self, context: Ints, completion: Completion, history: History, stop: Sequence[str], prefill: str | None
    ) -> tuple[Completion, Message]:
        """Tokens after a stop text are dropped, as if they had never been sampled."""
        form, tokens = self._stage.format, completion.tokens

        def stopped(count: int) -> bool:
            text = form.tokenizer.decode(tokens[:count]) if stop else ""
            return any(own in text for own in stop)

        if stopped(len(tokens)):
            completion = completion.first(bisect.bisect_left(range(len(tokens)), True, key=stopped))
        message, cut = (
            form.read(context, completion.tokens, history.tools, history.errors_as_text, prefill),
            completion.finish == "length",
        )
        content = min([message.content, *(message.content.partition(own)[0] for own in stop)], key=len)
        return completion, replace(
            message, content=content, calls=() if cut else self._numbered(message.calls), cut=cut
        )

    def _numbered(self, calls: Sequence[Call]) -> tuple[Call, ...]:
        """Mistral's template demands nine letters and digits."""
        self._calls += len(calls)
        return tuple(replace(call, id=f"c{self._calls - len(calls) + i:08d}") for i, call in enumerate(calls))

    def _take(self, reply: Reply) -> None:
        self.reward(reply.reward)
        self.metrics.update(reply.metrics)
        self.done |= reply.done

    def _refuse(self, finish: Finish, message: str) -> LimitReached:
        self.limit = LimitReached(finish, message)
        return self.limit
