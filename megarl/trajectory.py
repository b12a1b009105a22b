"""The records that everything passes around."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Choices = NDArray[np.uint8 | np.int16]  # [rows, layers with experts, chosen]: experts' numbers
Finish = Literal["stop", "length", "turns", "error"]
Messages = list[dict[str, Any]]
ROW_FIELDS = ("data_source", "ground_truth", "extra_info")
_PER_SAMPLED = (
    "engine_log_probs",
    "versions",
    "old_log_probs",
    "reference_log_probs",
    "values",
    "advantages",
    "returns",
)


def prefill_of(messages: Messages) -> str | None:
    """The text of a last message that is the assistant's and calls no tool. The model continues it."""
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].get("tool_calls"):
        return None
    return str(messages[-1].get("content") or "")


def before_answer(messages: Messages) -> Messages:
    """A prompt's messages without a prefilled answer."""
    return messages if prefill_of(messages) is None else messages[:-1]


@dataclass(frozen=True, eq=False)
class Prompt:
    """One row of a data file, rendered and tokenised."""

    tokens: Ints
    data_source: str = ""
    ground_truth: Any = None
    extra_info: dict[str, Any] = field(default_factory=dict)
    messages: Messages = field(default_factory=list)  # before the template
    loop: str | None = None  # the name of the loop that attempts it; None for a single turn

    @property
    def row(self) -> dict[str, Any]:
        """What a user's scorers and tools are told of it."""
        return {name: getattr(self, name) for name in ROW_FIELDS}


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. The engine and the trainer read the same one."""

    temperature: float  # 0 is greedy
    max_tokens: int
    stop_tokens: tuple[int, ...]  # empty: always generate `max_tokens`
    routes: bool = False  # the engine reports which experts it chose


class StoredChoices(Hashable, Protocol):
    def open(self) -> Choices: ...


@dataclass(frozen=True, eq=False)
class Routes:
    """The experts that an engine chose for each input of a sequence. Only a learner opens them."""

    spans: tuple[tuple[StoredChoices, int, int], ...] = ()  # ranges of rows
    opening: bytes = b""  # a digest of those for the first request's prompt

    @property
    def rows(self) -> int:
        return sum(stop - start for _, start, stop in self.spans)

    def followed_by(self, later: "Routes") -> "Routes":
        return Routes(self.spans + later.spans, self.opening or later.opening)

    def without_last(self, rows: int) -> "Routes":
        """They must lie in the last span."""
        return replace(self, spans=(*self.spans[:-1], *((own, a, b - rows) for own, a, b in self.spans[-1:])))


class Turn(NamedTuple):
    end: int  # how many of the episode's tokens had been sampled by its end
    reward: float  # from tools and interactions


@dataclass(frozen=True, eq=False)
class Trajectory:
    """One attempt at a prompt, unpadded. Shapes are [response] (all tokens after the prompt) or [sampled]."""

    prompt: Prompt
    group: int  # attempts with the same group are compared with each other
    sample: int
    response: Ints  # [response]
    sampled: NDArray[np.bool_]  # [response]: True where the policy chose the token
    engine_log_probs: Floats  # [sampled]
    versions: Ints  # [sampled]: the weights that chose the token
    finish: Finish

    # Set by a multi-turn episode.
    turns: tuple[Turn, ...] = ()
    messages: Messages = field(default_factory=list)  # the transcript, with the prompt's
    restarts: tuple[int, ...] = ()  # where in `response` a rewritten history begins, with nothing before it in view
    episode_metrics: dict[str, float] = field(default_factory=dict)
    failure: str = ""  # why it cannot be scored, if so
    blameless: bool = False  # that failure came from another episode's tool, and says nothing of the recipe
    segment: int = 0  # which of an episode's `segments` this is

    routes: tuple[Routes, ...] = ()  # under routing replay: one for each of its `segments`

    # Set by scoring.
    reward: float | None = None  # None: scoring failed, which is not a reward of 0. It includes the turns'
    reward_metrics: dict[str, float] = field(default_factory=dict)
    answer: str | None = None  # what the scorer took the final answer to be
    greedy_reward: float | None = None  # of a greedy answer to the same prompt, if the algorithm asks for one

    # Set on the way to an update, if the algorithm needs them. Each array is [sampled].
    old_log_probs: Floats | None = None  # the trainer's, before this step's updates
    reference_log_probs: Floats | None = None
    values: Floats | None = None  # the critic's, of the state before each token
    advantages: Floats | None = None
    returns: Floats | None = None  # what the critic should have said
    token_weight: float = 0.0  # what each sampled token's loss is multiplied by

    @property
    def sampled_count(self) -> int:
        return len(self.engine_log_probs)

    @property
    def last_words(self) -> str:
        """The transcript's last turn, without its reasoning and tool calls."""
        return next(str(own["content"]) for own in reversed(self.messages) if own["role"] == "assistant")

    @property
    def verl_turns(self) -> int:
        """verl's `num_turns`, which counts the prompt and each observation as turns too."""
        said = self.messages[len(before_answer(self.prompt.messages)) :]
        return 2 * max(len(self.turns), 1) + bool(said and said[-1]["role"] != "assistant")

    def with_fields(self, **changes: Any) -> "Trajectory":
        """`dataclasses.replace` at a tenth of the cost, for passes over a whole step."""
        assert changes.keys() <= vars(self).keys()
        copy = object.__new__(Trajectory)
        vars(copy).update(vars(self), **changes)
        return copy

    def segments(self) -> list["Trajectory"]:
        """Each history as the sequence that the model saw. One that repeats the prompt can share its computation."""
        if not self.restarts:
            return [self]
        segments, done = [], 0
        for index, (start, stop) in enumerate(itertools.pairwise([0, *self.restarts, len(self.response)])):
            prompt, tokens, sampled = self.prompt.tokens, self.response[start:stop], self.sampled[start:stop]
            if index:
                opening = tokens[: sampled.argmax()]
                prompt = prompt if np.array_equal(opening[: len(prompt)], prompt) else opening
                tokens, sampled = tokens[len(prompt) :], sampled[len(prompt) :]
            own = slice(done, done := done + int(sampled.sum()))
            fields = {name: array[own] for name in _PER_SAMPLED if (array := getattr(self, name)) is not None}
            fields |= {"prompt": Prompt(prompt), "response": tokens, "sampled": sampled}
            fields["routes"] = self.routes[index : index + 1]
            segments.append(replace(self, **fields, segment=index, restarts=(), turns=(), messages=[]))
        return segments


def as_if_sampled(
    prompt: Prompt, response: Ints, sampled: NDArray[np.bool_] | None = None, group: int = 0, sample: int = 0
) -> Trajectory:
    """Given tokens, for a learner or a scorer to read. Without a mask, all of them count."""
    sampled = np.ones(len(response), bool) if sampled is None else sampled
    blank = np.zeros(sampled.sum(), np.float32), np.zeros(sampled.sum(), np.int32)
    return Trajectory(prompt, group, sample, response, sampled, *blank, "stop")


def by_group(trajectories: Iterable[Trajectory]) -> list[list[Trajectory]]:
    groups = defaultdict(list)
    for trajectory in trajectories:
        groups[trajectory.group].append(trajectory)
    return [groups[number] for number in sorted(groups)]
