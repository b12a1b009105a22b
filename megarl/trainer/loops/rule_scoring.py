"""The parts of a reward that need no device: the reward functions, on one node or on all, and a remote judge."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial

from megarl.cluster.workers import Cluster
from megarl.config.schema import Recipe
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError
from megarl.rewards.judge import RemoteJudge
from megarl.rewards.outages import OutageRetrier
from megarl.rewards.pool import RewardPool, Scored
from megarl.rewards.result import Score
from megarl.rewards.spread import ScorersSpec, SpreadScorers
from megarl.rewards.transcripts import with_transcript
from megarl.trainer.preflight.job import Job
from megarl.trajectory import Prompt, Trajectory, Turn, as_if_sampled

_TRIAL_SOURCES, _TRIAL_REPEATS = 8, 5


class RuleScoring:
    """Scores trajectories with the reward functions and any remote judge, and waits out their outages."""

    def __init__(self, recipe: Recipe, tokenizer: Tokenizer, pool: RewardPool, judge: RemoteJudge | None) -> None:
        self._recipe, self._tokenizer, self._pool, self._judge = recipe, tokenizer, pool, judge
        self.scorer_retrier, self.judge_retrier = OutageRetrier("The scorer"), OutageRetrier("The judge")
        self._trials: list[Scored] = []  # the trial answers that got a score on this machine
        self._spread: SpreadScorers | None = None

    async def score(self, trajectory: Trajectory) -> Score:
        """Return the weighted sum of the functions of one answer and the remote judge, or the first failure."""
        score, judge = Score(0.0, {}), self._recipe.reward.judge
        if self._pool.needs.answers:
            score = await self.scorer_retrier.score(partial(self._by_functions, trajectory))
        if self._judge is not None and judge is not None and score.value is not None:
            asking = partial(self._judge.score, with_transcript(trajectory, self._tokenizer))
            score = score.plus("judge", judge.weight, await self.judge_retrier.score(asking))
        return score

    @property
    def scores_groups(self) -> bool:
        """Whether some reward function takes a whole group, so that `score_group` has a part in the reward."""
        return self._pool.needs.groups

    async def score_group(self, group: Sequence[Trajectory]) -> list[Score]:
        """Return each answer's weighted sum of the functions that take a whole group. One that raises fails all."""
        score = await self.scorer_retrier.score(partial(self._by_functions, tuple(group)))
        return list(score.members) or [score] * len(group)

    async def try_out(self, prompts: Sequence[Prompt], notice: Callable[[str], None]) -> None:
        """Test the scorers on one row from each of up to `_TRIAL_SOURCES` data sources, answered with its ground truth.

        Raises InputError if a scorer raises. Any other failure is a warning.
        """
        firsts = {prompt.data_source: prompt for prompt in reversed(prompts)}
        for source, prompt in sorted(firsts.items())[:_TRIAL_SOURCES]:
            truth = "" if prompt.ground_truth is None else f"{prompt.ground_truth}"[:200].strip()
            answer = self._as_answer(prompt, truth or "0")
            score, trial = await self._score_alone(answer), f"on a trial answer to a row of data_source {source}"
            if score.raised:
                raise InputError(f"scoring failed {trial}: {score.failure}")
            if score.value is None:
                notice(f"Warning: scoring failed {trial}: {score.failure}")
            else:
                self._trials.append(answer)
                if self.scores_groups:
                    self._trials.append(self._as_group(answer))
        self._pool.fit_to_memory()

    async def score_text(self, prompt: Prompt, answer: str) -> Score:
        """Score the text `answer` as if the model had generated it in one turn."""
        return await self._score_alone(self._as_answer(prompt, answer))

    async def _score_alone(self, answer: Trajectory) -> Score:
        """Score an answer that has no group. A function of a group gets one that consists of copies of it."""
        score = await self.score(answer)
        if self.scores_groups and score.value is not None:
            score = score.joined((await self.score_group(self._as_group(answer)))[0])
        return score

    def _as_group(self, answer: Trajectory) -> tuple[Trajectory, ...]:
        return tuple(answer.with_fields(sample=number) for number in range(self._recipe.rollout.samples_per_prompt))

    @contextlib.asynccontextmanager
    async def spread_over(self, cluster: Cluster, notice: Callable[[str], None]) -> AsyncIterator[None]:
        """Run the reward functions on all of the cluster's nodes for the block, if it has several."""
        recipe, config = self._recipe, self._recipe.cluster
        if config.nodes == 1 or not (recipe.reward.spread and (self._pool.needs.answers or self.scores_groups)):
            yield
            return
        trials = {trial: await self._steady_score(trial) for trial in self._trials}
        spec = ScorersSpec(recipe.reward, recipe.sandbox, self._tokenizer, trials)
        spread = SpreadScorers(spec, cluster, config.devices_by_node, self._pool, notice)
        try:
            await spread.start()
            self._spread = spread
            yield
        finally:
            self._spread = None
            await spread.close()

    async def _steady_score(self, trajectory: Scored) -> float | None:
        """Score a trial answer several times on the driver's node. Return the score, or None if it varies."""
        values = {(await self._by_functions(trajectory)).of_first_answer.value for _ in range(_TRIAL_REPEATS)}
        return values.pop() if len(values) == 1 else None

    def _by_functions(self, trajectory: Scored) -> Awaitable[Score]:
        if self._spread is not None:
            return self._spread.score_tokens(trajectory)
        return self._pool.score_tokens(trajectory, self._tokenizer)

    def _as_answer(self, prompt: Prompt, text: str) -> Trajectory:
        tokens = self._tokenizer.encode(text)
        return replace(as_if_sampled(prompt, tokens), turns=(Turn(len(tokens), 0.0),) if prompt.loop else ())


@contextlib.asynccontextmanager
async def running_scorers(recipe: Recipe, tokenizer: Tokenizer) -> AsyncIterator[RuleScoring]:
    """Run the reward functions' processes, and the client of any remote judge, for the block."""
    config = recipe.reward
    pool = RewardPool(config, recipe.sandbox)
    judge = RemoteJudge(config.judge) if config.judge and config.judge.url else None
    async with pool.running(), judge.running() if judge else contextlib.nullcontext():
        yield RuleScoring(recipe, tokenizer, pool, judge)


@contextlib.asynccontextmanager
async def open_rule_scoring(job: Job, notice: Callable[[str], None]) -> AsyncIterator[RuleScoring]:
    """Start the scorers, test them on a few of the job's rows, and yield them.

    Only after that test do they wait out an outage, so a scorer or judge that is unreachable at the start shows up at
    once.
    """
    async with running_scorers(job.recipe, job.tokenizer) as rules:
        await rules.try_out(job.scored_prompts, notice)
        for retrier in (rules.scorer_retrier, rules.judge_retrier):
            retrier.allow(job.recipe.reward.outage_wait_s, notice)
        yield rules
