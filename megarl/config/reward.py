"""The recipe's `reward` section."""

from typing import Any, Self

from pydantic import Field, model_validator

from megarl.config.fields import (
    OWN_DEVICES,
    OWN_OFFLOAD,
    Count,
    CountOrZero,
    Devices,
    Fraction,
    FrozenOffload,
    PerMinute,
    Positive,
    Processes,
    Seconds,
    SecondsOrZero,
    Section,
    Share,
    Temperature,
    Text,
    Tokens,
    Weight,
)
from megarl.config.parallel import ParallelConfig

PARTS = ("rule", "model", "judge", "turn_reward")  # the names under which metrics report the parts of a reward


class JudgeConfig(Section):
    """The recipe's `reward.judge` section: an LLM judge, behind a URL or served by megarl."""

    model: Text = Field(description="Its name at `url`. With no `url`, a model that megarl serves.")
    url: Text | None = Field(None, description="An OpenAI-compatible server, up to and with `/v1`.")
    weight: Weight = Field(1.0, description="What its score, from 0 to 1, is multiplied by.")
    prompt: Text | None = Field(None, description="Text with `{question}`, `{answer}`, `{reference}`, `{transcript}`.")
    max_score: Positive = Field(10.0, description="The top of the scale that the prompt asks for.")
    parse: Text | None = Field(None, description="`FILE.py:NAME`, from the judge's reply to a score or None.")
    max_tokens: Tokens = Field(512, description="Its reply is cut off here.")
    api_key_env: Text | None = Field(None, description="With `url`: the environment variable that holds the key.")
    requests_per_minute: PerMinute | None = Field(None, description="With `url`: a limit that counts retries too.")
    max_concurrent: Count = Field(32, description="With `url`: requests under way at once.")
    retries: CountOrZero = Field(4, description="With `url`: after a time-out, a 429 or a server's error.")
    timeout_s: Seconds = Field(120.0, description="With `url`: for each try.")
    busy_wait_s: SecondsOrZero = Field(
        600.0, description="With `url`: a 429 or 503 is retried further, until the server has refused all for so long."
    )
    temperature: Temperature | None = Field(
        0.0, description="With `url`: null sends none, for reasoning models that refuse one."
    )
    tp: Devices = Field(1, description="Served: devices per replica.")
    max_prompt_tokens: Tokens = Field(4096, description="Served: a sample with a longer prompt fails.")
    memory_fraction: Share = Field(0.5, description="Served: as `rollout.memory_fraction`.")

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        for name, field in JudgeConfig.model_fields.items():
            other_kind = str(field.description).startswith("Served:" if self.url else "With `url`:")
            if other_kind and getattr(self, name) != field.default:
                raise ValueError(f"{name} has no effect {'with' if self.url else 'without'} url")
        if self.url and not self.url.startswith(("http://", "https://")):
            raise ValueError("url must begin with http:// or https://")
        if self.prompt and "{answer}" not in self.prompt and "{transcript}" not in self.prompt:
            raise ValueError("prompt must show the judge the {answer} or the {transcript}")
        return self


class TermConfig(Section):
    """One entry of `reward.terms`: a further reward function, with its weight."""

    function: Text
    weight: Weight = 1.0
    kwargs: dict[str, Any] = Field({})


class RewardConfig(Section):
    """The recipe's `reward` section: the reward function, further terms, a reward model and a judge."""

    function: Text | None = Field(None, description="`FILE.py:NAME`; null picks a scorer by `data_source`.")
    kwargs: dict[str, Any] = Field({}, description="Further keyword arguments for `function`.")
    episode_info: bool = Field(
        False, description="Give `function` verl's `num_turns`, `turn_scores` and `tool_rewards` in `extra_info`."
    )
    rule_weight: Weight | None = Field(
        None, description="What its score is multiplied by. null: 1, or 0 beside a model or judge with no `function`."
    )
    terms: dict[str, TermConfig] = Field({}, description="Further scorers by name: `{function, weight, kwargs}`.")
    turn_weight: Weight = Field(1.0, description="What the rewards of tools and interactions are multiplied by.")
    model: Text | None = Field(None, description="A reward model: a one-label Hugging Face sequence classifier.")
    model_weight: Weight = Field(1.0, description="What its score is multiplied by.")
    devices: Devices | None = Field(None, description=OWN_DEVICES.format("reward"))
    parallel: ParallelConfig | None = None  # None: the actor's
    offload: FrozenOffload | None = Field(None, description=OWN_OFFLOAD)
    judge: JudgeConfig | None = None
    timeout_s: Seconds = Field(30.0, description="A scorer still running then is killed, and its sample fails.")
    workers: Processes = Field(4, description="Processes that score.")
    max_failure_rate: Fraction = Field(0.5, description="Stop if a larger share of a batch cannot be scored.")
    outage_wait_s: SecondsOrZero = Field(
        600.0, description="How long a scorer or judge that cannot be reached is tried again, with the same answers."
    )

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        if (self.kwargs or self.episode_info) and self.function is None:
            raise ValueError(f"{'kwargs' if self.kwargs else 'episode_info'} has no effect without function")
        if self.model is None and self.model_weight != 1:
            raise ValueError("model_weight has no effect without model")
        if self.model is None and (self.devices or self.parallel or self.offload is not None):
            raise ValueError("devices, parallel and offload have no effect without model")
        if self.model_weight == 0:
            raise ValueError("model has no effect at model_weight=0; remove it")
        if self.function is not None and self.rule_weight == 0:
            raise ValueError("function has no effect at rule_weight=0; remove it")
        if taken := self.terms.keys() & {*PARTS, ""}:
            raise ValueError(f"{min(taken)!r} cannot name a term, since metrics have another use for it")
        return self

    @property
    def scorer_weight(self) -> float:
        """The weight of the main reward function. By default it is 0 if only a model or a judge is given, else 1."""
        if self.rule_weight is not None:
            return self.rule_weight
        return 1.0 if self.function is not None or (self.model is None and self.judge is None) else 0.0

    @property
    def uses_built_in(self) -> bool:
        """Whether rows are scored by the built-in scorer for their `data_source`."""
        return self.function is None and self.scorer_weight != 0
