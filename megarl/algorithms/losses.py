"""Losses, as one term for each sampled token. They never sum: the learner weights and sums in one place."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class TokenInputs(NamedTuple):
    """Each is [sampled]. Gradients flow through `log_probs` and `entropy`."""

    log_probs: Tensor
    entropy: Tensor
    old_log_probs: Tensor
    advantages: Tensor


class TokenTerms(NamedTuple):
    """Each tensor is [sampled]."""

    loss: Tensor
    parts: dict[str, Tensor]  # reported with the loss's weights
    statistics: dict[str, Tensor]  # reported as means over tokens


def clipped_policy_loss(log_ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """PPO's loss, and where its clip is active; both [sampled]."""
    ratio = log_ratio.clamp(-20, 20).exp()  # an overflow here would turn the gradient into NaN
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high)
    return torch.maximum(plain, clipped), clipped > plain


@dataclass(frozen=True)
class PolicyObjective:
    clip_low: float = 0.2
    clip_high: float = 0.2
    entropy_coef: float = 0.0

    @property
    def vanishes_without_advantage(self) -> bool:
        return self.entropy_coef == 0

    def __call__(self, tokens: TokenInputs) -> TokenTerms:
        log_ratio = tokens.log_probs - tokens.old_log_probs
        policy, clipped = clipped_policy_loss(log_ratio, tokens.advantages, self.clip_low, self.clip_high)
        return TokenTerms(
            loss=policy - self.entropy_coef * tokens.entropy if self.entropy_coef else policy,
            parts={"actor/pg_loss": policy},
            statistics={"actor/pg_clipfrac": clipped, "actor/ppo_kl": -log_ratio, "actor/entropy": tokens.entropy},
        )
