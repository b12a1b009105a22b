"""`Recipe`, and its `model` and `data` sections. Each other section has a module beside this one."""

import contextlib
from typing import Any, Literal, Self

from pydantic import Field, PrivateAttr, TypeAdapter, ValidationError, ValidationInfo, field_validator, model_validator

from megarl.config.agent import SEEDS, AgentConfig, SandboxConfig, with_environment_defaults
from megarl.config.algorithm import PRESETS, AlgorithmConfig
from megarl.config.cluster import ClusterConfig as ClusterConfig
from megarl.config.dpo import DpoConfig
from megarl.config.fields import OWN_DEVICES as OWN_DEVICES
from megarl.config.fields import Devices as Devices
from megarl.config.fields import Files, Positive, PromptsOrZero, Section, Staleness, Text, Tokens
from megarl.config.fields import Fraction as Fraction
from megarl.config.fields import LoraRank as LoraRank
from megarl.config.fields import NonNegative as NonNegative
from megarl.config.fields import Offload as Offload
from megarl.config.fields import Offloaded as Offloaded
from megarl.config.fields import UpToOne as UpToOne
from megarl.config.frozen import ReferenceConfig, TeacherConfig
from megarl.config.learner import USUAL_TOKEN_CAP as USUAL_TOKEN_CAP
from megarl.config.learner import CriticConfig as CriticConfig
from megarl.config.learner import LearnerConfig as LearnerConfig
from megarl.config.learner import LoraConfig as LoraConfig
from megarl.config.learner import OptimizerConfig as OptimizerConfig
from megarl.config.parallel import ParallelConfig as ParallelConfig
from megarl.config.references import EnvReferences, with_env_references
from megarl.config.reward import RewardConfig
from megarl.config.rollout import RolloutConfig
from megarl.config.rollout import ValidationSampling as ValidationSampling
from megarl.config.run import RunConfig as RunConfig
from megarl.config.secrets import hidden_everywhere, masked
from megarl.config.trackers import WandbConfig as WandbConfig

CRITIC_LR = 1e-5
_STALENESS: TypeAdapter[int] = TypeAdapter(Staleness)
_EXTRA_PROMPTS: TypeAdapter[int] = TypeAdapter(PromptsOrZero)
_STALENESS_WITH_EXTRA_PROMPTS = 4  # only the longest answers get that old, and a lower bound makes steps wait for them
# The defaults of the actor's keys that a model on the other backend does not inherit.
FOR_ONE_BACKEND: dict[str, Any] = {"fsdp_size": None, "grad_bucket_mib": None, "deep_ep": False, "megatron_args": {}}
_MERGED = ("parallel", "optimizer", "lora")  # the critic's sections that it may give in part


class ModelConfig(Section):
    path: Text = Field(description="The model to train: a Hugging Face or Megatron folder, or a name on the hub.")
    dtype: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="`float32` or `bfloat16`. `auto` is bfloat16 on CUDA, and float32 on a CPU."
    )
    chat_template: Text | None = Field(
        None,
        description="A [chat template file](chat-templates.md#your-own-template) that replaces the model's, in the run "
        "and in the exported model.",
    )
    override_config: dict[str, Any] = Field(
        {},
        description="Values that replace those of the model's `config.json`, such as `max_position_embeddings`, in the "
        "run and in the exported model.",
    )
    megatron_weights: Text | None = Field(
        None,
        description="A Megatron distributed checkpoint to take the weights from. `model.path` then gives only the "
        "config and the tokenizer.",
    )
    images: Literal["auto"] | bool = Field(
        "auto",
        description="Whether the model reads [images](images.md), and so has its vision tower loaded. `auto`: if it "
        "has one, and the data's first rows have images.",
    )
    freeze: list[Literal["vision"]] = Field(
        ["vision"],
        description="The parts that are not trained. `[]` trains the vision tower too, in a run with images.",
    )
    image_processor_args: dict[str, Any] = Field(
        {}, description="Settings for the model's image processor, such as `max_pixels` or `do_image_splitting`."
    )

    @property
    def takes_images(self) -> bool:
        """Whether the run has images. `auto` is decided, by `with_images_decided`, before anything asks."""
        return self.images is True

    @property
    def trains_tower(self) -> bool:
        return self.takes_images and "vision" not in self.freeze

    def dtype_on(self, device: str) -> str:
        return self.dtype if self.dtype != "auto" else "bfloat16" if device == "cuda" else "float32"


