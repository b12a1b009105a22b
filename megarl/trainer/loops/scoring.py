"""Computing the rewards of trajectories.

Scorers and a remote judge score each trajectory as it ends. A reward model and a served judge need the devices, and so
score many at once, afterwards.
"""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from megarl.agents.records import Message
from megarl.cluster.workers import together
from megarl.config.reward import RewardConfig
from megarl.config.roles import REWARD_MODEL
from megarl.config.schema import Recipe
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError, RunError
from megarl.hybrid_engine.startup import Workers
from megarl.rewards.judge import RemoteJudge, ServedJudge
from megarl.rewards.model import RewardModel
from megarl.rewards.outages import OutageRetrier
from megarl.rewards.pool import RewardPool
from megarl.rewards.result import Score
from megarl.trainer.preflight.job import Job
from megarl.trainer.stopping import to_the_end
from megarl.trajectory import Prompt, Trajectory, Turn, as_if_sampled, before_answer, prefill_of

_TRIAL_SOURCES = 8
_MAX_BAD_BATCHES = 3  # one lost tool process fails many episodes at once, and a run should outlive that


@dataclass(frozen=True)
class RuleScoring:
    """The parts of the reward that need no device: the reward functions and a remote judge."""

    config: RewardConfig
    tokenizer: Tokenizer
    pool: RewardPool
    judge: RemoteJudge | None
    scorer_retrier: OutageRetrier = field(default_factory=lambda: OutageRetrier("The scorer"))
    judge_retrier: OutageRetrier = field(default_factory=lambda: OutageRetrier("The judge"))

    async def score(self, trajectory: Trajectory) -> Score:
        """Return the weighted sum of the reward functions' and the remote judge's scores, or the first failure."""
        config, solution = self.config, self.tokenizer.decode(trajectory.response)
        trajectory, score = with_transcript(trajectory, self.tokenizer), Score(0.0, {})
        if config.scorer_weight or config.terms:
            score = await self.scorer_retrier.score(partial(self.pool.score, trajectory.prompt, solution, trajectory))
        if self.judge is not None and config.judge is not None and score.value is not None:
            verdict = await self.judge_retrier.score(partial(self.judge.score, trajectory))
            score = _plus(score, "judge", config.judge.weight, verdict)
        return score

    async def try_out(self, prompts: Sequence[Prompt], notice: Callable[[str], None]) -> None:
        """Test the scorers on one row from each of up to `_TRIAL_SOURCES` data sources, answered with its ground truth.

        Raises InputError if a scorer raises. Any other failure is a warning.
        """
        firsts = {prompt.data_source: prompt for prompt in reversed(prompts)}
        for source, prompt in sorted(firsts.items())[:_TRIAL_SOURCES]:
            truth = "" if prompt.ground_truth is None else f"{prompt.ground_truth}"[:200].strip()
            score = await self.score_text(prompt, truth or "0")
            trial = f"on a trial answer to a row of data_source {source}"
            if score.raised:
                raise InputError(f"scoring failed {trial}: {score.failure}")
            if score.value is None:
                notice(f"Warning: scoring failed {trial}: {score.failure}")

    async def score_text(self, prompt: Prompt, answer: str) -> Score:
        """Score the text `answer` as if the model had generated it in one turn."""
        tokens = self.tokenizer.encode(answer)
        turns = (Turn(len(tokens), 0.0),) if prompt.loop else ()
        return await self.score(replace(as_if_sampled(prompt, tokens), turns=turns))


@contextlib.asynccontextmanager
async def running_scorers(recipe: Recipe, tokenizer: Tokenizer) -> AsyncIterator[RuleScoring]:
    """Run the reward functions' processes, and the client of any remote judge, for the block."""
    config = recipe.reward
    pool = RewardPool(config, recipe.sandbox)
    judge = RemoteJudge(config.judge) if config.judge and config.judge.url else None
    async with pool.running(), judge.running() if judge else contextlib.nullcontext():
        yield RuleScoring(config, tokenizer, pool, judge)


