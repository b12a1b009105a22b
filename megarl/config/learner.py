"""The recipe's `actor` and `critic` sections: how a model is trained, with its optimizer and any LoRA adapter."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from megarl.config.fields import (
    OWN_DEVICES,
    Auto,
    BucketMib,
    Count,
    CountOrZero,
    Devices,
    Files,
    Fraction,
    LoraRank,
    NonNegative,
    Offload,
    Offloaded,
    OrAuto,
    Positive,
    Section,
    Text,
    UpToOne,
)
from megarl.config.parallel import ParallelConfig

USUAL_TOKEN_CAP = 8192


class OptimizerConfig(Section):
    lr: NonNegative = Field(1e-6, description="AdamW's peak learning rate.")
    weight_decay: NonNegative = Field(
        0.01, description="AdamW's weight decay. It applies to matrices, and not to norms or biases."
    )
    betas: tuple[Fraction, Fraction] = Field((0.9, 0.999), description="Adam's decay rates.")
    eps: Positive = Field(1e-8, description="Adam's epsilon.")
    max_grad_norm: Positive | None = Field(1.0, description="The gradient is clipped to this norm. null: no clipping.")
    warmup_steps: CountOrZero = Field(0, description="The number of steps over which the learning rate rises to `lr`.")
    warmup_share: UpToOne = Field(
        0.0, description="The warm-up as a share of all steps, rounded down. Set this or `warmup_steps`."
    )
    decay: Literal["constant", "linear", "cosine"] = Field(
        "constant",
        description="The schedule after the warm-up: `constant`, or a `linear` or `cosine` decay to `min_lr`.",
    )
    min_lr: NonNegative = Field(0.0, description="The learning rate at the end of the decay.")

    @model_validator(mode="after")
    def _min_lr_applies(self) -> Self:
        if self.warmup_steps and self.warmup_share:
            raise ValueError("warmup_steps and warmup_share are both set; keep one")
        if self.min_lr > self.lr:
            raise ValueError(f"min_lr={self.min_lr} is above lr={self.lr}")
        if self.min_lr and self.decay == "constant":
            raise ValueError("min_lr has no effect at a constant rate; set decay to linear or cosine")
        return self


class LoraConfig(Section):
    rank: LoraRank = Field(description="Train a [low-rank adapter](models.md#lora) of this rank, and freeze the model.")
    alpha: Positive = Field(32.0, description="The adapter's output is scaled by `alpha / rank`.")
    targets: Files | None = Field(
        None,
        description="The names of the linear layers that get an adapter, such as `q_proj`. null: all but the head.",
    )
    experts: bool = Field(False, description="Count the routed experts' matrices among the layers. It needs Megatron.")
    export: Literal["merged", "adapter"] = Field(
        "merged",
        description="What `hf/` holds. `merged`: the merged model, with the PEFT adapter in `adapter/`. `adapter`: "
        "only the adapter.",
    )


class LearnerConfig(Section):
    backend: Literal["megatron", "fsdp"] = Field(
        "megatron",
        description="The [training backend](models.md#learners): `megatron` for Megatron-Core, or `fsdp` for FSDP2.",
    )
    parallel: ParallelConfig = ParallelConfig()
    fsdp_size: Devices | None = Field(
        None, description="With `fsdp`, the number of devices over which one copy of the model is sharded. null: all."
    )
    lora: LoraConfig | None = None
    optimizer: OptimizerConfig = OptimizerConfig()
    max_tokens_per_microbatch: Annotated[Count | Auto, OrAuto] = Field(
        "auto",
        description="The most tokens in one micro-batch. It affects memory use, and never the gradient. `auto`: "
        f"{USUAL_TOKEN_CAP}, or the longest sample if that is more. In SFT it also limits a conversation, and `auto` "
        "does not rise.",
    )
    recompute: Literal["none", "selective", "full"] = Field(
        "none",
        description="Which activations are recomputed in the backward pass: `none`, `selective` (attention) or `full` "
        "(whole layers).",
    )
    offload: Offload = Field(
        "auto",
        description="What is offloaded while another model or the engine uses the devices: `true`, `false`, or a list "
        "of `weights`, `gradients` and `optimizer`. `auto`: everything on shared GPUs, and otherwise "
        "nothing.",
    )
    adam_on_host: bool = Field(False, description="Keep Adam's state in host memory, and compute its updates there.")
    grad_bucket_mib: BucketMib | None = Field(
        None,
        description="The size of the buckets in which gradients are reduced during the backward pass. null: Megatron's "
        "default.",
    )
    aux_loss_coef: NonNegative = Field(0.0, description="The weight of the experts' load-balancing loss.")
    deep_ep: bool = Field(
        False, description="Send tokens to their experts with [DeepEP](speed.md#on-a-gpu), in bf16 on CUDA."
    )
    megatron_args: dict[str, Any] = Field({}, description="Arguments for Megatron's `TransformerConfig`.")

    def offloaded(self, device: str, alone: bool) -> frozenset[Offloaded]:
        """Return the parts of the model that go to the host between its turns, resolving `offload=auto`.

        `alone` says that no other model or engine shares its devices.
        """
        offload = (device == "cuda" and not alone) if self.offload == "auto" else self.offload
        return frozenset(offload if isinstance(offload, list) else get_args(Offloaded) if offload else ())

    def token_cap(self, longest: int = 0) -> int:
        """Return `max_tokens_per_microbatch` as a number. `auto` rises to hold a sequence of `longest` tokens."""
        if self.max_tokens_per_microbatch != "auto":
            return self.max_tokens_per_microbatch
        multiple = self.parallel.row_multiple
        return max(USUAL_TOKEN_CAP, -(-longest // multiple) * multiple)

    def longest_sequence(self, context: int) -> int:
        """Return the length of the longest sequence that fits both in a micro-batch and in the model's `context`."""
        return min(self.token_cap(context) // self.parallel.row_multiple * self.parallel.row_multiple, context)

    def longest_conversation(self, context: int | None) -> int:
        """Return the length of the longest conversation that SFT trains on.

        There the cap decides which rows are used, and not only memory, so `auto` does not raise it.
        """
        fitting = self.token_cap() // self.parallel.row_multiple * self.parallel.row_multiple
        return fitting if context is None else min(fitting, context)


class CriticConfig(LearnerConfig):
    path: Text | None = Field(
        None,
        description="The critic's initial model: a causal model, which gets a value head of zeros, or a classifier "
        "with one label. null: `model.path`.",
    )
    devices: Devices | None = Field(None, description=OWN_DEVICES.format("critic"))
    warmup_steps: CountOrZero = Field(0, description="The number of initial steps in which only the critic learns.")
    value_clip: Positive | None = Field(
        0.5, description="The clipping range of the value loss, around the old value. null: no clipping."
    )
