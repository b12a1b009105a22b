"""What a learner minimises: losses put together, with the numbers to report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megarl.algorithms.kl import estimate_kl
from megarl.algorithms.losses import POLICY_LOSSES, Tokens, correction_weights, value_loss
from megarl.config.algorithm import AlgorithmConfig
from megarl.config.plugins import load_function
from megarl.errors import RunError
from megarl.trajectory import Trajectory


class TokenTerms(NamedTuple):
    """Each tensor is [sampled]."""

    loss: Tensor
    parts: dict[str, Tensor]  # reported with the loss's weights
    means: dict[str, Tensor]  # reported as means over tokens
    maxima: dict[str, Tensor]


class Objective(Protocol):
    @property
    def fields(self) -> tuple[str, ...]:
        """The per-token attributes of a trajectory that it needs. One that is not set arrives as NaN."""

    def __call__(self, outputs: tuple[Tensor, ...], fields: Mapping[str, Tensor], sequence: Tensor) -> TokenTerms:
        """`outputs` are the head's, and `sequence` numbers each token's trajectory."""


@dataclass(frozen=True)
class PolicyObjective:
    config: AlgorithmConfig
    kl_coef: float = 0.0  # of the KL in the loss
    fields = ("advantages", "old_log_probs", "engine_log_probs", "reference_log_probs")

    @property
    def vanishes_without_advantage(self) -> bool:
        return self.config.loss in POLICY_LOSSES and not self.config.entropy_coef and not self.kl_coef

    def __call__(self, outputs: tuple[Tensor, ...], fields: Mapping[str, Tensor], sequence: Tensor) -> TokenTerms:
        log_probs, entropy = outputs
        # None are recorded while the weights are still those that sampled.
        old = torch.where(fields["old_log_probs"].isnan(), log_probs.detach(), fields["old_log_probs"])
        tokens, engine = Tokens(log_probs, entropy, old, fields["advantages"], sequence), fields["engine_log_probs"]
        policy, means = self._policy_loss(tokens)
        if self.config.correction != "none":
            means["training/correction_weight_mean"] = weights = correction_weights(tokens, engine, self.config)
            policy = policy * weights
        loss = policy - self.config.entropy_coef * entropy if self.config.entropy_coef else policy
        if self.kl_coef:
            means["actor/kl"] = estimate_kl(log_probs, fields["reference_log_probs"], self.config.estimator)
            loss = loss + self.kl_coef * means["actor/kl"]
        gaps = {
            "training/rollout_probs_diff": (engine.exp() - old.exp()).abs(),
            "training/rollout_log_probs_diff": (engine - old).abs(),
        }
        means |= {"actor/ppo_kl": old - log_probs, "actor/entropy": entropy}
        means |= {f"{name}_mean": gap for name, gap in gaps.items()}
        return TokenTerms(loss, {"actor/pg_loss": policy}, means, {f"{name}_max": gap for name, gap in gaps.items()})

    def _policy_loss(self, tokens: Tokens) -> tuple[Tensor, dict[str, Tensor]]:
        name = self.config.loss
        result = (POLICY_LOSSES.get(name) or load_function("algorithm.loss", name))(tokens, self.config)
        loss, means = (result[0], {"actor/pg_clipfrac": result[1]}) if isinstance(result, tuple) else (result, {})
        if not isinstance(loss, Tensor) or loss.shape != tokens.log_probs.shape:
            raise RunError(f"algorithm.loss={name} must return one term for each token, and leave the sum to megarl")
        return loss, means


@dataclass(frozen=True)
class ValueObjective:
    clip: float | None
    fields = ("values", "returns")

    def __call__(self, outputs: tuple[Tensor, ...], fields: Mapping[str, Tensor], sequence: Tensor) -> TokenTerms:
        (values,) = outputs
        loss, clipped = value_loss(values, fields["values"], fields["returns"], self.clip)
        return TokenTerms(
            loss, {"critic/vf_loss": loss}, {"critic/vf_clipfrac": clipped, "critic/vpred_mean": values}, {}
        )


class LikelihoodObjective:
    """Supervised training: the negative log-likelihood of the tokens marked as sampled."""

    fields = ()

    def __call__(self, outputs: tuple[Tensor, ...], fields: Mapping[str, Tensor], sequence: Tensor) -> TokenTerms:
        return TokenTerms(-outputs[0], {"train/loss": -outputs[0]}, {}, {})


def with_equal_token_weights(update: Sequence[Trajectory]) -> list[Trajectory]:
    """Makes an update's loss the mean over its sampled tokens."""
    tokens = sum(trajectory.sampled_count for trajectory in update)
    return [replace(trajectory, token_weight=1 / tokens) for trajectory in update if trajectory.sampled_count]
