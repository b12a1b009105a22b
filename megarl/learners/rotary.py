"""The frequencies of rotary position embeddings.

transformers' `ROPE_INIT_FUNCTIONS` take its config classes, which the Megatron back end never builds, and round scaled
frequencies differently, which would change results.
"""

import math

import torch
from torch import Tensor

from megarl.models.rope import LinearScaling, Llama3Scaling, Rope


def rotary_frequencies(rope: Rope) -> Tensor:
    """Return the angle that each rotated pair turns by from one position to the next, [width / 2], in fp32.

    Scaling divides the low frequencies by its factor, keeps the high ones, and blends those between.
    """
    width, scaling = rope.width, rope.scaling
    plain: Tensor = 1.0 / rope.theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
    if scaling is None:
        return plain
    if isinstance(scaling, LinearScaling):
        return plain / scaling.factor
    if isinstance(scaling, Llama3Scaling):
        turns = scaling.original_max_position_embeddings * plain / math.tau
        slowed = (scaling.high_freq_factor - turns) / (scaling.high_freq_factor - scaling.low_freq_factor)
    else:
        first, last = (
            width / 2 * math.log(scaling.original_max_position_embeddings / (beta * math.tau), rope.theta)
            for beta in (scaling.beta_fast, scaling.beta_slow)
        )
        first, last = (math.floor(first), math.ceil(last)) if scaling.truncate else (first, last)
        first, last = max(first, 0), min(last, width - 1)
        slowed = (torch.arange(len(plain)) - first) / ((last - first) or 1e-3)
    return torch.lerp(plain, plain / scaling.factor, slowed.clamp(0, 1))