class DataConfig(Section):
    train: Files = Field(
        description="The training data: a [file](files.md#sources), folder, pattern, `hf://` data set or generated "
        f"source, or a list of them. With `agent.env` the default is `{SEEDS}`."
    )
    val: Files | None = Field(None, description="The validation data, given in the same way as `data.train`.")
    prompt_column: Text | None = Field(
        None, description="The column that holds the prompt. null: `prompt`, or a common name such as `question`."
    )
    prompt_template: Text | None = Field(
        None,
        description="A [template](data.md#prompt-templates) that builds the prompt from columns, such as `{title}: "
        "{question}`.",
    )
    answer_column: Text | None = Field(
        None,
        description="The column that holds the ground truth or, in SFT, the response. null: a common name such as "
        "`answer`.",
    )
    image_column: Text | None = Field(
        None, description="The column that holds a row's [images](images.md#in-data-files). null: `images` or `image`."
    )
    image_hosts: list[Text] = Field(
        [], description="The hosts from which an image's URL may be fetched, such as `[example.com]`."
    )
    image_store: Text | None = Field(
        None,
        description="The folder in which [images are kept](images.md#the-image-store) for the workers. Every node must "
        "see it. null: `~/.cache/megarl/images`.",
    )
    default_source: Text = Field(
        "default",
        description="The `data_source` of rows that have none. It picks their "
        "[built-in scorer](rewards.md#built-in-scorers).",
    )
    max_prompt_tokens: Tokens = Field(
        1024, description="The most tokens that a prompt may have, including the chat template."
    )
    overlong_prompts: Literal["drop", "refuse"] = Field(
        "drop",
        description="What to do with prompts over `max_prompt_tokens`: `drop` leaves them out, and `refuse` makes them "
        "an error.",
    )
    bad_rows: Literal["refuse", "drop"] = Field(
        "refuse",
        description="What to do with [rows that cannot be used](data.md#bad-rows): `refuse` makes them an error, and "
        "`drop` leaves them out.",
    )
    shuffle: bool = Field(
        True, description="Shuffle the training rows anew for each epoch, in an order that `run.seed` fixes."
    )
    chat_template_args: dict[str, Any] = Field(
        {}, description="Arguments for the chat template, such as `enable_thinking`."
    )
    weights: list[Positive] | None = Field(
        None,
        description="The relative share of the prompts that each entry of `data.train` supplies. null: in proportion "
        "to its rows.",
    )
    sampler: Text | None = Field(
        None, description="A curriculum that chooses rows by their past rewards: `pass_rate`, or `FILE.py:NAME`."
    )
    sampler_args: dict[str, Any] = Field({}, description="Keyword arguments for `data.sampler`.")
    generator: Text | None = Field(
        None, description="A class that makes new problems during the run: `harder_sums`, or `FILE.py:NAME`."
    )
    generator_args: dict[str, Any] = Field({}, description="Keyword arguments for `data.generator`.")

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


