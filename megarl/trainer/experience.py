"""Generated and scored trajectories, for training and for validation."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, replace

from megarl.agents.single_turn import Episode, single_turn
from megarl.data.stream import PromptStream
from megarl.errors import RunError
from megarl.rewards.pool import RewardPool
from megarl.rollout.router import Router
from megarl.trainer.preflight import Job
from megarl.trajectory import Prompt, Sampling, Trajectory

_TRAINING, _VALIDATION = 0, 1  # keep the two's seeds apart


@dataclass(frozen=True)
class Batch:
    step: int
    trajectories: list[Trajectory]
    started: float  # by time.perf_counter
    generated: float


class Experience:
    def __init__(self, job: Job, router: Router, rewards: RewardPool, notice: Callable[[str], None]) -> None:
        self._job, self._router, self._rewards, self._notice = job, router, rewards, notice
        self._stream = PromptStream(job.train, job.recipe.run.seed, job.recipe.data.shuffle)

    async def __aiter__(self) -> AsyncIterator[Batch]:
        """Each batch is generated when it is asked for, so it comes from the newest weights."""
        job = self._job
        for step in range(1, job.steps + 1):
            started, prompts = time.perf_counter(), self._stream.draw(job.recipe.run.prompts_per_step)
            trajectories = await self._attempt(
                prompts, job.recipe.rollout.samples_per_prompt, job.actor.sampling, _TRAINING
            )
            yield Batch(step, trajectories, started, time.perf_counter())

    async def validation(self) -> list[Trajectory]:
        """Every row of `data.val`, once."""
        settings = self._job.recipe.rollout.val
        sampling = replace(self._job.actor.sampling, temperature=settings.temperature)
        return await self._attempt(dict(enumerate(self._job.val)), settings.samples_per_prompt, sampling, _VALIDATION)

    async def _attempt(
        self, prompts: Mapping[int, Prompt], samples: int, sampling: Sampling, purpose: int
    ) -> list[Trajectory]:
        seed = (self._job.recipe.run.seed, purpose)
        episodes = [
            Episode(prompt, group, i, sampling, seed) for group, prompt in prompts.items() for i in range(samples)
        ]
        failures: list[str] = []

        async def run(episode: Episode) -> Trajectory:
            trajectory = await single_turn(episode, self._router)
            score = await self._rewards.score(episode.prompt, self._job.tokenizer.decode(trajectory.response))
            if score.value is None:
                failures.append(score.failure)
                if 2 * len(failures) > len(episodes):
                    raise RunError(f"scoring failed for over half of {len(episodes)} answers. The first: {failures[0]}")
            return replace(trajectory, reward=score.value, reward_metrics=score.metrics)

        try:
            async with asyncio.TaskGroup() as running:
                tasks = [running.create_task(run(episode)) for episode in episodes]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        if failures:
            self._notice(f"Scoring failed for {len(failures)} of {len(episodes)} answers. The first: {failures[0]}")
        return [task.result() for task in tasks]
