"""The recipe's sections, with each key's type, default and meaning."""

import contextlib
import math
from importlib.util import find_spec
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, PrivateAttr, TypeAdapter, ValidationError, ValidationInfo, field_validator, model_validator

from megarl.config.agent import AgentConfig, SandboxConfig
from megarl.config.algorithm import AlgorithmConfig
from megarl.config.fields import (
    MAX_DEVICES,
    OWN_DEVICES,
    OWN_OFFLOAD,
    BucketMib,
    Count,
    CountOrZero,
    Devices,
    DevicesPerNode,
    Epochs,
    Files,
    Fraction,
    FrozenOffload,
    LoraRank,
    Nodes,
    NonNegative,
    Offload,
    Offloaded,
    OneOrList,
    Positive,
    Prompts,
    Repeats,
    Seconds,
    Section,
    Seed,
    Share,
    Staleness,
    Temperature,
    Text,
    Tokens,
    UpToOne,
    only,
)
from megarl.config.parallel import EngineParallel, ParallelConfig
from megarl.config.references import EnvReferences, with_env_references
from megarl.config.reward import RewardConfig
from megarl.config.secrets import hidden_everywhere, masked

CRITIC_LR = 1e-5
_STALENESS: TypeAdapter[int] = TypeAdapter(Staleness)
_MERGED = ("parallel", "optimizer", "lora")  # the critic's sections that it may give in part
_TRUNCATION = "truncated sampling would bias the gradient, since the trainer scores the full distribution"


class ModelConfig(Section):
    path: Text = Field(description="A Hugging Face folder, or a name on the hub.")
    dtype: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="`auto` is bfloat16 on CUDA and float32 on a CPU."
    )
    chat_template: Text | None = Field(
        None,
        description="A [template file](chat-templates.md#your-own-template) in place of the model's, also in exports.",
    )

    def dtype_on(self, device: str) -> str:
        return self.dtype if self.dtype != "auto" else "bfloat16" if device == "cuda" else "float32"


class DataConfig(Section):
    train: Files = Field(description="A [data file](files.md#sources), folder, pattern or `hf://` data set, or a list.")
    val: Files | None = Field(None, description="Held-out rows, in the same form.")
    prompt_column: Text | None = Field(None, description="null: `prompt`, or a usual name such as `question`.")
    prompt_template: Text | None = Field(
        None, description="[Builds the prompt](data.md#prompt-templates) from columns, as in `{title}: {question}`."
    )
    answer_column: Text | None = Field(
        None, description="The ground truth, or in SFT the response. null: a usual name."
    )
    max_prompt_tokens: Tokens = Field(1024, description="The limit on a prompt, after the chat template.")
    overlong_prompts: Literal["drop", "refuse"] = Field("drop", description="Longer ones are counted, or are an error.")
    bad_rows: Literal["refuse", "drop"] = Field(
        "refuse", description="Rows that cannot be read are an error, or are counted and left out."
    )
    shuffle: bool = Field(True, description="Draw each epoch in a new order that `run.seed` fixes.")
    chat_template_args: dict[str, Any] = Field({}, description="Passed to the chat template, e.g. `enable_thinking`.")
    weights: list[Positive] | None = Field(None, description="Each training file's share. null: as its rows are.")
    sampler: Text | None = Field(None, description="Chooses rows by their rewards: `pass_rate`, or `FILE.py:NAME`.")
    sampler_args: dict[str, Any] = Field({}, description="Passed to it.")
    generator: Text | None = Field(None, description="Sets new problems: `harder_sums`, or `FILE.py:NAME`.")
    generator_args: dict[str, Any] = Field({}, description="Passed to it.")

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.train):
            raise ValueError(f"weights has {len(self.weights)} number(s) for the {len(self.train)} file(s) of train")
        if self.prompt_template and self.prompt_column:
            raise ValueError("prompt_column has no effect beside prompt_template, which builds the prompt")
        for name in ("sampler", "generator"):
            if getattr(self, f"{name}_args") and getattr(self, name) is None:
                raise ValueError(f"{name}_args has no effect without {name}")
        if self.sampler and not self.shuffle:
            raise ValueError("shuffle has no effect beside sampler, which chooses the order")
        return self


