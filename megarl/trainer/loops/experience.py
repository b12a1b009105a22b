"""Generating and scoring trajectories, for training and for validation."""

import contextlib
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial

from megarl.agents.single_turn import Episode
from megarl.cluster.workers import cancel_all
from megarl.data.stream import PromptStream
from megarl.rollout.requests import Request
from megarl.trainer.checkpoints.manifest import RunState
from megarl.trainer.logs.metrics import Metrics, batch_metrics, staleness_metrics, tail_seconds, validation_metrics
from megarl.trainer.logs.reward_parts import variance_shares
from megarl.trainer.logs.rollouts import save_rollouts
from megarl.trainer.logs.run_folder import RunFolder, open_run_folder
from megarl.trainer.loops.distillation import teacher_metrics
from megarl.trainer.loops.groups import GREEDY_SAMPLE, Group, Groups
from megarl.trainer.loops.rule_scoring import RuleScoring, open_rule_scoring
from megarl.trainer.loops.scoring import Scoring
from megarl.trainer.loops.selection import FirstDrawn, Selection, first_finished
from megarl.trainer.preflight.job import Job
from megarl.trainer.progress import Progress
from megarl.trainer.run import Batch, EarlyPart
from megarl.trainer.session import TRAINING_SEEDS, VALIDATION_SEEDS, AsyncSession, open_session
from megarl.trainer.stopping import to_the_end
from megarl.trajectory import Prompt, Trajectory

_PROBE_TOKENS = 8

Early = Callable[[EarlyPart], Awaitable[None]]


class Experience:
    """Draws a job's prompts, has the session generate answers, scores them, and logs them as samples."""

    def __init__(
        self, job: Job, session: AsyncSession, scorers: RuleScoring, folder: RunFolder, progress: Progress
    ) -> None:
        self._job, self._session, self._folder, self._progress = job, session, folder, progress
        self._scores_training = job.recipe.algorithm.trains_on_reward
        self._scoring = self._val_scoring = Scoring(job, scorers, session.workers, progress.notice)
        if not self._scores_training:
            self._scoring = Scoring(job, None, session.workers, progress.notice)
        if job.recipe.run.max_staleness and not job.actor.frozen:
            session.workers.hybrid_engine.probe = _probe_request(job)
            session.workers.hybrid_engine.carries_over = job.recipe.rollout.extra_prompts > 0

    async def batches(
        self, after: RunState | None = None, early: Early | None = None
    ) -> AsyncGenerator[Batch[Trajectory], None]:
        """Yield each step's batch. Ask for one when the step before has synced its weights, and close this when done.

        If the trainer would otherwise be idle, `early` is given parts of a batch while the rest is being generated.
        """
        after, stream = after or RunState(), self._job.new_stream()
        stream.resume(after.prompts_drawn, after.untrained, after.stream)
        steps = range(after.step + 1, self._job.steps + 1)
        carrying = self._job.recipe.rollout.extra_prompts > 0
        selections = self._carrying_over(stream, steps) if carrying else self._running_ahead(stream, steps, early)
        async with contextlib.aclosing(selections):
            for step in steps:
                self._progress.phase("generating")
                started = time.perf_counter()
                selection = await anext(selections)
                chosen, sampled = _trajectories(selection.chosen), _trajectories(selection.sampled)
                stream.observe(sampled if self._scores_training else _unscored(sampled))
                stream.mark_consumed(group.number for group in selection.sampled)
                metrics = self._metrics(step, chosen, sampled) | _timings(selection, started)
                self._log(step, chosen)  # before the update, so that a step that crashes leaves its input behind
                yield Batch(step, chosen, started, stream.drawn, sorted(stream.untrained), stream.state(), metrics)

    async def validate(self, step: int) -> Metrics:
        """Generate and score every row of `data.val`, log the answers under `step`, and return the metrics."""
        job, recipe = self._job, self._job.recipe
        if not job.val:
            return {}
        seed, count = (recipe.run.seed, VALIDATION_SEEDS), recipe.rollout.val.samples_per_prompt
        settings = job.val_sampling, seed, job.engine.max_sequence_tokens
        groups = [
            [partial(self._session.generate, Episode(prompt, row, i, *settings)) for i in range(count)]
            for row, prompt in enumerate(job.val)
        ]
        answers = await self._val_scoring.scored(groups)
        has_rewards = self._scores_training or recipe.reward.scores_answers or any(answer.reward for answer in answers)
        self._folder.log_samples("val", step, answers if has_rewards else _unscored(answers))
        metrics = validation_metrics(answers, count) if has_rewards else {}
        if recipe.algorithm.distill_coef:  # never cancelled, since it must give the devices back
            metrics |= await to_the_end(teacher_metrics(self._session, answers, count))
        return metrics

    async def _running_ahead(
        self, stream: PromptStream[Prompt], steps: range, early: Early | None
    ) -> AsyncGenerator[Selection, None]:
        """Yield each step's groups. Asking for step N's starts generating those of step N + `run.max_staleness`.

        So the bound on staleness holds with no answer dropped.
        """
        recipe, device = self._job.recipe, self._job.actor.device
        fixed_order, embedded = recipe.keeps_order_on(device), recipe.rollout.capabilities_on(device).embedded
        # An embedded engine's last bits depend on its batches, and a curriculum's choices on when it is asked.
        in_rounds = fixed_order and (embedded or bool(recipe.data.sampler or recipe.data.generator))
        # Scores from the actor's devices come only once all groups are generated.
        streams = (
            recipe.cluster.placement == "split" and not recipe.run.max_staleness and not self._scoring.needs_devices
        )
        ahead: deque[FirstDrawn] = deque()
        try:
            for step in steps:
                for later in range(step + len(ahead), min(step + recipe.run.max_staleness + 1, steps.stop)):
                    ahead.append(FirstDrawn(recipe, later, stream, self._new_groups(), in_rounds))
                if early and streams and step not in recipe.run.profile_steps:  # a trace has a whole update
                    async for groups in ahead[0].early(fixed_order):
                        await early(EarlyPart(step, _trajectories(groups), ahead[0].first_update))
                yield await ahead.popleft().task
        finally:
            await cancel_all([sampler.task for sampler in ahead])

    async def _carrying_over(self, stream: PromptStream[Prompt], steps: range) -> AsyncGenerator[Selection, None]:
        async with contextlib.aclosing(self._new_groups()) as groups:
            for step in steps:
                yield await first_finished(self._job.recipe, step, self._job.steps, stream, groups)

    def _new_groups(self) -> Groups:
        per_step = self._job.recipe.run.prompts_per_step * self._job.recipe.rollout.samples_per_prompt
        return Groups(self._training_episodes, self._session.generate, self._scoring, per_step)

    def _training_episodes(self, group: int, prompt: Prompt) -> list[Episode]:
        """Return a group's episodes. ReMax also gets a greedy one, last."""
        recipe, sampling = self._job.recipe, self._job.actor.sampling
        seed = recipe.run.seed, TRAINING_SEEDS
        episodes = [Episode(prompt, group, i, sampling, seed) for i in range(recipe.rollout.samples_per_prompt)]
        if recipe.algorithm.advantage == "remax":
            episodes.append(Episode(prompt, group, GREEDY_SAMPLE, sampling.greedy(), seed))
        return episodes

    def _metrics(self, step: int, chosen: list[Trajectory], sampled: list[Trajectory]) -> Metrics:
        prompts = len({trajectory.group for trajectory in sampled})
        metrics = batch_metrics(sampled, self._scores_training) | {"training/prompts_drawn": prompts}
        metrics |= variance_shares(sampled, self._job.recipe.reward)
        if self._job.recipe.run.max_staleness:
            metrics |= staleness_metrics(chosen, step - 1)
        return metrics

    def _log(self, step: int, trajectories: list[Trajectory]) -> None:
        self._folder.log_samples("train", step, trajectories if self._scores_training else _unscored(trajectories))
        recipe, images = self._job.recipe, self._job.tokenizer.images
        if recipe.run.save_rollouts:
            save_rollouts(self._folder.path / "rollouts", step, trajectories, self._scores_training, images)
        if images:  # no episode that began so many steps ago is still to be trained on
            images.reader.store.end_step(step, kept_steps=recipe.run.max_staleness + 3)


