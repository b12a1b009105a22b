"""Every recipe key, with its type, default and meaning."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _only(allowed: object, reason: str) -> AfterValidator:
    """For a key that has one workable value, so that no other is accepted and then ignored."""

    def check(value: object) -> object:
        if value != allowed:
            raise ValueError(f"{reason}; use {'null' if allowed is None else allowed}")
        return value

    return AfterValidator(check)


_Number = BeforeValidator(_not_a_flag)
Count = Annotated[int, Field(ge=1), _Number]
CountOrZero = Annotated[int, Field(ge=0), _Number]
Positive = Annotated[float, Field(gt=0), _Number]
NonNegative = Annotated[float, Field(ge=0), _Number]
Fraction = Annotated[float, Field(ge=0, lt=1), _Number]
Text = Annotated[str, Field(min_length=1)]
Files = Annotated[list[Text], Field(min_length=1), BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]

_TRUNCATION = "truncated sampling would bias the gradient, since the trainer scores the full distribution"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class ModelConfig(Section):
    path: Text = Field(description="A Hugging Face folder, or a name on the hub.")
    dtype: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="`auto` is bfloat16 on CUDA and float32 on a CPU."
    )


class DataConfig(Section):
    train: Files = Field(description="A parquet or JSONL file, or a list of them.")
    val: Files | None = Field(None, description="Held-out rows, in the same form.")
    max_prompt_tokens: Count = Field(1024, description="Longer prompts are dropped at load, and counted.")
    shuffle: bool = Field(True, description="Draw each epoch in a new order that `run.seed` fixes.")
    chat_template_args: dict[str, Any] = Field({}, description="Passed to the chat template, e.g. `enable_thinking`.")


class AlgorithmConfig(Section):
    name: Literal["grpo"] = Field("grpo", description="The algorithm.")
    scale_by_std: bool = Field(True, description="Divide a group's centred rewards by their standard deviation.")
    clip_low: Fraction = Field(0.2, description="The probability ratio is clipped below at 1 minus this.")
    clip_high: NonNegative = Field(0.2, description="The probability ratio is clipped above at 1 plus this.")
    loss_aggregation: Literal["token", "sequence", "constant"] = Field(
        "token", description="What counts equally in the loss; see [Training](training.md)."
    )
    entropy_coef: NonNegative = Field(0.0, description="Weight of the entropy bonus.")
    kl_coef: Annotated[float, _only(0, "a KL penalty is not offered yet")] = Field(0.0, description="Only 0.")


class ValidationSampling(Section):
    temperature: NonNegative = Field(0.0, description="0 is greedy.")
    samples_per_prompt: Count = Field(1, description="Answers to each validation row.")


class RolloutConfig(Section):
    engine: Literal["auto", "sglang", "transformers"] = Field(
        "auto", description="`auto` is sglang on CUDA and transformers on a CPU."
    )
    tp: Count = Field(1, description="Devices per engine replica. Replicas fill all devices.")
    samples_per_prompt: Count = Field(8, description="The size of a group.")
    max_response_tokens: Count = Field(512, description="An answer is cut off here.")
    temperature: NonNegative = Field(1.0, description="Used by the engine and by the trainer.")
    top_p: Annotated[float, _only(1, _TRUNCATION)] = Field(1.0, description="Only 1 (off).")
    top_k: Annotated[int, _only(-1, _TRUNCATION)] = Field(-1, description="Only -1 (off).")
    ignore_eos: bool = Field(False, description="Always generate `max_response_tokens`.")
    memory_fraction: Annotated[Fraction, Field(gt=0)] = Field(
        0.7, description="The share of each GPU that SGLang takes while it is awake."
    )
    devices: Annotated[int | None, _only(None, "split placement is not offered yet")] = Field(
        None, description="Only null."
    )
    val: ValidationSampling = ValidationSampling()
    engine_args: dict[str, Any] = Field(
        {}, description="Passed to `sglang.Engine`. The transformers engine takes `max_running_requests` (64)."
    )


class ParallelConfig(Section):
    tp: Count = Field(1, description="Tensor parallel size, with sequence parallelism.")
    pp: Count = Field(1, description="Pipeline stages. The devices left over are data parallel.")
    vpp: Annotated[int, _only(1, "interleaved pipelines are not offered yet")] = Field(1, description="Only 1.")
    cp: Annotated[int, _only(1, "context parallelism is not offered yet")] = Field(1, description="Only 1.")
    ep: Annotated[int, _only(1, "expert parallelism is not offered yet")] = Field(1, description="Only 1.")


class OptimizerConfig(Section):
    lr: NonNegative = Field(1e-6, description="AdamW's peak learning rate.")
    weight_decay: NonNegative = Field(0.01, description="Applied to matrices, not to norms or biases.")
    betas: tuple[Fraction, Fraction] = Field((0.9, 0.999), description="Adam's decay rates.")
    eps: Positive = Field(1e-8, description="Adam's epsilon.")
    max_grad_norm: Positive | None = Field(1.0, description="The gradient is clipped to this norm; null never clips.")
    warmup_steps: CountOrZero = Field(0, description="Steps over which the rate climbs to `lr`.")
    decay: Literal["constant", "linear", "cosine"] = Field("constant", description="How it then falls to `min_lr`.")
    min_lr: NonNegative = Field(0.0, description="Where the decay ends.")

    @model_validator(mode="after")
    def _min_lr_applies(self) -> Self:
        if self.min_lr > self.lr:
            raise ValueError(f"min_lr={self.min_lr} is above lr={self.lr}")
        if self.min_lr and self.decay == "constant":
            raise ValueError("min_lr has no effect at a constant rate; set decay to linear or cosine")
        return self


class LearnerConfig(Section):
    backend: Literal["megatron"] = Field("megatron", description="What trains the model.")
    parallel: ParallelConfig = ParallelConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    max_tokens_per_microbatch: Count = Field(8192, description="A hard cap. It changes memory, never the gradient.")
    recompute: Literal["none", "selective", "full"] = Field(
        "none", description="Activations to recompute in the backward pass: attention's, or whole layers'."
    )
    offload: bool | Literal["auto"] = Field(
        "auto", description="Keep weights and optimizer on the host during generation. `auto`: on CUDA only."
    )
    megatron_args: dict[str, Any] = Field({}, description="Passed to Megatron's `TransformerConfig`.")


class RewardConfig(Section):
    function: Text | None = Field(None, description="`FILE.py:NAME`; null picks a scorer by `data_source`.")
    kwargs: dict[str, Any] = Field({}, description="Further keyword arguments for `function`.")
    timeout_s: Positive = Field(30.0, description="A scorer still running then is killed, and its sample fails.")
    workers: Count = Field(4, description="Processes that score.")

    @model_validator(mode="after")
    def _kwargs_apply(self) -> Self:
        if self.kwargs and self.function is None:
            raise ValueError("kwargs has no effect without function")
        return self


class AgentConfig(Section):
    tools: Annotated[Any, _only(None, "tools are not offered yet")] = Field(None, description="Only null.")
    max_turns: Annotated[int, _only(1, "multi-turn episodes are not offered yet")] = Field(1, description="Only 1.")


class ClusterConfig(Section):
    device: Literal["auto", "cuda", "cpu"] = Field("auto", description="`auto` is cuda where a GPU is visible.")
    nodes: Count = Field(1, description="Machines. A Ray that megarl starts has one.")
    devices_per_node: Count = Field(1, description="GPUs to use; on a CPU, processes.")
    placement: Annotated[str, _only("colocated", "no other placement is offered yet")] = Field(
        "colocated", description="Only `colocated`: trainer and engine take turns on every device."
    )
    bucket_mib: Positive = Field(256.0, description="Size of each of a device's two weight-sync buffers.")
    timeout_s: Positive = Field(3600.0, description="The longest wait for one call to another process.")

    @property
    def devices(self) -> int:
        return self.nodes * self.devices_per_node


class RunConfig(Section):
    dir: Text = Field("runs/example", description="The run folder.")
    steps: Count | None = Field(None, description="Steps to train; 100 if `epochs` is not given either.")
    epochs: Positive | None = Field(None, description="Passes over `data.train`, rounded up to a whole step.")
    prompts_per_step: Count = Field(256, description="Prompts in a step, over all devices.")
    updates_per_step: Count = Field(1, description="Optimizer updates; each takes an equal share of the prompts.")
    max_staleness: Annotated[int, _only(0, "asynchronous training is not offered yet")] = Field(
        0, description="Only 0."
    )
    seed: CountOrZero = Field(0, description="Fixes the order of prompts and every sample.")
    eval_every: CountOrZero = Field(
        10, description="Validate every so many steps (0: none), and before the first and after the last."
    )
    save_every: Annotated[int, _only(0, "checkpoints are not offered yet (the final model is written to hf/)")] = Field(
        0, description="Only 0."
    )
    max_log_prob_gap: Positive = Field(
        0.5, description="Stop if engine and trainer log-probs differ by more than this on average."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("steps and epochs are both set; keep one")
        if self.prompts_per_step % self.updates_per_step:
            raise ValueError(
                f"updates_per_step={self.updates_per_step} does not divide prompts_per_step={self.prompts_per_step}"
            )
        return self


class Recipe(Section):
    model: ModelConfig
    data: DataConfig
    algorithm: AlgorithmConfig = AlgorithmConfig()
    rollout: RolloutConfig = RolloutConfig()
    actor: LearnerConfig = LearnerConfig()
    reward: RewardConfig = RewardConfig()
    agent: AgentConfig = AgentConfig()
    cluster: ClusterConfig = ClusterConfig()
    run: RunConfig = RunConfig()

    @field_validator("*", mode="before")
    @classmethod
    def _empty_section_has_defaults(cls, value: Any) -> Any:
        return {} if value is None else value

    @property
    def dp(self) -> int:
        return self.cluster.devices // (self.actor.parallel.tp * self.actor.parallel.pp)
