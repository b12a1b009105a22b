"""What all blocks share on Megatron: the record of a micro-batch that reaches every layer, and small modules."""

import functools
import importlib.util
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from megarl.learners.attention import PackedInputs
from megarl.learners.learner import LearnerSpec
from megarl.learners.megatron.operators import rms_norm
from megarl.learners.megatron.router import Routing
from megarl.models.rope import Rope

if TYPE_CHECKING:
    from megarl.learners.megatron.vision import TowerPass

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
    tower_pass: "TowerPass | None" = None  # on the first chunk, in a run with images


class RMSNorm(nn.Module):
    """Replaces Megatron's fallback norm, which refuses sequence parallelism. Its gradient is summed over the ranks."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps, self.zero_centred = eps, config.layernorm_zero_centered_gamma
        self.weight = nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, hidden: Tensor) -> Tensor:
        if not self.zero_centred:
            return rms_norm(hidden, self.weight, self.eps)
        if hidden.dtype == torch.float32:
            return rms_norm(hidden, 1 + self.weight, self.eps)
        normalised = rms_norm(hidden, torch.ones_like(self.weight), self.eps)
        return torch.addcmul(normalised, normalised, self.weight)  # in bf16, 1 + weight would lose most of the weight


class ReplicatedLinear(nn.Module):
    """A linear layer from the hidden state, of which every tensor-parallel rank has the whole weight."""

    def __init__(self, config: TransformerConfig, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width, config.hidden_size, dtype=config.params_dtype))
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        return nn.functional.linear(hidden, self.weight), None


def divided_parameter(config: TransformerConfig, *shape: int) -> nn.Parameter:
    """Return a parameter of which each tensor-parallel rank updates another part, so the gradient's norm counts all."""
    parameter = nn.Parameter(torch.zeros(shape, dtype=config.params_dtype))
    set_tensor_model_parallel_attributes(parameter, is_parallel=True, dim=0, stride=1)
    return parameter


def add_output_norm(block: nn.Module, config: TransformerConfig) -> None:
    """Pass the output of a layer's attention or MLP through a norm, for which Megatron's layer has no place."""

    def normalise(module: Any, _: Any, result: tuple[Tensor, Tensor | None]) -> tuple[Tensor, None]:
        output, bias = result
        return module.post_layernorm(output if bias is None else output + bias), None

    block.post_layernorm = RMSNorm(config, config.hidden_size, config.layernorm_epsilon)
    block.register_forward_hook(normalise)


def uses_transformer_engine(spec: LearnerSpec) -> bool:
    """Return whether its layers are used. They hide their normalised input, which a LoRA adapter needs."""
    return spec.device == "cuda" and not spec.config.lora and importlib.util.find_spec("transformer_engine") is not None


def free_dummy_gradients() -> None:
    """Free the tensors that Transformer Engine, if it is in use, gives autograd in place of its weights' gradients.

    It keeps one of each shape on the device for ever, which is as much as a layer's weights. Its next backward pass
    makes them again.
    """
    getattr(sys.modules.get("transformer_engine.pytorch.module.base"), "_dummy_wgrads", {}).clear()
