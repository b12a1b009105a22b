"""Each algorithm as the parts in which it differs from the defaults of `AlgorithmConfig`, which are GRPO's."""

from typing import Any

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