class ValidationSampling(Section):
    temperature: Temperature = Field(0.0, description="0 is greedy.")
    samples_per_prompt: Repeats = Field(1, description="Answers to each validation row.")

    @model_validator(mode="after")
    def _samples_differ(self) -> Self:
        if self.samples_per_prompt > 1 and self.temperature == 0:
            raise ValueError("greedy samples would all be the same; set rollout.val.temperature above 0")
        return self


class RolloutConfig(Section):
    engine: Literal["auto", "sglang", "vllm", "transformers"] = Field(
        "auto", description="`auto` is sglang on CUDA, or vllm if only that is installed, and transformers on a CPU."
    )
    tp: Devices = Field(1, description="Devices per engine replica. More than a node has makes it span nodes.")
    ep: Devices = Field(1, description="Groups of a replica's devices that divide the experts. It must divide `tp`.")
    dp: Devices = Field(1, description="Groups of them that attend to different requests. It must divide `tp`.")
    samples_per_prompt: Repeats = Field(8, description="The size of a group.")
    max_response_tokens: Tokens = Field(512, description="An answer is cut off here. Observations count too.")
    temperature: Temperature = Field(1.0, description="Used by the engine and by the trainer.")
    top_p: Annotated[float, only(1, _TRUNCATION)] = Field(1.0, description="Only 1 (off).")
    top_k: Annotated[int, only(-1, _TRUNCATION)] = Field(-1, description="Only -1 (off).")
    ignore_eos: bool = Field(False, description="Always generate `max_response_tokens`.")
    memory_fraction: Share = Field(
        0.7, description="The share of each GPU that SGLang or vLLM takes while it is awake."
    )
    devices: Devices | None = Field(
        None, description="In split placement, how many generate. null: half of those that no other model has taken."
    )
    val: ValidationSampling = ValidationSampling()
    engine_args: dict[str, Any] = Field(
        {},
        description="Passed to `sglang.Engine` or vLLM's `AsyncEngineArgs`. The transformers engine takes "
        "`max_running_requests` (64).",
    )

    @property
    def parallel(self) -> EngineParallel:
        return EngineParallel(self.tp, self.ep, self.dp)

    def engine_on(self, device: str) -> str:
        if self.engine != "auto" or device != "cuda":
            return "transformers" if self.engine == "auto" else self.engine
        return "vllm" if find_spec("vllm") and not find_spec("sglang") else "sglang"


class OptimizerConfig(Section):
    lr: NonNegative = Field(1e-6, description="AdamW's peak learning rate.")
    weight_decay: NonNegative = Field(0.01, description="Applied to matrices, not to norms or biases.")
    betas: tuple[Fraction, Fraction] = Field((0.9, 0.999), description="Adam's decay rates.")
    eps: Positive = Field(1e-8, description="Adam's epsilon.")
    max_grad_norm: Positive | None = Field(1.0, description="The gradient is clipped to this norm; null never clips.")
    warmup_steps: CountOrZero = Field(0, description="Steps over which the rate climbs to `lr`.")
    warmup_share: UpToOne = Field(0.0, description="The same as a share of all steps, rounded down.")
    decay: Literal["constant", "linear", "cosine"] = Field("constant", description="How it then falls to `min_lr`.")
    min_lr: NonNegative = Field(0.0, description="Where the decay ends.")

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
    targets: Files | None = Field(None, description="Linear layers by name, such as `q_proj`. null: all but the head.")
    export: Literal["merged", "adapter"] = Field(
        "merged", description="What `hf/` is: the merged model, with the PEFT adapter in `adapter/`, or that alone."
    )


