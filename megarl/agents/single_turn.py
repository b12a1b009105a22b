"""The simplest episode: one answer to one prompt."""

from dataclasses import dataclass

import numpy as np

from megarl.rollout.requests import Request
from megarl.rollout.router import Router
from megarl.trajectory import Prompt, Sampling, Trajectory


@dataclass(frozen=True)
class Episode:
    prompt: Prompt
    group: int
    sample: int
    sampling: Sampling
    seed: tuple[int, ...]  # shared by the episodes of a run's training, or of its validation

    def request_seed(self, turn: int) -> int:
        """The same wherever and whenever the request runs, and different for any other."""
        sequence = np.random.SeedSequence(self.seed, spawn_key=(self.group, self.sample, turn))
        return int(sequence.generate_state(1, np.uint64)[0]) >> 1  # engines take signed seeds


async def single_turn(episode: Episode, router: Router) -> Trajectory:
    request = Request(episode.prompt.tokens, episode.sampling, episode.request_seed(turn=0), episode.group)
    completion = await router.generate(request)
    return Trajectory(
        prompt=episode.prompt,
        group=episode.group,
        sample=episode.sample,
        response=completion.tokens,
        sampled=np.ones(len(completion.tokens), bool),
        engine_log_probs=completion.log_probs,
        versions=completion.versions,
        finish=completion.finish,
        routes=(completion.routes,) if episode.sampling.routes else (),
    )