class Recipe(Section):
    model: ModelConfig
    data: DataConfig
    algorithm: AlgorithmConfig = AlgorithmConfig()
    rollout: RolloutConfig = RolloutConfig()
    actor: LearnerConfig = LearnerConfig()
    critic: CriticConfig | None = Field(None, validate_default=True)
    reference: ReferenceConfig = ReferenceConfig()
    teacher: TeacherConfig = TeacherConfig()
    dpo: DpoConfig | None = None  # `megarl dpo` always has one
    reward: RewardConfig = RewardConfig()
    agent: AgentConfig = AgentConfig()
    sandbox: SandboxConfig = SandboxConfig()
    cluster: ClusterConfig = ClusterConfig()
    run: RunConfig = RunConfig()
    _references: EnvReferences = PrivateAttr({})  # the values that `${env:NAME}` gave

    def referring_to(self, references: EnvReferences) -> Self:
        """Return a copy of the recipe that remembers which of its values came from `${env:NAME}`."""
        copy = self.model_copy()
        copy._references = references
        return copy

    def as_written(self) -> dict[str, Any]:
        """Return all keys in a form that can be run again: `${env:NAME}` stays a reference, and secrets are kept."""
        tree: dict[str, Any] = with_env_references(self.model_dump(mode="json"), self._references)
        return tree

    def without_secrets(self) -> dict[str, Any]:
        """Return all keys with secrets masked, for logs. A number or a flag from the environment keeps its value."""
        texts = {place: reference for place, reference in self._references.items() if isinstance(reference.value, str)}
        tree: dict[str, Any] = hidden_everywhere(masked(with_env_references(self.model_dump(mode="json"), texts)))
        return tree

    @property
    def loads_reference(self) -> bool:
        """Whether the reference is a separate model. Under LoRA the actor without its adapter can serve."""
        return self.needs_reference and (self.actor.lora is None or self.reference.path is not None)

    @property
    def needs_reference(self) -> bool:
        return self.dpo.needs_reference if self.dpo else self.algorithm.kl_coef > 0

    @property
    def has_episode_workers(self) -> bool:
        """Whether multi-turn episodes run in processes of their own, and not in the driver."""
        return (
            self.cluster.nodes > 1 and self.agent.multi_turn if self.agent.workers is None else self.agent.workers > 0
        )

    @property
    def prompts_under_way(self) -> int:
        """The most prompts that an RL run has begun and not yet trained on, apart from dynamic sampling's."""
        step = self.run.prompts_per_step
        return step + (self.rollout.extra_prompts or step * self.run.max_staleness)

    def keeps_order_on(self, device: str) -> bool:
        """Resolve `run.fixed_order`. On a GPU, and with episodes, no run is repeatable whatever the order."""
        if self.run.fixed_order != "auto":
            return self.run.fixed_order
        return device == "cpu" and not self.agent.multi_turn and not self.rollout.extra_prompts

    @model_validator(mode="before")
    @classmethod
    def _off_policy_samples_are_corrected(cls, given: Any) -> Any:
        """Give `run.max_staleness` and `algorithm.correction` the defaults that other keys call for."""
        if not isinstance(given, dict):
            return given
        run, rollout, algorithm = (given.get(name) or {} for name in ("run", "rollout", "algorithm"))
        if isinstance(run, dict) and isinstance(rollout, dict) and isinstance(algorithm, dict):
            with contextlib.suppress(ValidationError):  # the key's own check reports it
                if _EXTRA_PROMPTS.validate_python(rollout.get("extra_prompts", 0)):
                    run = {"max_staleness": _STALENESS_WITH_EXTRA_PROMPTS, **run}
                if _STALENESS.validate_python(run.get("max_staleness", 0)) or rollout.get("quantization"):
                    correction = PRESETS.get(str(algorithm.get("name")), {}).get("correction", "truncate")
                    return given | {"run": run, "algorithm": {"correction": correction, **algorithm}}
        return given

    @model_validator(mode="before")
    @classmethod
    def _environment_has_defaults(cls, given: Any) -> Any:
        return with_environment_defaults(given) if isinstance(given, dict) else given

    @field_validator("*", mode="before")
    @classmethod
    def _empty_section_has_defaults(cls, value: Any, info: ValidationInfo) -> Any:
        return {} if value is None and info.field_name not in ("critic", "dpo") else value

    @field_validator("reference", "teacher", "reward", mode="before")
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
            inherited |= FOR_ONE_BACKEND
        parts = {key: part for key, part in given.items() if key in _MERGED and isinstance(part, dict)}
        export = actor.lora.export if actor.lora else "merged"
        if parts.get("lora", {}).get("export", export) != export:
            raise ValueError("lora.export has no effect, since only the actor is exported")
        return inherited | given | {key: (inherited[key] or {}) | part for key, part in parts.items()}
