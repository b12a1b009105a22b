"""`Chat`: the object through which an agent loop drives one multi-turn episode."""

import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from megarl.agents.chat_format import ChatFormat
from megarl.agents.history import History, RecordedTurn, join_histories, with_first_observation
from megarl.agents.live_turn import LiveTurn
from megarl.agents.observations import marks_of
from megarl.agents.records import Address, Call, EpisodeError, LimitReached, Message, Reply
from megarl.agents.single_turn import Episode
from megarl.agents.tools.toolbox import ToolSession
from megarl.cluster.workers import together
from megarl.config.agent import AgentConfig
from megarl.data.tokenizer import Tools
from megarl.rewards.terms import finite
from megarl.rollout.requests import Completion, Request
from megarl.rollout.router import Router
from megarl.rollout.stop_strings import tokens_to_stop
from megarl.trajectory import Finish, Ints, Messages, Prompt, Trajectory, prefill_of


@dataclass(frozen=True)
class EpisodeContext:
    """The configuration and services that all episodes of one process share."""

    config: AgentConfig
    format: ChatFormat
    router: Router
    serve: Callable[["Chat"], contextlib.AbstractAsyncContextManager[Address]]  # puts a chat on the HTTP endpoint
    max_tokens: int  # the length limit of any one history


class Chat:
    """One running episode: an agent loop uses it to sample turns, run tools, add messages and give rewards.

    The chat records the exact tokens that the model read and sampled, and these become the episode's trajectory.
    """

    prompt: Prompt
    done: bool  # a tool or an interaction has ended the episode
    metrics: Counter[str]

    def __init__(self, episode: Episode, context: EpisodeContext, tools: ToolSession) -> None:
        self.prompt, self.done, self.metrics, self.tools = episode.prompt, False, Counter(), tools
        self.limit: LimitReached | None = None  # the limit that blocked the latest turn, if any
        self.engine_error: Exception | None = None  # the runner re-raises it, even if the loop has caught it
        self._episode, self._context, self._config = episode, context, context.config
        self.format = context.format
        self.max_tokens = episode.max_history_tokens or context.max_tokens
        self._histories = [History(list(self.prompt.messages), tools.schemas)]
        self._current = self._histories[0]
        self._turn_count = self._call_count = 0
        self._last_turn: RecordedTurn | None = None
        self._early_reward = 0.0

    @property
    def messages(self) -> Messages:
        """A copy of the messages in the current history."""
        return list(self._current.messages)

    async def generate(self, max_tokens: int | None = None, stop: Sequence[str] = ()) -> Message:
        """Sample the model's next turn, append it to the current history, and return it parsed.

        Raises LimitReached if the episode has used up its turns or its tokens.
        """
        return (await self.generate_in(self._current, max_tokens, stop)).message

    def add(self, role: str, content: str, *, images: Sequence[Any] = (), **fields: Any) -> None:
        """Append a message for the model to read on its next turn. Its tokens are masked out of the loss.

        `images` are shown before the text. Each is a Pillow image, a file's bytes or a data: URL.
        """
        if images:
            content = marks_of(images, self.format.tokenizer.image_reader) + content
        self._current.messages.append({"role": role, "content": content, **fields})

    def restart(self, messages: Messages) -> None:
        """Continue the episode from a new list of messages, such as a summary.

        The earlier turns are still trained on.
        """
        self._current = self.open_history(messages, self.tools.schemas)

    def reward(self, value: float) -> None:
        """Add `value` to the reward of the model's latest turn, or of its first turn if there has been none yet."""
        if (number := finite(value)) is None:
            raise ValueError(f"a reward must be a finite number, not {value!r}")
        if self._last_turn is None:
            self._early_reward += number
        else:
            self._last_turn.reward += number

    async def run_tools(self, message: Message) -> None:
        """Run the tool calls in `message` concurrently, and append their outputs to the history in call order."""
        allowed = self._config.max_parallel_calls
        excess = Reply(f"Error: only {allowed} call(s) are run in a turn", error=True)
        replies = await together(map(self.tools.call, message.calls[:allowed]))
        for index, call in enumerate(message.calls):
            reply = replies[index] if index < allowed else excess
            self.metrics.update(tool_calls=1, tool_errors=reply.error)
            self.apply_reply(reply)
            self.add("tool", reply.text, name=call.name, tool_call_id=call.id)

    async def interact(self) -> None:
        """Append the reply of the environment or the row's interaction. If there is neither, end the episode."""
        reply = await self.tools.interact(self.messages)
        self.apply_reply(reply)
        if reply.text or not reply.done:
            self.add("user", reply.text)

    @contextlib.asynccontextmanager
    async def endpoint(self) -> AsyncIterator[Address]:
        """Serve this episode over OpenAI's and Anthropic's APIs, and yield the base URL and the API key for a client.

        Each request that the client makes inside the block becomes a turn of this episode.
        """
        async with self._context.serve(self) as address:
            yield address

    # The rest is internal, for the endpoint and the runner.

    async def open(self) -> None:
        """Set up the tools and the environment. A first observation becomes part of the episode's prompt."""
        observation = await self.tools.open(self._episode.environment_seed)
        if self.tools.lost:
            raise LimitReached("error", self.tools.lost)
        if observation:
            messages = with_first_observation(self.prompt.messages, observation)
            is_text = self.prompt.is_text and len(messages) == 1
            self._check_length(messages)
            tokens = self.format.opening(messages, self.tools.schemas)
            self.prompt = replace(self.prompt, tokens=tokens, messages=messages, is_text=is_text)
            self._episode, self._current.messages = replace(self._episode, prompt=self.prompt), list(messages)
        elif self._config.env and not any(message["content"] for message in self.prompt.messages):
            raise EpisodeError("the environment's `reset` gave no observation, and the row has no prompt")

    @property
    def histories(self) -> Sequence[History]:
        return self._histories

    def open_history(self, messages: Messages, tools: Tools, errors_as_text: bool = False) -> History:
        """Add a history to this episode and return it. The current history stays the same."""
        self._histories.append(History(list(messages), tools, errors_as_text))
        return self._histories[-1]

    async def generate_in(
        self, history: History, max_tokens: int | None, stop: Sequence[str], live: LiveTurn | None = None
    ) -> RecordedTurn:
        """Sample one turn in `history`, record it there, and return it. Raises LimitReached.

        `live` is shown the turn's text while it is being sampled.
        """
        if history.busy:
            raise RuntimeError("the model is still speaking in this history")
        if self._turn_count >= self._config.max_turns:
            raise self._limit_reached("turns", f"the episode has had its agent.max_turns={self._config.max_turns}")
        new_tokens, sampling = self._new_input_tokens(history), self._episode.sampling
        context = np.append(history.tokens(), new_tokens)
        opening = history.turns[0].input_tokens if history.turns else new_tokens
        room = min(len(opening) + sampling.max_tokens, self.max_tokens) - len(context)
        if room < 1:
            raise self._limit_reached(
                "length", f"the conversation has {len(context)} tokens, which leaves no room to answer"
            )
        sampling = replace(sampling, max_tokens=min(room, max_tokens or room, self._config.max_turn_tokens or room))
        number, self._turn_count, history.busy = self._turn_count, self._turn_count + 1, True
        self.limit = None
        prefill = prefill_of(history.messages) if new_tokens is self.prompt.tokens else None
        settled = partial(self.format.settled_part, context, history.tools, stop, prefill)
        if live is not None:
            live.prompt_tokens = len(context)
        try:
            seed = self._episode.request_seed(number)
            request = Request(context, sampling, seed, self._episode.group, history.routes().rows)
            with self.tools.clock.stopped():
                completion = await self._context.router.generate(request, partial(live.see, settled) if live else None)
        except Exception as error:
            self.engine_error = error
            raise
        finally:
            history.busy = False
        if not len(completion.tokens):
            raise self._limit_reached("length", "the engine had no room to answer")
        completion, message = self._parse_turn(context, completion, history, stop, prefill)
        if live is not None:
            message = live.finished(completion.tokens, message)
        self._last_turn = RecordedTurn(number, new_tokens, completion, message)
        self._last_turn.reward, self._early_reward = self._early_reward, 0.0
        history.turns.append(self._last_turn)
        if prefill is not None:
            history.messages.pop()  # the new turn's message includes the prefill
        history.messages.append(self._last_turn.message.as_dict())
        history.tokenized_count = len(history.messages)
        return self._last_turn

    def trajectory(self, finish: Finish | None = None) -> Trajectory:
        """Return the episode so far as one trajectory. `finish` overrides the reason why it ended."""
        natural = self._last_turn.completion.finish if self._last_turn else "error"
        joined = join_histories(
            self._episode, self._histories, finish or (self.limit.finish if self.limit else natural)
        )
        return replace(joined, episode_metrics={"tool_calls": 0.0, "tool_errors": 0.0} | dict(self.metrics))

    def _new_input_tokens(self, history: History) -> Ints:
        """Return the tokens that the model has yet to read: the whole opening, or what follows its last turn."""
        chat_format = self.format
        self._check_length(history.messages[history.tokenized_count :])
        if not history.turns:
            as_loaded = history.messages == self.prompt.messages and history.tools == self.tools.schemas
            return self.prompt.tokens if as_loaded else chat_format.opening(history.messages, history.tools)
        last, new = history.turns[-1], history.messages[history.tokenized_count :]
        answered = last.message if any(message["role"] == "tool" for message in new) else Message("")
        return chat_format.continuation(int(last.completion.tokens[-1]), answered, new, history.tools)

    def _check_length(self, messages: Messages) -> None:
        """Raise LimitReached for messages that are far too long, since tokenising them could take gigabytes."""
        text = "\n".join(str(message.get("content")) for message in messages if message["role"] != "assistant")
        if count := self.format.tokenizer.tokens_past(text, self.max_tokens):
            raise self._limit_reached(
                "length", f"the conversation has over {count} tokens, which leaves no room to answer"
            )

    def _parse_turn(
        self, context: Ints, completion: Completion, history: History, stop: Sequence[str], prefill: str | None
    ) -> tuple[Completion, Message]:
        """Parse a completion into a `Message`, and return both.

        Tokens after a stop string are dropped from the completion, as if they had never been sampled.
        """
        chat_format = self.format
        if (count := tokens_to_stop(completion.tokens, stop, chat_format.tokenizer.decode)) is not None:
            completion = completion.first(count)
        message = chat_format.parse_turn(context, completion.tokens, history.tools, history.errors_as_text, prefill)
        content = min([message.content, *(message.content.partition(stop_text)[0] for stop_text in stop)], key=len)
        cut = completion.finish == "length"
        calls = () if cut else self._with_ids(message.calls)
        return completion, replace(message, content=content, calls=calls, cut=cut)

    def _with_ids(self, calls: Sequence[Call]) -> tuple[Call, ...]:
        """Give each tool call an id that is unique in the episode.

        Mistral's template demands nine letters and digits.
        """
        self._call_count += len(calls)
        return tuple(replace(call, id=f"c{self._call_count - len(calls) + i:08d}") for i, call in enumerate(calls))

    def apply_reply(self, reply: Reply) -> None:
        """Apply the reward, the metrics and the `done` flag of a tool's or an interaction's reply."""
        self.reward(reply.reward)
        self.metrics.update(reply.metrics)
        self.done |= reply.done

    def _limit_reached(self, finish: Finish, message: str) -> LimitReached:
        """Record that the episode has reached a limit, and return the exception to raise."""
        self.limit = LimitReached(finish, message)
        return self.limit
