"""One append-only sequence of an episode, and joining an episode's sequences into its trajectory."""

import functools
import itertools
from dataclasses import dataclass, field, replace

import numpy as np

from megarl.agents.records import Message
from megarl.agents.single_turn import Episode
from megarl.data.tokenizer import Tools
from megarl.rollout.requests import Completion
from megarl.trajectory import Finish, Ints, Messages, Routes, Trajectory, Turn


@dataclass
class RecordedTurn:
    """A turn, with what the model read before it."""

    number: int  # among the episode's turns
    read: Ints  # the opening, or what has happened since the turn before
    completion: Completion
    message: Message
    reward: float = 0.0


@dataclass
class History:
    messages: Messages
    tools: Tools
    errors_as_text: bool = False  # a call that cannot be read stays content, as a server would return it
    exchanges: list[RecordedTurn] = field(default_factory=list)
    seen: int = 0  # messages after these are tokenised only if the model speaks again
    busy: bool = False

    def tokens(self) -> Ints:
        parts = (part for own in self.exchanges for part in (own.read, own.completion.tokens))
        return np.concatenate([np.empty(0, np.int32), *parts])

    def routes(self) -> Routes:
        """Each input keeps the experts that it had when the engine first read it."""
        return functools.reduce(Routes.followed_by, (own.completion.routes for own in self.exchanges), Routes())


def join(episode: Episode, histories: list[History], finish: Finish) -> Trajectory:
    """The history that spoke last goes last. The first one's opening becomes the prompt."""
    spoken = sorted((own for own in histories if own.exchanges), key=lambda own: own.exchanges[-1].number)
    exchanges = [exchange for history in spoken for exchange in history.exchanges]
    completions = [exchange.completion for exchange in exchanges]
    opening = exchanges[0].read if exchanges else episode.prompt.tokens
    sequences = [history.tokens() for history in spoken]
    lengths = [length for own in exchanges for length in (len(own.read), len(own.completion.tokens))]
    ends = itertools.accumulate(len(completion.tokens) for completion in completions)
    same = np.array_equal(opening, episode.prompt.tokens)
    return Trajectory(
        prompt=episode.prompt if same else replace(episode.prompt, tokens=opening),
        group=episode.group,
        sample=episode.sample,
        response=np.concatenate([np.empty(0, np.int32), *sequences])[len(opening) :],
        sampled=np.repeat(np.arange(len(lengths)) % 2 == 1, np.array(lengths, int))[len(opening) :],
        engine_log_probs=np.concatenate([np.empty(0, np.float32), *(own.log_probs for own in completions)]),
        versions=np.concatenate([np.empty(0, np.int32), *(own.versions for own in completions)]),
        finish=finish,
        routes=tuple(history.routes() for history in spoken) if episode.sampling.routes else (),
        turns=tuple(Turn(end, exchange.reward) for end, exchange in zip(ends, exchanges, strict=True)),
        messages=[message for history in spoken for message in history.messages],
        restarts=tuple(end - len(opening) for end in itertools.accumulate(map(len, sequences[:-1]))),
    )
