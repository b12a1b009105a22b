"""What happens while the learners hold the devices."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from megarl.algorithms.algorithm import Algorithm
from megarl.algorithms.objectives import ValueObjective
from megarl.cluster.workers import together
from megarl.config.schema import Recipe
from megarl.hybrid_engine.engine import turn
from megarl.learners.group import LearnerGroup
from megarl.learners.schedule import learning_rate
from megarl.trainer.checkpoints.manifest import RunState
from megarl.trainer.logs.metrics import Metrics
from megarl.trajectory import Floats, Trajectory

R = TypeVar("R")
_VERL_NAMES = {  # for its dashboards. They depend on where the KL enters
    "loss": {"actor/kl": "actor/kl_loss"},
    "reward": {"actor/kl": "actor/reward_kl_penalty", "actor/kl_coef": "actor/reward_kl_penalty_coeff"},
}


class Learning:
    def __init__(self, recipe: Recipe, steps: int, actor: LearnerGroup, others: Mapping[str, LearnerGroup]) -> None:
        self._recipe, self._steps = recipe, steps
        self._actor, self._critic, self._reference = actor, others.get("critic"), others.get("reference")
        if recipe.algorithm.kl_coef and self._reference is None:
            self._reference = actor  # without its adapter
        self.algorithm = Algorithm(recipe.algorithm, recipe.rollout.max_response_tokens, recipe.actor.aux_loss_coef > 0)
        self.trained = [actor, *([self._critic] if self._critic else [])]

    async def step(self, step: int, batch: Sequence[Trajectory], state: RunState) -> tuple[Metrics, RunState]:
        if state.kl_coef is not None:
            self.algorithm.kl_coef = state.kl_coef
        metrics: Metrics = {}
        scored = await self._annotate([trajectory for trajectory in batch if trajectory.reward is not None], metrics)
        scored = self.algorithm.with_advantages(scored)
        trainers = ((self._critic, self._train_critic), (self._actor, self._train_actor))
        for learned in await _by_pool((role, partial(train, step, scored)) for role, train in trainers if role):
            metrics |= learned
        if self._reference is not None:
            metrics["actor/kl_coef"] = self.algorithm.kl_coef
            verl_names = _VERL_NAMES[self._recipe.algorithm.kl_in]
            metrics |= {theirs: metrics[ours] for ours, theirs in verl_names.items() if ours in metrics}
            if "actor/kl" in metrics:
                self.algorithm.adapt_kl_coef(metrics["actor/kl"], len(scored))
        return metrics, state.model_copy(update={"kl_coef": self.algorithm.kl_coef})

    async def _annotate(self, batch: list[Trajectory], metrics: Metrics) -> list[Trajectory]:
        """Reference log-probs, values and old log-probs, each only if the algorithm needs them first."""
        found: dict[str, list[Floats]] = {}

        async def compute(role: LearnerGroup, field: str, timing: str) -> None:
            started = time.perf_counter()
            async with contextlib.nullcontext() if role is self._actor else turn(role, "weights"):
                found[field] = await role.outputs(batch, adapted=role is not self._actor)
            metrics[f"timing_s/{timing}"] = time.perf_counter() - started

        wanted = ((self._reference, "reference_log_probs", "ref"), (self._critic, "values", "values"))
        await _by_pool((role, partial(compute, role, field, timing)) for role, field, timing in wanted if role)
        batch = [replace(t, **{field: own[i] for field, own in found.items()}) for i, t in enumerate(batch)]  # type: ignore[arg-type]
        if self.algorithm.kl_in_reward:
            batch = await self._actor.with_old_log_probs(batch)
            if len(kl := np.concatenate([np.empty(0), *map(self.algorithm.token_kl, batch)])):
                metrics["actor/kl"] = float(kl.mean())
        return batch

    async def _train_critic(self, step: int, batch: list[Trajectory]) -> Metrics:
        config, run = self._recipe.critic, self._recipe.run
        if self._critic is None or config is None:
            return {}
        updates = self.algorithm.weighted(batch, run.updates_per_step)
        lr = learning_rate(config.optimizer, step, self._steps)
        async with turn(self._critic, "weights", "optimizer"):
            return await self._critic.train(updates, ValueObjective(config.value_clip), lr, run.passes_per_step)

    async def _train_actor(self, step: int, batch: list[Trajectory]) -> Metrics:
        """Its schedule begins when the critic's warm-up ends."""
        recipe = self._recipe
        waited = recipe.critic.warmup_steps if recipe.critic else 0
        if step <= waited:
            return {}
        updates = self.algorithm.updates(batch, recipe.run.updates_per_step)
        lr = learning_rate(recipe.actor.optimizer, step - waited, self._steps - waited)
        return await self._actor.train(updates, self.algorithm.objective, lr, recipe.run.passes_per_step)


async def _by_pool(jobs: Iterable[tuple[LearnerGroup, Callable[[], Awaitable[R]]]]) -> list[R]:
    """Models that share devices work in turn, in this order, and the others at the same time."""
    pools: dict[int, list[Callable[[], Awaitable[R]]]] = {}
    for role, work in jobs:
        pools.setdefault(id(role.world), []).append(work)

    async def in_turn(works: list[Callable[[], Awaitable[R]]]) -> list[R]:
        return [await work() for work in works]

    return [result for results in await together(map(in_turn, pools.values())) for result in results]
