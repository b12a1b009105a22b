"""Rewards for trajectories: the scorer's as each one ends, then the reward model's for all of them at once."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from megarl.cluster.workers import together
from megarl.errors import RunError
from megarl.hybrid_engine.startup import Parts
from megarl.rewards.model import RewardModel
from megarl.rewards.pool import RewardPool
from megarl.trainer.preflight import Job
from megarl.trainer.stopping import to_the_end
from megarl.trajectory import Trajectory


class Scoring:
    def __init__(self, job: Job, pool: RewardPool, parts: Parts, notice: Callable[[str], None]) -> None:
        self._config, self._decode = job.recipe.reward, job.tokenizer.decode
        self._pool, self._hybrid, self._notice = pool, parts.hybrid_engine, notice
        self._model = RewardModel(parts.others["reward"], job.reward_tokenizer) if job.reward_tokenizer else None

    async def scored(self, episodes: Sequence[Callable[[], Awaitable[Trajectory]]]) -> list[Trajectory]:
        """Runs the episodes concurrently. A trajectory whose scoring fails gets no reward."""
        failures = _Failures(len(episodes))

        async def run(episode: Callable[[], Awaitable[Trajectory]]) -> Trajectory:
            return await self._by_rule(await episode(), failures)

        batch: list[Trajectory] = await together(map(run, episodes))
        if self._model is not None:
            scores = await to_the_end(self._by_model(self._model, batch))  # it has to give the devices back
            batch = [self._with_model_score(*pair, failures) for pair in zip(batch, scores, strict=True)]
        if failures.count:
            self._notice(f"Scoring failed for {failures.count} of {len(batch)} answers. The first: {failures.first}")
        return batch

    async def _by_model(self, model: RewardModel, batch: list[Trajectory]) -> list[float | None]:
        async with self._hybrid.lend(model.learner):
            return await model.scores(batch, [self._decode(trajectory.response) for trajectory in batch])

    async def _by_rule(self, trajectory: Trajectory, failures: "_Failures") -> Trajectory:
        if not self._config.scorer_weight:
            return replace(trajectory, reward=0.0)
        score = await self._pool.score(trajectory.prompt, self._decode(trajectory.response))
        if score.value is None:
            failures.add(score.failure)
        return replace(trajectory, reward=score.value, reward_metrics=score.metrics, answer=score.answer)

    def _with_model_score(self, trajectory: Trajectory, score: float | None, failures: "_Failures") -> Trajectory:
        if trajectory.reward is None:
            return trajectory
        if score is None:
            failures.add("it is too long for the reward model or its micro-batch, or its score is not finite")
            return replace(trajectory, reward=None)
        parts = {"model": score} | ({"rule": trajectory.reward} if self._config.scorer_weight else {})
        reward = self._config.scorer_weight * trajectory.reward + self._config.model_weight * score
        return replace(trajectory, reward=reward, reward_metrics=trajectory.reward_metrics | parts)


class _Failures:
    def __init__(self, total: int) -> None:
        self._total, self.count, self.first = total, 0, ""

    def add(self, reason: str) -> None:
        self.count, self.first = self.count + 1, self.first or reason
        if 2 * self.count > self._total:
            raise RunError(f"scoring failed for over half of {self._total} answers. The first: {self.first}")
