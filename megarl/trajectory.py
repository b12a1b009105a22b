"""Prompts, sampling settings and trajectories: the records of generation, which every package passes around."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from megarl.images import ImageKey, images_in

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Choices = NDArray[np.uint8 | np.int16]  # [rows, layers with experts, chosen]: experts' numbers
Finish = Literal["stop", "length", "turns", "error"]
Messages = list[dict[str, Any]]
ROW_FIELDS = ("data_source", "ground_truth", "extra_info")


def prefill_of(messages: Messages) -> str | None:
    """Return the start of an answer that the model is to continue: a final assistant message with no tool call."""
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].get("tool_calls"):
        return None
    return str(messages[-1].get("content") or "")


def before_answer(messages: Messages) -> Messages:
    """Return a prompt's messages without the final assistant message that prefills the answer, if it has one."""
    return messages if prefill_of(messages) is None else messages[:-1]


@dataclass(frozen=True, eq=False)
class Prompt:
    """One row of a data file, rendered and tokenised."""

    tokens: Ints  # an image's are negative; see `megarl.images`
    data_source: str = ""
    ground_truth: Any = None
    extra_info: dict[str, Any] = field(default_factory=dict)
    messages: Messages = field(default_factory=list)  # before the template
    loop: str | None = None  # the name of the agent loop that runs its episodes; None for a single turn
    truth_column: str = ""  # the file's name for the column that gave `ground_truth`, if one did
    is_text: bool = False  # the row's prompt was a text, and not a list of messages

    @property
    def row(self) -> dict[str, Any]:
        """The fields of the data row that a user's scorers and tools receive."""
        return {name: getattr(self, name) for name in ROW_FIELDS}

    @property
    def columns(self) -> dict[str, Any]:
        """What a user's function can ask for by name: the row's own columns, and its fields under megarl's names."""
        truth = {self.truth_column: self.ground_truth} if self.truth_column else {}
        prompt = self.messages[-1]["content"] if self.is_text else self.messages
        return self.extra_info | truth | self.row | {"prompt": prompt}


@dataclass(frozen=True)
class Sampling:
    """The settings for sampling tokens. The engine and the trainer read the same ones, so their log-probs agree."""

    temperature: float  # 0 is greedy
    max_tokens: int
    stop_tokens: tuple[int, ...]  # empty: always generate `max_tokens`
    routes: bool = False  # the engine reports which experts it chose
    top_k: int = -1
    top_p: float = 1.0
    allowed_sets: bool = False  # the engine reports each token's allowed set, which needs a positive `top_k`
    stop_strings: tuple[str, ...] = ()

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1)

    def greedy(self) -> "Sampling":
        """Return these settings for greedy decoding, whose answers are not trained on."""
        return replace(self, temperature=0.0, routes=False, top_k=-1, top_p=1.0, allowed_sets=False)


@dataclass(frozen=True, eq=False)
class AllowedSets:
    """For each sampled token, the tokens that top-p and top-k had left to choose from."""

    sizes: Ints  # [sampled]
    tokens: Ints  # [sum(sizes)], one set after another

    @classmethod
    def of(cls, sets: Sequence[Sequence[int] | Ints]) -> "AllowedSets":
        tokens = np.concatenate([np.empty(0, np.int32), *sets], dtype=np.int32, casting="unsafe")
        return cls(np.array(list(map(len, sets)), np.int32), tokens)

    @classmethod
    def joined(cls, parts: Sequence["AllowedSets"]) -> "AllowedSets":
        nothing = np.empty(0, np.int32)
        sizes, tokens = (part.sizes for part in parts), (part.tokens for part in parts)
        return cls(np.concatenate([nothing, *sizes]), np.concatenate([nothing, *tokens]))

    def __getitem__(self, index: slice | NDArray[np.int64]) -> "AllowedSets":
        """Return the sets of some of the sampled tokens, in their original order."""
        kept = np.zeros(len(self.sizes), bool)
        kept[index] = True
        return AllowedSets(self.sizes[kept], self.tokens[np.repeat(kept, self.sizes)])

    def places_of(self, sampled: Ints | NDArray[np.int64]) -> NDArray[np.int64]:
        """Return where in `tokens` each set has its sampled token. A set that lacks it is left out."""
        return np.flatnonzero(self.tokens == np.repeat(sampled, self.sizes))


class StoredStates(Protocol):
    """A reference to a teacher's last hidden states, [sampled, width], which may lie in another process."""

    def open(self) -> NDArray[Any]: ...


class TeacherStates(NamedTuple):
    """What a student needs to recompute a teacher's logits, given that teacher's head."""

    teacher: str  # its role's name
    segments: tuple[StoredStates, ...]


class StoredChoices(Hashable, Protocol):
    """A reference to an array of chosen experts, which may lie in another process."""

    def open(self) -> Choices: ...