@contextlib.asynccontextmanager
async def open_rule_scoring(job: Job, notice: Callable[[str], None]) -> AsyncIterator[RuleScoring]:
    """Start the scorers, test them on a few of the job's rows, and yield them.

    Only after that test do they wait out an outage, so a scorer or judge that is unreachable at the start shows up at
    once.
    """
    async with running_scorers(job.recipe, job.tokenizer) as rules:
        await rules.try_out(job.probe_prompts, notice)
        for retrier in (rules.scorer_retrier, rules.judge_retrier):
            retrier.allow(job.recipe.reward.outage_wait_s, notice)
        yield rules


class Scoring:
    """Computes whole rewards: those of `RuleScoring`, of the turns, and of any reward model and served judge."""

    def __init__(self, job: Job, rules: RuleScoring, workers: Workers, notice: Callable[[str], None]) -> None:
        config = job.recipe.reward
        self._config, self._tokenizer, self._rules, self._notice = config, job.tokenizer, rules, notice
        self._bad_batches = 0  # consecutive batches over `reward.max_failure_rate`
        self._hybrid, self._judge_engine = workers.hybrid_engine, workers.judge.hybrid_engine if workers.judge else None
        self._on_devices: list[tuple[str, float, Callable[[list[Trajectory]], Awaitable[list[Score]]]]] = []
        if job.reward_tokenizer is not None:
            model = RewardModel(workers.others[REWARD_MODEL], job.reward_tokenizer)
            self._on_devices.append(("model", config.model_weight, partial(self._by_model, model)))
        if job.judge is not None and workers.judge is not None and config.judge is not None:
            spec = job.judge
            judge = ServedJudge(
                config.judge, workers.judge.router, spec.tokenizer, spec.sampling, spec.max_prompt_tokens
            )
            self._on_devices.append(("judge", config.judge.weight, partial(self._by_judge, judge)))

    @property
    def needs_devices(self) -> bool:
        """Whether a reward model or a served judge has a part in the reward, which `on_devices` adds."""
        return bool(self._on_devices)

    async def scored(self, episodes: Sequence[Callable[[], Awaitable[Trajectory]]]) -> list[Trajectory]:
        """Run the episodes concurrently, and return their trajectories, scored. One that fails gets no reward."""
        failures = self.new_batch(len(episodes))

        async def run(episode: Callable[[], Awaitable[Trajectory]]) -> Trajectory:
            return failures.noted(await self.by_rules(await episode()))

        batch = await self.on_devices(await together(map(run, episodes)), failures)
        self.end_batch(failures)
        return batch

    async def by_rules(self, trajectory: Trajectory) -> Trajectory:
        """Give a trajectory the parts of its reward that need no device."""
        if trajectory.failure:
            return trajectory
        return self._with_turns(_with_score(trajectory, await self._rules.score(trajectory)))

    async def on_devices(self, trajectories: Sequence[Trajectory], failures: "Failures") -> list[Trajectory]:
        """Add the scores of any reward model and served judge to those of `by_rules`."""
        batch = list(trajectories)
        for name, weight, score_all in self._on_devices:
            good = {i: with_transcript(t, self._tokenizer) for i, t in enumerate(batch) if t.reward is not None}
            scores = await to_the_end(score_all(list(good.values())))  # never cancelled: it must free the devices
            for (index, t), score in zip(good.items(), scores, strict=True):
                total = _plus(Score(t.reward, t.reward_metrics, answer=t.answer), name, weight, score)
                batch[index] = failures.noted(_with_score(batch[index], total))
        return batch

    def new_batch(self, episodes: int) -> "Failures":
        """Return the count of a batch's failures, to be given to `end_batch`."""
        return Failures(episodes, self._config.max_failure_rate)

    def end_batch(self, failures: "Failures") -> None:
        """Report a batch's failures.

        Those that another episode's tool caused raise RunError only if `_MAX_BAD_BATCHES` batches in a row are over
        `reward.max_failure_rate`.
        """
        rate = self._config.max_failure_rate
        self._bad_batches = self._bad_batches + 1 if failures.count > rate * failures.total else 0
        if self._bad_batches >= _MAX_BAD_BATCHES:
            raise RunError(
                f"over reward.max_failure_rate={rate:g} of the episodes have failed in "
                f"{_MAX_BAD_BATCHES} batches in a row. The first of the last: {failures.first}"
            )
        if failures.count:
            self._notice(
                f"Scoring failed for {failures.count} of {failures.total} answers. The first: {failures.first}"
            )

    async def _by_model(self, model: RewardModel, batch: list[Trajectory]) -> list[Score]:
        async with self._hybrid.swap_in(model.learner):
            values = await model.scores(batch)
        failure = "it is too long for the reward model or its micro-batch, or its score is not finite"
        return [Score(value, {}, failure if value is None else "") for value in values]

    async def _by_judge(self, judge: ServedJudge, batch: list[Trajectory]) -> list[Score]:
        assert self._judge_engine is not None
        async with self._hybrid.swap_in_engines(self._judge_engine):
            return await judge.scores(batch)

    def _with_turns(self, trajectory: Trajectory) -> Trajectory:
        """Add the turns' rewards, from tools and interactions, to the reward, weighted by `reward.turn_weight`."""
        if trajectory.reward is None or not trajectory.turns:
            return trajectory
        weight, earned = self._config.turn_weight, sum(turn.reward for turn in trajectory.turns)
        return replace(
            trajectory,
            reward=trajectory.reward + weight * earned,
            reward_metrics=trajectory.reward_metrics | {"turn_reward": earned},
            turns=tuple(Turn(turn.end, weight * turn.reward) for turn in trajectory.turns),
        )


