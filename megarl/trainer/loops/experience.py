"""Generated and scored trajectories, for training and for validation."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from megarl.agents.episodes import RunEpisode
from megarl.agents.single_turn import Episode
from megarl.cluster.workers import cancel_all
from megarl.data.stream import PromptStream
from megarl.trainer.checkpoints.manifest import RunState
from megarl.trainer.loops.interface import Batch
from megarl.trainer.loops.scoring import Scoring
from megarl.trainer.preflight.job import Job
from megarl.trainer.progress import Progress
from megarl.trajectory import Prompt, Trajectory, by_group

_TRAINING, _VALIDATION = 0, 1  # keep the two's seeds apart
_GREEDY_SAMPLE = 1 << 30  # the number of a group's greedy answer, which is a baseline and is not trained on


class Experience:
    def __init__(self, job: Job, run_episode: RunEpisode, scoring: Scoring, progress: Progress) -> None:
        self._job, self._run_episode, self._scoring, self._progress = job, run_episode, scoring, progress

    async def batches(self, after: RunState | None = None) -> AsyncGenerator[Batch, None]:
        """Ask for each batch once the one before is trained and published, and close this when done.

        Asking for step N's starts generating step N + `run.max_staleness`'s. So the bound holds with no answer dropped,
        and which prompts a step trains on does not depend on how long they take.
        """
        recipe, after, steps = self._job.recipe, after or RunState(), self._job.steps
        stream = self._job.new_stream()
        stream.resume(after.prompts_drawn, after.untrained, after.stream)
        ahead: deque[asyncio.Task[tuple[list[Trajectory], list[Trajectory]]]] = deque()
        try:
            for step in range(after.step + 1, steps + 1):
                self._progress.phase("generating")
                started = time.perf_counter()
                while len(ahead) <= min(recipe.run.max_staleness, steps - step):
                    ahead.append(asyncio.create_task(self._sample_step(stream)))
                chosen, sampled = await ahead.popleft()
                stream.observe(sampled)
                stream.use_up(trajectory.group for trajectory in sampled)
                position = stream.drawn, sorted(stream.untrained)
                yield Batch(step, chosen, sampled, *position, started, time.perf_counter(), stream.state())
        finally:
            await cancel_all(ahead)

    async def validation(self) -> list[Trajectory]:
        """Every row of `data.val`, once."""
        settings = self._job.recipe.rollout.val
        prompts, samples = dict(enumerate(self._job.val)), range(settings.samples_per_prompt)
        return await self._run(self._episodes(prompts, samples, settings.temperature, _VALIDATION))

    async def _sample_step(self, stream: PromptStream[Prompt]) -> tuple[list[Trajectory], list[Trajectory]]:
        """Draw until enough groups have unequal rewards or the rounds run out, and fill up with the others."""
        wanted = count = self._job.recipe.run.prompts_per_step
        sampled: list[Trajectory] = []
        for _ in range(self._job.recipe.algorithm.max_sampling_rounds):
            sampled += await self._sample_groups(stream.draw(count))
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
        trained, seed = purpose == _TRAINING and temperature > 0, (self._job.recipe.run.seed, purpose)
        sampling = self._job.actor.sampling
        sampling = replace(sampling, temperature=temperature, routes=sampling.routes and trained)
        return [Episode(prompt, group, i, sampling, seed) for group, prompt in prompts.items() for i in samples]

    async def _run(self, episodes: list[Episode]) -> list[Trajectory]:
        return await self._scoring.scored([partial(self._run_episode, episode) for episode in episodes])


def _has_unequal_rewards(group: list[Trajectory]) -> bool:
    return len({member.reward for member in group} - {None}) > 1
