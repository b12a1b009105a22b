"""Generating and scoring trajectories, for training and for validation."""

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from megarl.agents.single_turn import Episode
from megarl.cluster.workers import cancel_all
from megarl.data.stream import PromptStream
from megarl.rollout.requests import Request
from megarl.trainer.checkpoints.manifest import RunState
from megarl.trainer.logs.metrics import Metrics, batch_metrics, staleness_metrics, validation_metrics
from megarl.trainer.logs.rollouts import save_rollouts
from megarl.trainer.logs.run_folder import RunFolder, open_run_folder
from megarl.trainer.loops.scoring import RuleScoring, Scoring, open_rule_scoring
from megarl.trainer.preflight.job import Job
from megarl.trainer.progress import Progress
from megarl.trainer.run import Batch
from megarl.trainer.session import TRAINING_SEEDS, VALIDATION_SEEDS, AsyncSession, open_session
from megarl.trajectory import Prompt, Trajectory, by_group

_GREEDY_SAMPLE = 1 << 30  # the number of a group's greedy answer, which is a baseline and is not trained on
_PROBE_TOKENS = 8


class Experience:
    """Draws a job's prompts, has the session generate answers, scores them, and logs them as samples."""

    def __init__(
        self, job: Job, session: AsyncSession, scorers: RuleScoring, folder: RunFolder, progress: Progress
    ) -> None:
        self._job, self._session, self._folder, self._progress = job, session, folder, progress
        self._scoring = Scoring(job, scorers, session.workers, progress.notice)
        if job.recipe.run.max_staleness and not job.actor.frozen:
            session.workers.hybrid_engine.probe = _probe_request(job)

    async def batches(self, after: RunState | None = None) -> AsyncGenerator[Batch[Trajectory], None]:
        """Yield each step's batch. Ask for one when the step before has synced its weights, and close this when done.

        Asking for step N's batch starts generating that of step N + `run.max_staleness`. So the bound on staleness
        holds with no answer dropped, and which prompts a step trains on does not depend on how long they take.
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
                stream.mark_consumed(trajectory.group for trajectory in sampled)
                metrics = self._metrics(step, chosen, sampled, time.perf_counter() - started)
                self._log(step, chosen)  # before training, so that a step that crashes leaves its input behind
                yield Batch(step, chosen, started, stream.drawn, sorted(stream.untrained), stream.state(), metrics)
        finally:
            await cancel_all(ahead)

    async def validate(self, step: int) -> Metrics:
        """Generate and score every row of `data.val`, log the answers under `step`, and return the metrics."""
        if not self._job.val:
            return {}
        settings = self._job.recipe.rollout.val
        prompts, samples = dict(enumerate(self._job.val)), range(settings.samples_per_prompt)
        trajectories = await self._run(self._episodes(prompts, samples, settings.temperature, VALIDATION_SEEDS))
        self._folder.log_samples("val", step, trajectories)
        return validation_metrics(trajectories, settings.samples_per_prompt)

    def _metrics(self, step: int, chosen: list[Trajectory], sampled: list[Trajectory], seconds: float) -> Metrics:
        prompts = len({trajectory.group for trajectory in sampled})
        metrics = batch_metrics(sampled) | {"training/prompts_drawn": prompts, "timing_s/gen": seconds}
        if self._job.recipe.run.max_staleness:
            metrics |= staleness_metrics(chosen, step - 1)
        return metrics

    def _log(self, step: int, trajectories: list[Trajectory]) -> None:
        self._folder.log_samples("train", step, trajectories)
        if self._job.recipe.run.save_rollouts:
            save_rollouts(self._folder.path / "rollouts", step, trajectories)

    async def _sample_step(self, stream: PromptStream[Prompt]) -> tuple[list[Trajectory], list[Trajectory]]:
        """Return the trajectories that a step trains on, and all that were sampled for it.

        Under dynamic sampling, prompts are drawn until enough groups have unequal rewards or the rounds run out.
        Any places left then go to groups with equal rewards.
        """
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
        """Generate and score a group for each prompt. ReMax also gets a greedy answer's reward as the baseline."""
        rollout = self._job.recipe.rollout
        episodes = self._episodes(prompts, range(rollout.samples_per_prompt), rollout.temperature, TRAINING_SEEDS)
        if self._job.recipe.algorithm.advantage != "remax":
            return await self._run(episodes)
        attempts = await self._run(episodes + self._episodes(prompts, [_GREEDY_SAMPLE], 0.0, TRAINING_SEEDS))
        greedy = {attempt.group: attempt.reward for attempt in attempts[len(episodes) :]}
        # Without its baseline an answer cannot be judged, so it fails along with the greedy one.
        return [
            replace(t, greedy_reward=greedy[t.group], reward=None if greedy[t.group] is None else t.reward)
            for t in attempts[: len(episodes)]
        ]

    def _episodes(
        self, prompts: Mapping[int, Prompt], samples: Sequence[int], temperature: float, purpose: int
    ) -> list[Episode]:
        trained, seed = purpose == TRAINING_SEEDS and temperature > 0, (self._job.recipe.run.seed, purpose)
        sampling = self._job.actor.sampling
        sampling = replace(sampling, temperature=temperature, routes=sampling.routes and trained)
        return [Episode(prompt, group, i, sampling, seed) for group, prompt in prompts.items() for i in samples]

    async def _run(self, episodes: list[Episode]) -> list[Trajectory]:
        return await self._scoring.scored([partial(self._session.generate, episode) for episode in episodes])


@contextlib.asynccontextmanager
async def open_experience(
    job: Job, progress: Progress, heading: str
) -> AsyncIterator[tuple[RunFolder, AsyncSession, Experience]]:
    """Start a job's scorers and workers from `model.path`, for a loop that neither resumes nor saves checkpoints."""
    async with open_rule_scoring(job, progress.notice) as scorers:
        with open_run_folder(job.recipe, job.tokenizer, progress.notice) as folder:
            progress.notice(heading)
            progress.phase("starting workers")
            async with open_session(job.session, progress.notice) as session:
                folder.continue_from(0)
                yield folder, session, Experience(job, session, scorers, folder, progress)


def _probe_request(job: Job) -> Request:
    """Build the short request that each engine replica answers right after a sync, to show its weights are right."""
    shortest, sampling = min(job.train.probe_prompts, key=lambda prompt: len(prompt.tokens)), job.actor.sampling
    brief = replace(sampling, max_tokens=min(sampling.max_tokens, _PROBE_TOKENS), stop_tokens=())
    return Request(shortest.tokens, brief, job.recipe.run.seed, group=0)


def _has_unequal_rewards(group: list[Trajectory]) -> bool:
    return len({member.reward for member in group} - {None}) > 1
