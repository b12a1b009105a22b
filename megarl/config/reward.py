"""The recipe's `reward` section."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from megarl.config.fields import (
    OWN_DEVICES,
    OWN_OFFLOAD,
    Auto,
    Count,
    CountOrZero,
    Devices,
    Fraction,
    FrozenOffload,
    OrAuto,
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

    model: Text = Field(
        description="The judge's model name at `url`. Without a `url`, the path of a model for megarl to serve."
    )
    url: Text | None = Field(None, description="The base URL of an OpenAI-compatible server, including `/v1`.")
    weight: Weight = Field(
        1.0, description="The weight in the reward of the judge's score, which lies between 0 and 1."
    )
    prompt: Text | None = Field(
        None,
        description="Your own prompt for the judge. It may use `{question}`, `{answer}`, `{reference}` and "
        "`{transcript}`.",
    )
    max_score: Positive = Field(10.0, description="The highest score on the scale that the judge's prompt asks for.")
    parse: Text | None = Field(
        None, description="A function, as `FILE.py:NAME`, that takes the judge's reply and returns a score or None."
    )
    max_tokens: Tokens = Field(512, description="The most tokens that the judge's reply may have.")
    api_key_env: Text | None = Field(
        None, description="With `url`: the name of the environment variable that holds the API key."
    )
    requests_per_minute: PerMinute | None = Field(
        None, description="With `url`: the rate limit for requests to the judge, including retries."
    )
    max_concurrent: Count = Field(32, description="With `url`: the most requests that are in progress at once.")
    retries: CountOrZero = Field(
        4, description="With `url`: how many times a request is retried after a timeout, a 429 or a server error."
    )
    timeout_s: Seconds = Field(120.0, description="With `url`: the time limit for each attempt at a request.")
    busy_wait_s: SecondsOrZero = Field(
        600.0,
        description="With `url`: keep retrying a 429 or 503 until the server has refused every request for this long.",
    )
    temperature: Temperature | None = Field(
        0.0,
        description="With `url`: the judge's sampling temperature. null sends none, for reasoning models that refuse "
        "one.",
    )
    tp: Devices = Field(
        1, description="Served: the tensor parallel size, which is the number of devices in one replica of the judge."
    )
    devices: Devices | None = Field(
        None,
        description="Served: the number of devices that the judge has to itself, on which it scores while generation "
        "goes on. null: it takes turns on the actor's.",
    )
    max_prompt_tokens: Tokens = Field(
        4096, description="Served: the most tokens that the judge's prompt may have. A sample that needs more fails."
    )
    memory_fraction: Share = Field(
        0.5, description="Served: the share of each GPU's memory that the judge's engine uses while it is awake."
    )

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        """Refuse a bad `url` or `prompt`, and keys that are for the other kind of judge, remote or served.

        The start of a key's description says which kind it is for.
        """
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

    function: Text | None = Field(
        None,
        description="Your reward function, as `FILE.py:NAME`. null: the built-in scorer for each row's `data_source`.",
    )
    kwargs: dict[str, Any] = Field({}, description="Further keyword arguments for `reward.function`.")
    episode_info: bool = Field(
        False,
        description="Add verl's `num_turns`, `turn_scores` and `tool_rewards` to the `extra_info` that "
        "`reward.function` gets.",
    )
    rule_weight: Weight | None = Field(
        None,
        description="The weight of `reward.function` or the built-in scorer. null: 1, or 0 if there is a reward model, "
        "judge or environment and no `function`.",
    )
    terms: dict[str, TermConfig] = Field(
        {}, description="Further reward functions: a mapping from a name to `{function, weight, kwargs}`."
    )
    turn_weight: Weight = Field(
        1.0, description="The weight of the rewards that tools, interactions and environments give."
    )
    model: Text | None = Field(
        None, description="A reward model, which is a Hugging Face sequence classifier with one label."
    )
    model_weight: Weight = Field(1.0, description="The weight of the reward model's score.")
    devices: Devices | None = Field(None, description=OWN_DEVICES.format("reward"))
    parallel: ParallelConfig | None = None  # None: the actor's
    offload: FrozenOffload | None = Field(None, description=OWN_OFFLOAD)
    judge: JudgeConfig | None = None
    timeout_s: Seconds = Field(
        30.0,
        description="The time limit for scoring one answer. After it, the scorer's process is killed and the sample "
        "fails.",
    )
    workers: Annotated[Processes | Auto, OrAuto] = Field(
        "auto",
        description="The number of processes that run reward functions, over all nodes. `auto`: on each node, one for "
        "every two cores, and at least 4.",
    )
    spread: bool = Field(
        True, description="With several nodes, run reward functions on all of them. false: on the driver's node."
    )
    max_failure_rate: Fraction = Field(
        0.5, description="Stop the run if more than this share of a batch cannot be scored."
    )
    outage_wait_s: SecondsOrZero = Field(
        600.0, description="How long to keep retrying a scorer or judge that cannot be reached."
    )

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        """Refuse keys that would have no effect, and a term whose name the metrics reserve."""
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
    def rule_is_alone(self) -> bool:
        """Whether the main reward function's score is the whole reward, apart from the rewards of turns."""
        return not (self.terms or self.model or self.judge) and self.scorer_weight == 1

    @property
    def part_weights(self) -> dict[str, float]:
        """The weight of each part that counts in the reward, by the part's name in the metrics."""
        weights = {"rule": self.scorer_weight, **{name: term.weight for name, term in self.terms.items()}}
        if self.model:
            weights["model"] = self.model_weight
        if self.judge:
            weights["judge"] = self.judge.weight
        return {name: weight for name, weight in (weights | {"turn_reward": self.turn_weight}).items() if weight}

    @property
    def scores_answers(self) -> bool:
        """Whether any function or model scores an answer. Tools and interactions may give rewards besides."""
        return any((self.scorer_weight, self.terms, self.model, self.judge))

    @property
    def uses_built_in(self) -> bool:
        """Whether rows are scored by the built-in scorer for their `data_source`."""
        return self.function is None and self.scorer_weight != 0
