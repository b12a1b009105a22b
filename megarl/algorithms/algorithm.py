"""An algorithm: from a step's scored trajectories to the weighted ones that each update trains on."""

from collections.abc import Sequence

import numpy as np
import torch

from megarl.algorithms.advantages import ESTIMATORS, Attempt, Doubles, Estimator, overlong_penalty, whitened
from megarl.algorithms.kl import estimate_kl, next_kl_coef
from megarl.algorithms.objectives import PolicyObjective
from megarl.config.algorithm import AlgorithmConfig
from megarl.config.plugins import load_function
from megarl.errors import RunError
from megarl.trajectory import Trajectory, by_group

MIN_TRAINED = 4  # so that the trainer is compared with the engine even when no answer has an advantage


class Algorithm:
    def __init__(self, config: AlgorithmConfig, max_response_tokens: int, aux_loss: bool = False) -> None:
        self.config, self.max_response_tokens, self._aux_loss = config, max_response_tokens, aux_loss
        self.kl_coef = config.kl_coef  # its only state
        name = config.advantage
        self._estimator: Estimator = ESTIMATORS.get(name) or load_function("algorithm.advantage", name)

    @property
    def kl_in_reward(self) -> bool:
        return self.kl_coef > 0 and self.config.kl_in == "reward"

    @property
    def objective(self) -> PolicyObjective:
        return PolicyObjective(self.config, 0.0 if self.kl_in_reward else self.kl_coef)

    def adapt_kl_coef(self, kl: float, samples: int) -> None:
        self.kl_coef = next_kl_coef(self.config, self.kl_coef, kl, samples)

    def token_kl(self, trajectory: Trajectory) -> Doubles:
        """From the old policy to the reference, [sampled]."""
        old, reference = (torch.tensor(x).double() for x in (trajectory.old_log_probs, trajectory.reference_log_probs))
        return estimate_kl(old, reference, self.config.estimator).numpy()

    def with_advantages(self, batch: Sequence[Trajectory]) -> list[Trajectory]:
        """A trajectory whose scoring failed gets none, and takes no part in any baseline."""
        found: dict[Trajectory, Doubles] = {}
        for group in by_group(trajectory for trajectory in batch if trajectory.reward is not None):
            found.update(zip(group, self._estimate(group), strict=True))
        returns = {t: (own + t.values).astype(np.float32) for t, own in found.items() if t.values is not None}
        if self.config.whiten_advantages:
            found = dict(zip(found, whitened(list(found.values())), strict=True))
        return [
            t.with_fields(advantages=found[t].astype(np.float32), returns=returns.get(t)) if t in found else t
            for t in batch
        ]

    def weighted(self, batch: Sequence[Trajectory], count: int) -> list[list[Trajectory]]:
        """The trajectories of each of `count` updates: whole groups, with their weights in the loss."""
        groups = by_group(batch)
        shares = (groups[len(groups) * i // count : len(groups) * (i + 1) // count] for i in range(count))
        return [self._weighted([trajectory for group in share for trajectory in group]) for share in shares]

    def updates(self, batch: Sequence[Trajectory], count: int) -> list[list[Trajectory]]:
        """What the actor must compute of those."""
        return [self._worth_computing(update) for update in self.weighted(batch, count)]

    def _estimate(self, group: list[Trajectory]) -> list[Doubles]:
        estimates = self._estimator([self._attempt(member) for member in group], self.config)
        try:
            pairs = zip(group, estimates, strict=True)
            return [np.broadcast_to(np.asarray_chkfinite(own, np.float64), t.sampled_count) for t, own in pairs]
        except (TypeError, ValueError) as error:
            raise RunError(
                f"algorithm.advantage={self.config.advantage} must return a finite number, or one for each sampled "
                f"token, for each attempt: {error}"
            ) from None

    def _attempt(self, trajectory: Trajectory) -> Attempt:
        assert trajectory.reward is not None
        longest = max(len(own.response) for own in trajectory.segments())
        excess = overlong_penalty(longest, self.max_response_tokens, self.config.overlong_tokens)
        final = trajectory.reward - self.config.overlong_penalty * excess
        rewards = -self.kl_coef * self.token_kl(trajectory) if self.kl_in_reward else np.zeros(trajectory.sampled_count)
        total = final + float(rewards.sum())
        for turn in trajectory.turns:
            rewards[turn.end - 1] += turn.reward
        rewards[-1:] += final - sum(turn.reward for turn in trajectory.turns)
        return Attempt(trajectory, rewards, total)

    def _weighted(self, update: list[Trajectory]) -> list[Trajectory]:
        """The one place where the loss is normalised. Its counts are the whole update's, however that is split."""
        trained = [t for t in update if t.advantages is not None and t.sampled_count]
        tokens = sum(t.sampled_count for t in trained)

        def denominator(trajectory: Trajectory) -> int:
            match self.config.loss_aggregation:
                case "token":
                    return tokens
                case "sequence":
                    return len(trained) * trajectory.sampled_count
                case "constant":
                    return len(trained) * self.max_response_tokens

        return [trajectory.with_fields(token_weight=1 / denominator(trajectory)) for trajectory in trained]

    def _worth_computing(self, update: list[Trajectory]) -> list[Trajectory]:
        if self._aux_loss or not self.objective.vanishes_without_advantage:
            return update
        useful: list[Trajectory] = []
        idle: list[Trajectory] = []
        for trajectory in update:
            (useful if trajectory.advantages is not None and trajectory.advantages.any() else idle).append(trajectory)
        return useful + idle[: max(MIN_TRAINED - len(useful), 0)]
