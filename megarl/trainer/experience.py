"""Generated and scored trajectories, for training and for validation."""

import math
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from megarl.agents.single_turn import Episode, single_turn
from megarl.data.stream import PromptStream
from megarl.rollout.router import Router
from megarl.trainer.course import Batch
from megarl.trainer.preflight import Job
from megarl.trainer.progress import Progress
from megarl.trainer.scoring import Scoring
from megarl.trajectory import Prompt, Trajectory, by_group

_TRAINING, _VALIDATION = 0, 1  # keep the two's seeds apart
_GREEDY_SAMPLE = 1 << 30  # the number of a group's greedy answer, which is a baseline and is not trained on


class Experience:
    def __init__(self, job: Job, router: Router, scoring: Scoring, progress: Progress) -> None:
        self._job, self._router, self._scoring, self._progress = job, router, scoring, progress
        self._stream = PromptStream(job.train, job.recipe.run.seed, job.recipe.data.shuffle)

    async def batches(self, after_step: int = 0, prompts_drawn: int = 0) -> AsyncIterator[Batch]:
        """Each batch is generated when it is asked for, so it comes from the newest weights."""
        self._stream.drawn = prompts_drawn
        for step in range(after_step + 1, self._job.steps + 1):
            self._progress.phase("generating")
            started = time.perf_counter()
            chosen, sampled = await self._sample_step()
            yield Batch(step, chosen, sampled, self._stream.drawn, started, time.perf_counter())

    async def validation(self) -> list[Trajectory]:
        """Every row of `data.val`, once."""
        settings = self._job.recipe.rollout.val
        prompts, samples = dict(enumerate(self._job.val)), range(settings.samples_per_prompt)
        return await self._run(self._episodes(prompts, samples, settings.temperature, _VALIDATION))

    async def _sample_step(self) -> tuple[list[Trajectory], list[Trajectory]]:
        """Draw until enough groups have unequal rewards or the rounds run out, and fill up with the others."""
        wanted = count = self._job.recipe.run.prompts_per_step
        sampled: list[Trajectory] = []
        for _ in range(self._job.recipe.algorithm.max_sampling_rounds):
            sampled += await self._sample_groups(self._stream.draw(count))
            groups = by_group(sampled)
            if (useful := sum(map(_has_unequal_rewards, groups))) >= wanted:
                break
            count = min(math.ceil((wanted - useful) * len(groups) / useful), wanted) if useful else wanted
        chosen = {group[0].group for group in sorted(groups, key=_has_unequal_rewards, reverse=True)[:wanted]}
        return [trajectory for trajectory in sampled if trajectory.group in chosen], sampled

    async def _sample_groups(self, prompts: Mapping[int, Prompt]) -> list[Trajectory]:
        rollout = self._job.recipe.rollout
        episodes = self._episodes(prompts, range(rollout.samples_per_prompt), rollout.temperature, _TRAINING)
        if self._job.recipe.algorithm.advantage != "remax":
            return await self._run(episodes)
        attempts = await self._run(episodes + self._episodes(prompts, [_GREEDY_SAMPLE], 0.0, _TRAINING))
        greedy = {attempt.group: attempt.reward for attempt in attempts[len(episodes) :]}
        # Without its baseline an answer cannot be judged, so it fails along with the greedy one.
        return [
            replace(t, greedy_reward=greedy[t.group], reward=None if greedy[t.group] is None else t.reward)
            for t in attempts[: len(episodes)]
        ]

    def _episodes(
        self, prompts: Mapping[int, Prompt], samples: Sequence[int], temperature: float, purpose: int
    ) -> list[Episode]:
        sampling, seed = (
            replace(self._job.actor.sampling, temperature=temperature),
            (self._job.recipe.run.seed, purpose),
        )
        return [Episode(prompt, group, i, sampling, seed) for group, prompt in prompts.items() for i in samples]

    async def _run(self, episodes: list[Episode]) -> list[Trajectory]:
        return await self._scoring.scored([partial(single_turn, episode, self._router) for episode in episodes])


def _has_unequal_rewards(group: list[Trajectory]) -> bool:
    return len({member.reward for member in group} - {None}) > 1