class LearnerConfig(Section):
    backend: Literal["megatron", "fsdp"] = Field("megatron", description="[What trains the model](models.md).")
    parallel: ParallelConfig = ParallelConfig()
    fsdp_size: Devices | None = Field(None, description="With `fsdp`, the devices that divide one copy. null: all.")
    lora: LoraConfig | None = None
    optimizer: OptimizerConfig = OptimizerConfig()
    max_tokens_per_microbatch: Count = Field(8192, description="A hard cap. It changes memory, never the gradient.")
    recompute: Literal["none", "selective", "full"] = Field(
        "none", description="Activations to recompute in the backward pass: attention's, or whole layers'."
    )
    offload: Offload = Field(
        "auto",
        description="What leaves the device between turns: `true`, `false`, or a list of `weights`, `gradients` and "
        "`optimizer`. `auto`: all, on shared GPUs only.",
    )
    adam_on_host: bool = Field(False, description="Keep Adam's state in host memory, and make its updates there.")
    grad_bucket_mib: BucketMib | None = Field(
        None, description="Gradients that are reduced together, while the backward pass goes on. null: Megatron's size."
    )
    aux_loss_coef: NonNegative = Field(0.0, description="Weight of the loss that balances the experts' loads.")
    megatron_args: dict[str, Any] = Field({}, description="Passed to Megatron's `TransformerConfig`.")

    def offloaded(self, device: str, alone: bool) -> frozenset[Offloaded]:
        """`alone`: no other model or engine needs its place on the devices."""
        offload = (device == "cuda" and not alone) if self.offload == "auto" else self.offload
        return frozenset(offload if isinstance(offload, list) else get_args(Offloaded) if offload else ())

    def longest_sequence(self, context: int | None) -> int:
        """The tokens that both a micro-batch and a model with this context can take."""
        multiple = self.parallel.row_multiple
        fitting = self.max_tokens_per_microbatch // multiple * multiple
        return fitting if context is None else min(fitting, context)


class CriticConfig(LearnerConfig):
    path: Text | None = Field(
        None, description="A causal model, which gets a zero head, or a one-label classifier. null: `model.path`."
    )
    devices: Devices | None = Field(None, description=OWN_DEVICES.format("critic"))
    warmup_steps: CountOrZero = Field(0, description="First steps in which only the critic learns.")
    value_clip: Positive | None = Field(
        0.5, description="How far a value may usefully move in a step; null never clips."
    )


class ReferenceConfig(Section):
    devices: Devices | None = Field(None, description=OWN_DEVICES.format("reference"))
    parallel: ParallelConfig | None = None  # None: the actor's
    offload: FrozenOffload | None = Field(None, description=OWN_OFFLOAD)


class ClusterConfig(Section):
    device: Literal["auto", "cuda", "cpu"] = Field("auto", description="`auto` is cuda where a GPU is visible.")
    nodes: Nodes = Field(1, description="Machines. More than one needs Slurm, or a Ray cluster.")
    address: Text | None = Field(
        None, description="A Ray cluster to join: `HOST:PORT` or `auto`. null: `RAY_ADDRESS`, if set. `local`: none."
    )
    devices_per_node: DevicesPerNode = Field(1, description="GPUs to use; on a CPU, processes.")
    placement: Literal["colocated", "split"] = Field(
        "colocated", description="Whether the actor and the engines take turns on the same devices, or have their own."
    )
    bucket_mib: BucketMib = Field(256.0, description="A device's weight sync has three buffers of half this size.")
    join_timeout_s: Seconds = Field(180.0, description="The longest wait for nodes to join, or to become free.")
    timeout_s: Seconds = Field(
        3600.0, description="The longest wait for one call to another process, or for a busy engine's next tokens."
    )

    @property
    def devices(self) -> int:
        return self.nodes * self.devices_per_node

    @model_validator(mode="after")
    def _not_too_many(self) -> Self:
        if self.devices > MAX_DEVICES:
            raise ValueError(f"nodes x devices_per_node is {self.devices}, and must be at most {MAX_DEVICES}")
        return self


class WandbConfig(Section):
    project: Text = Field(description="Also log to this project of Weights & Biases.")
    name: Text | None = Field(None, description="The run's name there. null: the run folder's.")
    entity: Text | None = Field(None, description="The team. null: the account's default.")