def with_transcript(trajectory: Trajectory, tokenizer: Tokenizer) -> Trajectory:
    """Return the trajectory with its `messages` filled in. A single-turn one has none until they are needed.

    The assistant's message includes any start of the answer that the prompt prefilled.
    """
    if trajectory.messages:
        return trajectory
    prompt = trajectory.prompt
    turn = tokenizer.turn_text(prompt.tokens, trajectory.response, prefill_of(prompt.messages))
    said, thought = tokenizer.answer_and_reasoning(turn)
    return replace(trajectory, messages=[*before_answer(prompt.messages), Message(said, reasoning=thought).as_dict()])


def _plus(score: Score, name: str, weight: float, part: Score) -> Score:
    """Add `weight` times `part` to `score`, and record it as the metric `name`. If either failed, return `part`."""
    if score.value is None or part.value is None:
        return part
    return score._replace(value=score.value + weight * part.value, metrics=score.metrics | {name: part.value})


def _with_score(trajectory: Trajectory, score: Score) -> Trajectory:
    scored = {"reward": score.value, "reward_metrics": score.metrics, "answer": score.answer, "failure": score.failure}
    return replace(trajectory, **scored, blameless=False)  # type: ignore[arg-type]


class Failures:
    """Counts the trajectories of one batch that got no reward."""

    def __init__(self, total: int, max_rate: float) -> None:
        self.total = total  # it rises if more episodes end in a step
        self._max_rate, self._blamed = max_rate, list[str]()
        self.count, self.first = 0, ""

    def noted(self, trajectory: Trajectory) -> Trajectory:
        """Count a trajectory if it has no reward, and return it. Raises RunError once too many are not `blameless`."""
        if trajectory.reward is None:
            self.count, self.first = self.count + 1, self.first or trajectory.failure
            if not trajectory.blameless:
                self._blamed.append(trajectory.failure)
            if len(self._blamed) > self._max_rate * self.total:
                raise RunError(
                    f"scoring failed for over reward.max_failure_rate={self._max_rate:g} of {self.total} answers. "
                    f"The first: {self._blamed[0]}"
                )
        return trajectory