@dataclass(frozen=True, eq=False)
class Routes:
    """The experts that an engine chose for each input token of a sequence, as references that only a learner opens."""

    spans: tuple[tuple[StoredChoices, int, int], ...] = ()  # ranges of rows
    opening: bytes = b""  # a digest of the experts chosen for the first request's prompt

    @property
    def rows(self) -> int:
        return sum(stop - start for _, start, stop in self.spans)

    def followed_by(self, later: "Routes") -> "Routes":
        return Routes(self.spans + later.spans, self.opening or later.opening)

    def without_last(self, rows: int) -> "Routes":
        """Return these routes without their last `rows` rows, which must all lie in the last span."""
        return replace(self, spans=(*self.spans[:-1], *((stored, a, b - rows) for stored, a, b in self.spans[-1:])))


class Turn(NamedTuple):
    """One turn of the model in a multi-turn episode."""

    end: int  # how many of the episode's tokens had been sampled by its end
    reward: float  # from tools and interactions


class SampleCall(NamedTuple):
    """Which `Session` sampled a trajectory, and at what temperature.

    Weight versions start at 0 in every session, so a version alone cannot tell whether a sample is on-policy.
    """

    session: str
    temperature: float


@dataclass(frozen=True, eq=False)
class Trajectory:
    """One rollout of a prompt, unpadded.

    An array is [response], for all tokens after the prompt, or [sampled], for those of them that the policy chose.
    """

    prompt: Prompt
    group: int  # trajectories with the same group number are compared with each other
    sample: int
    response: Ints  # [response]
    sampled: NDArray[np.bool_]  # [response]: True where the policy chose the token
    engine_log_probs: Floats  # [sampled]
    versions: Ints  # [sampled]: the version of the weights that sampled the token
    finish: Finish

    # Set by a multi-turn episode.
    turns: tuple[Turn, ...] = ()
    messages: Messages = field(default_factory=list)  # the transcript, including the prompt's messages
    restarts: tuple[int, ...] = ()  # where in `response` each later segment begins; it sees no token before that
    episode_metrics: dict[str, float] = field(default_factory=dict)
    failure: str = ""  # why it cannot be scored, if so
    blameless: bool = False  # that failure came from another episode's tool, and says nothing of the recipe

    routes: tuple[Routes, ...] = ()  # under routing replay: one for each segment

    # Set by scoring.
    reward: float | None = None  # includes the turns' rewards. None: scoring failed, which is not a reward of 0
    reward_metrics: dict[str, float] = field(default_factory=dict)
    answer: str | None = None  # what the scorer took the final answer to be
    greedy_reward: float | None = None  # of a greedy answer to the same prompt, if the algorithm asks for one

    # Set on the way to an update, if the algorithm needs them. Each array is [sampled].
    old_log_probs: Floats | None = None  # the trainer's, before this step's updates
    reference_log_probs: Floats | None = None
    values: Floats | None = None  # the critic's, of the state before each token
    advantages: Floats | None = None
    returns: Floats | None = None  # the critic's training targets

    sample_call: SampleCall | None = None  # set by `Session.sample`

    allowed: AllowedSets | None = None  # under top-p or top-k
    teacher_log_probs: Floats | None = None  # [sampled]
    teacher_states: TeacherStates | None = None
    squared_probs: Floats | None = None  # [sampled]: the sum of p^2 over the old policy's distribution

    @property
    def sampled_count(self) -> int:
        return len(self.engine_log_probs)

    @property
    def images(self) -> list[ImageKey]:
        """The images that the model has read, in order."""
        return [image.key for tokens in (self.prompt.tokens, self.response) for image in images_in(tokens)]

    @property
    def last_words(self) -> str:
        """The text of the model's last turn, without its reasoning and tool calls."""
        return next(str(message["content"]) for message in reversed(self.messages) if message["role"] == "assistant")

    @property
    def verl_turns(self) -> int:
        """The number of turns as verl's `num_turns` counts them: the prompt and each observation are turns too."""
        said = self.messages[len(before_answer(self.prompt.messages)) :]
        return 2 * max(len(self.turns), 1) + bool(said and said[-1]["role"] != "assistant")

    def with_fields(self, **changes: Any) -> "Trajectory":
        """Return a copy with these fields replaced, at a tenth of the cost of `dataclasses.replace`."""
        assert changes.keys() <= vars(self).keys()
        copy = object.__new__(Trajectory)
        vars(copy).update(vars(self), **changes)
        return copy


def as_if_sampled(prompt: Prompt, response: Ints) -> Trajectory:
    """Make a trajectory of given tokens, as if the model had sampled them, for a scorer to read."""
    log_probs, versions = np.zeros(len(response), np.float32), np.zeros(len(response), np.int32)
    return Trajectory(prompt, 0, 0, response, np.ones(len(response), bool), log_probs, versions, "stop")


def by_group(trajectories: Iterable[Trajectory]) -> list[list[Trajectory]]:
    """Split trajectories into their groups, in order of group number."""
    groups = defaultdict(list)
    for trajectory in trajectories:
        groups[trajectory.group].append(trajectory)
    return [groups[number] for number in sorted(groups)]
