"""The settings of rotary position embeddings (RoPE). `learners/rotary.py` computes the frequencies from them."""

from dataclasses import dataclass


# Checkpoints store a hash of each scaling's fields, in order. Adding or moving one would stop runs from resuming.
@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3.1's way to extend the context. The fields have their names in `config.json`."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class YarnScaling:
    """YaRN's way to extend the context."""

    factor: float
    original_max_position_embeddings: int
    beta_fast: float
    beta_slow: float
    truncate: bool
    amplitude: float  # multiplies the rotated parts of queries and keys
    sharpness: float  # multiplies the attention scores


@dataclass(frozen=True)
class LinearScaling:
    """Position interpolation, as Gemma 3 uses it: every frequency is divided by the factor."""

    factor: float


@dataclass(frozen=True)
class Rope:
    """How one attention block rotates its queries and keys."""

    width: int  # how many of each head's elements are rotated
    theta: float = 10000.0
    scaling: Llama3Scaling | YarnScaling | LinearScaling | None = None

    @property
    def amplitude(self) -> float:
        """The factor by which the rotated parts of queries and keys are multiplied."""
        return self.scaling.amplitude if isinstance(self.scaling, YarnScaling) else 1.0

    @property
    def sharpness(self) -> float:
        """The factor by which the attention scores are multiplied."""
        return self.scaling.sharpness if isinstance(self.scaling, YarnScaling) else 1.0


NO_ROPE = Rope(width=0)  # for a layer without position embeddings (NoPE)