class RunConfig(Section):
    dir: Text = Field("runs/example", description="The run folder.")
    steps: Count | None = Field(None, description="Steps to train; 100 if `epochs` is not given either.")
    epochs: Epochs | None = Field(None, description="Passes over `data.train`, rounded up to a whole step.")
    max_epochs: Count | None = Field(
        None, description="With `steps`: stop sooner, after so many passes in whole steps."
    )
    prompts_per_step: Prompts = Field(256, description="Prompts in a step, over all devices.")
    updates_per_step: Prompts = Field(1, description="Optimizer updates; each takes an equal share of the prompts.")
    passes_per_step: Repeats = Field(
        1, description="How often those updates go over the step's samples (PPO's epochs)."
    )
    max_staleness: Staleness = Field(
        0, description="How many steps generation may run ahead of training. Above 0 it needs split placement."
    )
    seed: Seed = Field(0, description="Fixes the order of prompts and every sample.")
    eval_every: CountOrZero = Field(
        10, description="Validate every so many steps (0: none), and before the first and after the last."
    )
    save_every: CountOrZero = Field(
        50, description="Save a checkpoint every so many steps, and after the last. 0: only once a run is stopped."
    )
    save_interval_s: Seconds | None = Field(
        1800.0, description="Also save once so long has passed since the last checkpoint. Not at `save_every=0`."
    )
    keep_checkpoints: Count = Field(2, description="The newest checkpoints to keep.")
    keep_best: CountOrZero = Field(0, description="Also keep this many with the highest `best_metric`.")
    best_metric: Text | None = Field(
        None, description="A metric's name, after a `-` if lower is better. null: the validation reward, or loss."
    )
    save_hf: bool = Field(False, description="Put the actor in each checkpoint as a Hugging Face folder too.")
    save_in_background: bool = Field(True, description="Write while training goes on, if host memory has room.")
    time_limit_s: Seconds | None = Field(None, description="Save and exit 75 within this time of the command's start.")
    max_restarts: CountOrZero = Field(3, description="How often new workers may replace ones that died or stalled.")
    max_skipped_steps: Count = Field(3, description="Stop after so many steps in a row with a non-finite gradient.")
    save_rollouts: bool = Field(False, description="Write each step's scored trajectories to `rollouts/`.")
    replay: Text | None = Field(None, description="Train on such a folder, or one file of it, and start no engine.")
    prometheus: bool = Field(False, description="Serve metrics from the driver and every engine.")
    prometheus_targets: Text | None = Field(
        None, description="The service-discovery file that lists them. null: `prometheus.json` in the run folder."
    )
    wandb: WandbConfig | None = None
    profile_steps: Annotated[list[Count], OneOrList] = Field([], description="Write a profiler trace of these steps.")
    profile_ranks: Literal["all"] | Annotated[list[CountOrZero], OneOrList] = Field(
        [0], description="The trainer ranks that do so, or `all`."
    )
    max_log_prob_gap: Positive = Field(
        0.5, description="Stop if engine and trainer log-probs differ by more on average. Not applied to a replay."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("steps and epochs are both set; keep one")
        if self.max_epochs and self.steps is None:
            raise ValueError("max_epochs has no effect without steps")
        if self.best_metric is not None and not self.keep_best:
            raise ValueError("best_metric has no effect at keep_best=0")
        if self.prometheus_targets and not self.prometheus:
            raise ValueError("prometheus_targets has no effect without prometheus=true")
        if self.profile_ranks != [0] and not (self.profile_steps and self.profile_ranks):
            raise ValueError("profile_ranks must name a rank, and has no effect without profile_steps")
        if self.keep_best and not self.save_every:
            raise ValueError("keep_best has no effect at save_every=0")
        if self.prompts_per_step % self.updates_per_step:
            raise ValueError(
                f"updates_per_step={self.updates_per_step} does not divide prompts_per_step={self.prompts_per_step}"
            )
        return self

    def total_steps(self, rows: int) -> int:
        if self.steps and self.max_epochs:
            return min(self.steps, self.max_epochs * max(rows // self.prompts_per_step, 1))
        return math.ceil(self.epochs * rows / self.prompts_per_step) if self.epochs else self.steps or 100

    def validates_at(self, step: int, total_steps: int) -> bool:
        return step in (0, total_steps) or bool(self.eval_every and step % self.eval_every == 0)


class Recipe(Section):
    model: ModelConfig
    data: DataConfig
    algorithm: AlgorithmConfig = AlgorithmConfig()
    rollout: RolloutConfig = RolloutConfig()
    actor: LearnerConfig = LearnerConfig()
    critic: CriticConfig | None = Field(None, validate_default=True)
    reference: ReferenceConfig = ReferenceConfig()
    reward: RewardConfig = RewardConfig()
    agent: AgentConfig = AgentConfig()
    sandbox: SandboxConfig = SandboxConfig()
    cluster: ClusterConfig = ClusterConfig()
    run: RunConfig = RunConfig()
    _references: EnvReferences = PrivateAttr({})  # the values that `${env:NAME}` gave

    def referring_to(self, references: EnvReferences) -> Self:
        """A copy that knows which of its values came from the environment."""
        copy = self.model_copy()
        copy._references = references
        return copy

    def as_written(self) -> dict[str, Any]:
        """Every key, to be run again: `${env:NAME}` is still a reference, and a spelt-out secret is still there."""
        tree: dict[str, Any] = with_env_references(self.model_dump(mode="json"), self._references)
        return tree

    def without_secrets(self) -> dict[str, Any]:
        """Every key, to be stored or shown. A number or a flag from the environment is no secret, and has its value."""
        texts = {place: reference for place, reference in self._references.items() if isinstance(reference.value, str)}
        tree: dict[str, Any] = hidden_everywhere(masked(with_env_references(self.model_dump(mode="json"), texts)))
        return tree

    @property
    def loads_reference(self) -> bool:
        """Under LoRA the actor's own weights, without the adapter, are the reference."""
        return bool(self.algorithm.kl_coef) and self.actor.lora is None

    @property
    def episode_workers(self) -> int:
        by_default = self.cluster.nodes if self.cluster.nodes > 1 and self.agent.multi_turn else 0
        return by_default if self.agent.workers is None else self.agent.workers

    @model_validator(mode="before")
    @classmethod
    def _stale_samples_are_corrected(cls, given: Any) -> Any:
        run, algorithm = (given.get(name) or {} for name in ("run", "algorithm")) if isinstance(given, dict) else (0, 0)
        if isinstance(run, dict) and isinstance(algorithm, dict):
            with contextlib.suppress(ValidationError):  # the key's own check reports it
                if _STALENESS.validate_python(run.get("max_staleness", 0)):
                    return given | {"algorithm": {"correction": "truncate", **algorithm}}
        return given

    @field_validator("*", mode="before")
    @classmethod
    def _empty_section_has_defaults(cls, value: Any, info: ValidationInfo) -> Any:
        return {} if value is None and info.field_name != "critic" else value

    @field_validator("reference", "reward", mode="before")
    @classmethod
    def _parallel_follows_actor(cls, given: Any, info: ValidationInfo) -> Any:
        if isinstance(given, dict) and isinstance(given.get("parallel"), dict) and "actor" in info.data:
            return given | {"parallel": info.data["actor"].parallel.model_dump() | given["parallel"]}
        return given

    @field_validator("critic", mode="before")
    @classmethod
    def _critic_follows_actor(cls, given: Any, info: ValidationInfo) -> Any:
        algorithm, actor = info.data.get("algorithm"), info.data.get("actor")
        if algorithm is None or actor is None or not isinstance(given, dict | None):
            return given  # another error is on its way
        given = given or {}
        if not algorithm.needs_critic:
            if given:
                raise ValueError(f"the {algorithm.advantage} advantage has no critic; remove these keys, or use PPO's")
            return None
        inherited = actor.model_dump(exclude={"optimizer", "aux_loss_coef"}) | {"optimizer": {"lr": CRITIC_LR}}
        if given.get("backend", actor.backend) != actor.backend:
            inherited |= {"fsdp_size": None, "grad_bucket_mib": None, "megatron_args": {}}
        parts = {key: own for key, own in given.items() if key in _MERGED and isinstance(own, dict)}
        if parts.get("lora", {}).get("export", export := actor.lora.export if actor.lora else "merged") != export:
            raise ValueError("lora.export has no effect, since only the actor is exported")
        return inherited | given | {key: (inherited[key] or {}) | own for key, own in parts.items()}
