"""All that can be checked before a worker starts, cheapest first, ending in a `Job` that is ready to run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from megarl.cluster.devices import DeviceKind, disable_expandable_segments, find_devices
from megarl.config.schema import Recipe, RolloutConfig
from megarl.data.rows import Row, read_rows
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError
from megarl.rewards.scorers import evaluate
from megarl.trajectory import Prompt, Sampling
from megarl.weights.architecture import Architecture
from megarl.weights.folder import ModelFolder, find_architecture, open_folder
from megarl.weights.holders import tp_obstacle

if TYPE_CHECKING:
    from megarl.rollout.engine import EngineSpec
    from megarl.training.learner import LearnerSpec

_DEFAULT_STEPS = 100


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    steps: int
    tokenizer: Tokenizer
    train: list[Prompt]
    val: list[Prompt]
    actor: "LearnerSpec"
    engine_name: str
    engine: "EngineSpec"


def prepare(recipe: Recipe, notice: Callable[[str], None]) -> Job:
    """Raises InputError. torch is not imported until the files and sizes have passed."""
    train_rows, val_rows = read_rows(recipe.data.train), read_rows(recipe.data.val or [])
    if recipe.reward.function is None:
        _check_scorable(train_rows + val_rows)
    architecture = find_architecture(recipe.model.path)
    _check_parallel_sizes(recipe, architecture)
    if recipe.rollout.engine != "transformers":
        for variable in disable_expandable_segments():
            notice(f"Removed expandable_segments from {variable}: weight sync and SGLang's memory release fail with it")
    device = find_devices(recipe.cluster)

    folder = open_folder(recipe.model.path, architecture)
    tokenizer = Tokenizer(folder.path, recipe.data.chat_template_args)
    train = _tokenize("data.train", train_rows, tokenizer, recipe.data.max_prompt_tokens, notice)
    val = _tokenize("data.val", val_rows, tokenizer, recipe.data.max_prompt_tokens, notice) if val_rows else []
    longest = _check_tokens(recipe, architecture, train + val)

    run = recipe.run
    steps = math.ceil(run.epochs * len(train) / run.prompts_per_step) if run.epochs else run.steps or _DEFAULT_STEPS
    sampling = _sampling(recipe, folder, tokenizer)
    job = Job(recipe, steps, tokenizer, train, val, *_specs(recipe, folder, device, sampling, longest))
    if (job.engine_name, device) != (
        "sglang",
        "cuda",
    ) and job.engine.memory_fraction != RolloutConfig().memory_fraction:
        notice("rollout.memory_fraction has no effect here: it applies to SGLang on a GPU")
    return job


def _check_scorable(rows: Sequence[Row]) -> None:
    for row in rows:
        try:
            evaluate(data_source=row.data_source, solution_str="", ground_truth=row.ground_truth)
        except InputError as error:
            raise InputError(f"{row.origin}: {error}") from None


def _check_parallel_sizes(recipe: Recipe, model: Architecture) -> None:
    for key, tp, megatron in (
        ("actor.parallel.tp", recipe.actor.parallel.tp, True),
        ("rollout.tp", recipe.rollout.tp, False),
    ):
        if obstacle := tp_obstacle(model, tp, megatron):
            sizes = [size for size in range(1, model.heads + 1) if not tp_obstacle(model, size, megatron)]
            raise InputError(f"{key}={tp} does not divide the model's {obstacle}; use {_one_of(sizes)}")
    if model.layers % (pp := recipe.actor.parallel.pp):
        sizes = [size for size in range(1, model.layers + 1) if model.layers % size == 0]
        raise InputError(
            f"actor.parallel.pp={pp} does not divide the model's {model.layers} layers; use {_one_of(sizes)}"
        )


def _one_of(sizes: list[int]) -> str:
    return " or ".join(filter(None, [", ".join(map(str, sizes[:-1])), str(sizes[-1])]))


def _tokenize(
    key: str, rows: list[Row], tokenizer: Tokenizer, limit: int, notice: Callable[[str], None]
) -> list[Prompt]:
    prompts = tokenizer.prompts(rows)
    kept = [prompt for prompt in prompts if len(prompt.tokens) <= limit]
    if not kept:
        shortest = min(len(prompt.tokens) for prompt in prompts)
        raise InputError(f"every prompt of {key} is over data.max_prompt_tokens={limit}; the shortest has {shortest}")
    if len(kept) < len(prompts):
        notice(
            f"Dropped {len(prompts) - len(kept)} of {len(prompts)} rows of {key}: over data.max_prompt_tokens={limit}"
        )
    return kept


def _check_tokens(recipe: Recipe, model: Architecture, prompts: list[Prompt]) -> int:
    """Returns the longest sequence that the run can produce."""
    if (highest := max(int(prompt.tokens.max()) for prompt in prompts)) >= model.vocab:
        raise InputError(
            f"the tokenizer gives token {highest}, and the model has only {model.vocab}; they do not match"
        )
    prompt, response = max(len(prompt.tokens) for prompt in prompts), recipe.rollout.max_response_tokens
    for name, limit in (("max_position_embeddings", model.max_positions), ("sliding_window", model.sliding_window)):
        if limit is not None and prompt + response > limit:
            raise InputError(
                f"the longest prompt ({prompt} tokens) and rollout.max_response_tokens={response} exceed the model's "
                f"{name}={limit}; lower that key or data.max_prompt_tokens"
            )
    return prompt + response


def _sampling(recipe: Recipe, folder: ModelFolder, tokenizer: Tokenizer) -> Sampling:
    rollout = recipe.rollout
    stop = folder.stop_tokens() | ({tokenizer.eos_token} if tokenizer.eos_token is not None else set())
    return Sampling(rollout.temperature, rollout.max_response_tokens, () if rollout.ignore_eos else tuple(sorted(stop)))


def _specs(
    recipe: Recipe, folder: ModelFolder, device: DeviceKind, sampling: Sampling, longest: int
) -> tuple["LearnerSpec", str, "EngineSpec"]:
    from megarl.rollout.backends import ENGINES
    from megarl.rollout.engine import EngineSpec
    from megarl.training.learner import LearnerSpec
    from megarl.training.megatron import check_spec

    rollout = recipe.rollout
    auto_dtype, auto_engine = ("bfloat16", "sglang") if device == "cuda" else ("float32", "transformers")
    dtype = auto_dtype if recipe.model.dtype == "auto" else recipe.model.dtype
    name = auto_engine if rollout.engine == "auto" else rollout.engine
    engine = EngineSpec(
        folder.path,
        folder.architecture,
        dtype,
        device,
        rollout.tp,
        longest,
        rollout.memory_fraction,
        rollout.engine_args,
    )
    actor = LearnerSpec(folder, recipe.actor, dtype, device, sampling)
    ENGINES[name].check(engine)
    check_spec(actor)
    return actor, name, engine
