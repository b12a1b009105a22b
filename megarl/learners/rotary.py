"""Rotary position embeddings: their frequencies, and the factors that come with stretching them."""

import math

import torch
from torch import Tensor

from megarl.models.architecture import Architecture, Llama3Scaling, YarnScaling


def rotary_frequencies(model: Architecture) -> Tensor:
    """[rotated / 2], in fp32. Scaling slows the slow ones by its factor, keeps the fast ones, and blends the rest."""
    width, scaling = model.latent.rope_dim if model.latent else model.head_dim, model.rope_scaling
    plain: Tensor = 1.0 / model.rope_theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
    if scaling is None:
        return plain
    if isinstance(scaling, Llama3Scaling):
        turns = scaling.original_max_position_embeddings * plain / math.tau
        slowed = (scaling.high_freq_factor - turns) / (scaling.high_freq_factor - scaling.low_freq_factor)
    else:
        first, last = (
            width / 2 * math.log(scaling.original_max_position_embeddings / (beta * math.tau), model.rope_theta)
            for beta in (scaling.beta_fast, scaling.beta_slow)
        )
        first, last = (math.floor(first), math.ceil(last)) if scaling.truncate else (first, last)
        first, last = max(first, 0), min(last, width - 1)
        slowed = (torch.arange(len(plain)) - first) / ((last - first) or 1e-3)
    return torch.lerp(plain, plain / scaling.factor, slowed.clamp(0, 1))


def attention_scales(model: Architecture) -> tuple[float, float]:
    """What the rotated parts of queries and keys are multiplied with, and then the scores."""
    scale, yarn = 1 / math.sqrt(model.head_dim), model.rope_scaling
    if not isinstance(yarn, YarnScaling):
        return 1.0, scale
    return (yarn.amplitude, scale * yarn.sharpness) if model.latent else (1.0, scale * yarn.amplitude**2)
