"""What all blocks share on Megatron: the record of a micro-batch that reaches every layer, and the RMS norm."""

import functools
import importlib.util
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from megarl.learners.attention import PackedInputs
from megarl.learners.learner import LearnerSpec
from megarl.learners.megatron.operators import rms_norm
from megarl.learners.megatron.router import Routing
from megarl.models.rope import Rope

# Transformer Engine folds a norm into the next linear layer, where there is only one. Layouts use its names.
FUSED_NAMES = {
    "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
    "pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
    "q_layernorm.weight": "linear_q_up_proj.layer_norm_weight",
    "kv_layernorm.weight": "linear_kv_up_proj.layer_norm_weight",
}


@dataclass
class Rotation:
    """The RoPE angles of a micro-batch's tokens. All layers with the same RoPE settings share one."""

    angles: Tensor  # [rows, 1, 1, rotated], in fp32. The second half repeats the first
    dtype: torch.dtype  # of the queries and keys

    @functools.cached_property
    def cos_and_sin(self) -> tuple[Tensor, Tensor]:
        """The cosines and sines of the first half of the angles."""
        half = self.angles.chunk(2, -1)[0]
        return half.cos().to(self.dtype), half.sin().to(self.dtype)


@dataclass(kw_only=True)
class PackCarrier(PackedSeqParams):  # type: ignore[misc]
    """Takes a micro-batch to every layer, also on recomputation. With no `qkv_format`, Megatron leaves it alone."""

    inputs: PackedInputs
    rotations: dict[Rope, Rotation]
    routing: Routing | None  # None if the pipeline chunk has no experts


class RMSNorm(nn.Module):
    """Replaces Megatron's fallback norm, which refuses sequence parallelism. Its gradient is summed over the ranks."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self.weight, self.eps)


def uses_transformer_engine(spec: LearnerSpec) -> bool:
    """Return whether its layers are used. They hide their normalised input, which a LoRA adapter needs."""
    return spec.device == "cuda" and not spec.config.lora and importlib.util.find_spec("transformer_engine") is not None
