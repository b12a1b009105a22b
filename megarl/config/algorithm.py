"""The recipe's `algorithm` section: a preset, any part of which can be overridden."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from megarl.config.fields import (
    AboveOne,
    Count,
    NonNegative,
    Positive,
    Section,
    Text,
    Tokens,
    UpToOne,
)

# Each preset lists only the keys in which it differs from the defaults below, which are GRPO's.
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {"scale_by_std": False, "loss_aggregation": "constant"},
    "dapo": {"clip_high": 0.28, "max_sampling_rounds": 8, "overlong_penalty": 1.0},
    "gspo": {"loss": "gspo", "clip_low": 3e-4, "clip_high": 4e-4, "loss_aggregation": "sequence"},
    "cispo": {"loss": "cispo", "clip_low": 1.0, "clip_high": 4.0},
    "rloo": {"advantage": "rloo", "kl_in": "reward"},
    "remax": {"advantage": "remax", "kl_in": "reward"},
    "reinforce_pp": {"advantage": "returns", "whiten_advantages": True, "kl_in": "reward"},
    "reinforce_pp_baseline": {"scale_by_std": False, "whiten_advantages": True, "kl_in": "reward"},
    "ppo": {"advantage": "gae", "whiten_advantages": True, "kl_in": "reward"},
}


BUILT_IN = {"advantage": ("grpo", "rloo", "remax", "returns", "gae"), "loss": ("ppo", "gspo", "cispo")}


class AlgorithmConfig(Section):
    """The recipe's `algorithm` section: the advantage, the loss, the KL term and the off-policy correction."""

    name: Text = Field(
        "grpo",
        description="The [preset](algorithms.md#presets), which sets the defaults of the other `algorithm` keys.",
    )
    advantage: Text = Field(
        "grpo", description="The advantage estimator: `grpo`, `rloo`, `remax`, `returns`, `gae`, or `FILE.py:NAME`."
    )
    scale_by_std: bool = Field(True, description="Divide a group's centred rewards by their standard deviation.")
    gamma: UpToOne = Field(1.0, description="The discount factor from one sampled token to the next.")
    gae_lambda: UpToOne = Field(1.0, description="GAE's lambda.")
    whiten_advantages: bool = Field(False, description="Normalise advantages over all of a step's sampled tokens.")
    loss: Text = Field("ppo", description="The policy loss: `ppo`, `gspo`, `cispo`, or `FILE.py:NAME`.")
    clip_low: UpToOne = Field(0.2, description="The probability ratio is clipped below at 1 minus this.")
    clip_high: NonNegative = Field(0.2, description="The probability ratio is clipped above at 1 plus this.")
    dual_clip: AboveOne | None = Field(
        None, description="For dual-clip PPO, the upper limit on the ratio where the advantage is negative."
    )
    loss_aggregation: Literal["token", "sequence", "constant"] = Field(
        "token",
        description="How the tokens' losses are [averaged](algorithms.md#losses): `token`, `sequence` or `constant`.",
    )
    entropy_coef: NonNegative = Field(0.0, description="The weight of the entropy bonus.")
    kl_coef: NonNegative = Field(
        0.0, description="The weight of the KL to the reference model. With 0, no reference model is loaded."
    )
    kl_in: Literal["loss", "reward"] = Field(
        "loss", description="Whether the KL term is added to the `loss`, or subtracted from the `reward`."
    )
    kl_estimator: Literal["auto", "k1", "k2", "k3"] = Field(
        "auto", description="The KL estimator: `k1`, `k2` or `k3`. `auto` is k3 in the loss, and k1 in the reward."
    )
    kl_target: Positive | None = Field(
        None, description="If set, `kl_coef` adapts so that the KL per token approaches this value."
    )
    kl_horizon_samples: Count = Field(
        10_000, description="The horizon of the adaptive KL coefficient, in samples. A larger value adapts more slowly."
    )
    correction: Literal["none", "truncate", "mask"] = Field(
        "none",
        description="Importance sampling for the gap between engine and trainer: `none`, `truncate` or `mask`. With "
        "`run.max_staleness` above 0, the default is `truncate`.",
    )
    correction_level: Literal["token", "sequence"] = Field(
        "token", description="Whether an importance weight is computed for each `token`, or for each `sequence`."
    )
    correction_limit: AboveOne = Field(
        2.0, description="The threshold at which importance weights are truncated or masked."
    )
    routing_replay: bool = Field(
        False, description="Make the actor use the experts that the engine chose for each token."
    )
    max_sampling_rounds: Count = Field(
        1,
        description="Above 1, dynamic sampling replaces groups whose rewards are all equal with new prompts. A step "
        "draws at most this many times `run.prompts_per_step`.",
    )
    overlong_penalty: NonNegative = Field(
        0.0,
        description="The penalty for an answer that reaches the length limit. It rises linearly from 0 over "
        "`overlong_tokens`.",
    )
    overlong_tokens: Tokens | None = Field(
        None,
        description="How many tokens before the length limit the overlong penalty begins. null: a fifth of the limit.",
    )

    @model_validator(mode="before")
    @classmethod
    def _from_preset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        name = str(given.get("name", "grpo"))
        if name not in PRESETS:
            raise ValueError(f"there is no preset `{name}`; use one of {', '.join(PRESETS)}")
        return PRESETS[name] | given

    @model_validator(mode="after")
    def _every_part_applies(self) -> Self:
        """Refuse an unknown advantage or loss, k1 in the loss, and a changed key that would have no effect."""
        for key, names in BUILT_IN.items():
            if getattr(self, key) not in names and ".py:" not in getattr(self, key):
                raise ValueError(f"{key}={getattr(self, key)} must be one of {', '.join(names)}, or FILE.py:NAME")
        if self.kl_in == "loss" and self.kl_estimator == "k1":
            raise ValueError("k1's gradient is zero on average, so it does nothing in the loss; use k2 or k3")
        for key, (applies, condition) in self._conditions().items():
            default = PRESETS[self.name].get(key, type(self).model_fields[key].default)
            if not applies and getattr(self, key) != default:
                raise ValueError(f"{key} has no effect unless {condition}")
        return self

    def _conditions(self) -> dict[str, tuple[bool, str]]:
        """Return, for each key that is not always read, whether it applies, and the condition in words."""
        custom = self.advantage not in BUILT_IN["advantage"]  # a user's advantage function may read any advantage key
        return {
            "scale_by_std": (custom or self.advantage == "grpo", "advantage is grpo"),
            "gamma": (custom or self.advantage in ("returns", "remax", "gae"), "advantage is returns, remax or gae"),
            "gae_lambda": (custom or self.advantage == "gae", "advantage is gae"),
            "dual_clip": (self.loss != "cispo", "loss is ppo or gspo"),
            **dict.fromkeys(("kl_in", "kl_estimator", "kl_target"), (self.kl_coef > 0, "kl_coef is above 0")),
            "overlong_tokens": (self.overlong_penalty > 0, "overlong_penalty is above 0"),
            "kl_horizon_samples": (self.kl_target is not None, "kl_target is set"),
            **dict.fromkeys(("correction_level", "correction_limit"), (self.correction != "none", "correction is set")),
        }

    @property
    def needs_critic(self) -> bool:
        return self.advantage == "gae" or (self.name == "ppo" and self.advantage not in BUILT_IN["advantage"])

    @property
    def compares_within_groups(self) -> bool:
        """Whether the algorithm compares the responses to one prompt, and so needs more than one of them."""
        return self.advantage in ("grpo", "rloo") or self.max_sampling_rounds > 1

    @property
    def estimator(self) -> str:
        """The KL estimator, with `auto` resolved: k3 in the loss, and k1 in the reward."""
        return {"loss": "k3", "reward": "k1"}[self.kl_in] if self.kl_estimator == "auto" else self.kl_estimator