@contextlib.asynccontextmanager
async def open_experience(
    job: Job, progress: Progress, heading: str, begin: Callable[[RunFolder], None] = RunFolder.start_afresh
) -> AsyncIterator[tuple[RunFolder, AsyncSession, Experience]]:
    """Start a job's scorers and workers from `model.path`, for a loop that neither resumes nor saves checkpoints.

    `begin` makes the run folder ready for logging, once the workers are up.
    """
    async with open_rule_scoring(job, progress.notice) as scorers:
        with open_run_folder(job.recipe, job.tokenizer, progress.notice) as folder:
            progress.notice(heading)
            progress.phase("starting workers")
            async with (
                open_session(job.session, progress.notice) as session,
                scorers.spread_over(session.cluster, progress.notice),
            ):
                begin(folder)
                yield folder, session, Experience(job, session, scorers, folder, progress)


def _probe_request(job: Job) -> Request:
    """Build the short request that each engine replica answers right after a sync, to show its weights are right."""
    shortest, sampling = min(job.train.probe_prompts, key=lambda prompt: len(prompt.tokens)), job.actor.sampling
    brief = replace(sampling, max_tokens=min(sampling.max_tokens, _PROBE_TOKENS), stop_tokens=(), stop_strings=())
    return Request(shortest.tokens, brief, job.recipe.run.seed, group=0)


def _timings(selection: Selection, started: float) -> Metrics:
    """Return how long a step waited for its groups since `started`, and how much of that for the slowest answers."""
    ends = [end for group in selection.sampled for end in group.ends]
    return {"timing_s/gen": max(selection.finished - started, 0.0), "timing_s/gen_tail": tail_seconds(ends, started)}


def _unscored(trajectories: Sequence[Trajectory]) -> list[Trajectory]:
    """Take away the reward of 0 that marks an episode as fit for training in a run that scores nothing."""
    return [trajectory.with_fields(reward=None) for trajectory in trajectories]


def _trajectories(groups: Sequence[Group]) -> list[Trajectory]:
    return [member for group in sorted(groups, key=lambda group: group.number) for member in group.trajectories]
