"""All that can be checked before a worker starts, cheapest first, ending in a `Job` that is ready to run."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from megarl.cluster.devices import DeviceKind, disable_expandable_segments
from megarl.cluster.launch import find_devices
from megarl.config.algorithm import BUILT_IN
from megarl.config.placement import Placement, parallel_of, place
from megarl.config.plugins import load_function
from megarl.config.schema import Recipe, RolloutConfig
from megarl.data.conversations import Conversation, read_conversations
from megarl.data.rows import Row, read_rows
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError
from megarl.rewards.scorers import evaluate
from megarl.trainer.sizes import check_learner_sizes, check_tokens, check_tp
from megarl.trajectory import Prompt, Sampling
from megarl.weights.architecture import Architecture
from megarl.weights.folder import ModelFolder, find_architecture, open_folder

if TYPE_CHECKING:
    from megarl.rollout.engine import EngineSpec
    from megarl.training.learner import LearnerSpec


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
    others: tuple["LearnerSpec", ...] = ()  # the reference, critic and reward model, where they are needed
    reward_tokenizer: Tokenizer | None = None

    @property
    def placement(self) -> Placement:
        return place(self.recipe)

    def resuming(self) -> "Job":
        """A checkpoint will fill the models that are trained. The reference still comes from `model.path`."""
        actor, *others = (replace(spec, resuming=not spec.frozen) for spec in (self.actor, *self.others))
        return replace(self, actor=actor, others=tuple(others))


def check_inputs(recipe: Recipe) -> tuple[list[Row], list[Row], Architecture]:
    """The data, and the model's sizes. It needs no torch, device or weights, so it suits a login node."""
    train_rows, val_rows = read_rows(recipe.data.train), read_rows(recipe.data.val or [])
    if recipe.reward.function is None and recipe.reward.scorer_weight:
        _check_scorable(train_rows + val_rows)
    architecture = find_architecture(recipe.model.path)
    check_learner_sizes("actor", recipe.actor.parallel, architecture)
    check_tp("rollout.tp", recipe.rollout.tp, architecture, megatron=False)
    check_learner_sizes("reference", parallel_of(recipe, "reference"), architecture)
    return train_rows, val_rows, architecture


def check_sft_inputs(recipe: Recipe) -> tuple[dict[str, list[Conversation]], Architecture]:
    files = {"data.train": read_conversations(recipe.data.train), "data.val": read_conversations(recipe.data.val or [])}
    architecture = find_architecture(recipe.model.path)
    check_learner_sizes("actor", recipe.actor.parallel, architecture)
    return files, architecture


def prepare(recipe: Recipe, notice: Callable[[str], None]) -> Job:
    """Raises InputError."""
    train_rows, val_rows, architecture = check_inputs(recipe)
    if recipe.rollout.engine != "transformers":
        for variable in disable_expandable_segments():
            notice(f"Removed expandable_segments from {variable}: weight sync and SGLang's memory release fail with it")
    device = find_devices(recipe.cluster)

    folder = open_folder(recipe.model.path, architecture)
    tokenizer = Tokenizer(folder.path, recipe.data.chat_template_args)
    train = _tokenize("data.train", train_rows, tokenizer, recipe.data.max_prompt_tokens, notice)
    val = _tokenize("data.val", val_rows, tokenizer, recipe.data.max_prompt_tokens, notice) if val_rows else []
    longest = check_tokens(recipe, architecture, train + val)

    steps = recipe.run.total_steps(len(train))
    sampling = _sampling(recipe, folder, tokenizer)
    job = Job(recipe, steps, tokenizer, train, val, *_specs(recipe, folder, device, sampling, longest))
    sglang_on_gpu = job.engine_name == "sglang" and device == "cuda"
    if not sglang_on_gpu and recipe.rollout.memory_fraction != RolloutConfig().memory_fraction:
        notice("rollout.memory_fraction has no effect here: it applies to SGLang on a GPU")
    _check_own_functions(recipe)
    job = replace(job, others=tuple(_other_roles(job, train + val)))
    return job if recipe.reward.model is None else _with_reward_model(job, recipe.reward.model)


def _with_reward_model(job: Job, path: str) -> Job:
    architecture = find_architecture(path, "reward.model")
    if not architecture.scalar_head:
        raise InputError(f"reward.model={path} is a causal language model, not a sequence classifier")
    section = "reward" if job.recipe.reward.parallel else "for reward.model, actor"
    check_learner_sizes(section, parallel_of(job.recipe, "reward"), architecture)
    spec = replace(_frozen(job, "reward"), model=open_folder(path, architecture, "reward.model"))
    tokenizer = Tokenizer(spec.model.path, {})
    for prompt in job.train + job.val:  # its template must take every conversation
        tokenizer.render("reward.model", [*prompt.messages, {"role": "assistant", "content": ""}], for_generation=False)
    return replace(job, others=(*job.others, spec), reward_tokenizer=tokenizer)


def _frozen(job: Job, role: Literal["reference", "reward"]) -> "LearnerSpec":
    config = job.actor.config.model_copy(update={"parallel": parallel_of(job.recipe, role)})
    return replace(job.actor, role=role, config=config, frozen=True, alone=role in job.placement.pools)


def _check_own_functions(recipe: Recipe) -> None:
    for part, built_in in BUILT_IN.items():
        if (reference := getattr(recipe.algorithm, part)) not in built_in:
            try:
                inspect.signature(load_function(f"algorithm.{part}", reference)).bind(None, None)
            except TypeError as error:
                raise InputError(f"algorithm.{part}={reference} must take two arguments: {error}") from None


def _other_roles(job: Job, prompts: list[Prompt]) -> Iterator["LearnerSpec"]:
    from megarl.training.megatron import check_spec

    recipe, critic, folder = job.recipe, job.recipe.critic, job.actor.model
    if recipe.algorithm.kl_coef:
        yield _frozen(job, "reference")
    if critic is None:
        return
    if critic.warmup_steps >= job.steps:
        raise InputError(f"critic.warmup_steps={critic.warmup_steps} leaves none of the {job.steps} steps to the actor")
    if critic.path is not None:
        architecture = find_architecture(critic.path, "critic.path")
        check_tokens(recipe, architecture, prompts)
        folder = open_folder(critic.path, architecture, "critic.path")
        if architecture.vocab < job.actor.architecture.vocab or not job.tokenizer.has_the_vocabulary_of(folder.path):
            raise InputError(f"critic.path={critic.path} must have model.path's vocabulary, since it reads its tokens")
    check_learner_sizes("critic", critic.parallel, folder.architecture)
    spec = replace(job.actor, role="critic", model=folder, config=critic, alone="critic" in job.placement.pools)
    check_spec(spec)
    yield spec


def _check_scorable(rows: Sequence[Row]) -> None:
    for row in rows:
        try:
            evaluate(data_source=row.data_source, solution_str="", ground_truth=row.ground_truth)
        except InputError as error:
            raise InputError(f"{row.origin}: {error}") from None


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
    dtype, auto_engine = recipe.model.dtype_on(device), "sglang" if device == "cuda" else "transformers"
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
    actor = LearnerSpec(folder, recipe.actor, dtype, device, sampling, alone=recipe.cluster.placement == "split")
    ENGINES[name].check(engine)
    check_spec(actor)
    return actor, name, engine
