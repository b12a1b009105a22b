"""The learning-rate schedule. It is a function of the step, so it has no state to lose."""

import math

from megarl.config.schema import OptimizerConfig


def learning_rate(config: OptimizerConfig, step: int, total_steps: int) -> float:
    """Return the learning rate for every update of `step`, which counts from 1."""
    warmup = config.warmup_steps or int(config.warmup_share * total_steps)
    if step <= warmup:
        return config.lr * step / warmup
    progress = (step - 1 - warmup) / (total_steps - warmup)
    remaining = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return config.min_lr + (config.lr - config.min_lr) * remaining[config.decay]
