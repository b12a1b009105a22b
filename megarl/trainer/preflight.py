"""All that can be checked before a worker starts, cheapest first, ending in a `Job` that is ready to run."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Literal

from megarl.agents.toolbox import describe_tools, schemas_of
from megarl.cluster.devices import DeviceKind, disable_expandable_segments
from megarl.cluster.launch import find_devices
from megarl.config.algorithm import BUILT_IN
from megarl.config.placement import Placement, parallel_of, place
from megarl.config.plugins import load_function
from megarl.config.reward import JudgeConfig
from megarl.config.schema import Recipe, RolloutConfig
from megarl.data.adaptive import AdaptiveStream
from megarl.data.conversations import Conversation, read_conversations
from megarl.data.rows import Row
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError
from megarl.rewards import code
from megarl.rewards.sandbox import sandbox_obstacle
from megarl.trainer.prompts import PromptMaker, read_checked
from megarl.trainer.sizes import check_learner_sizes, check_tokens, check_tp, context_of
from megarl.trajectory import Prompt, Sampling
from megarl.weights.architecture import Architecture
from megarl.weights.folder import ModelFolder, find_architecture, open_folder

if TYPE_CHECKING:
    from megarl.agents.runner import RunnerSpec
    from megarl.rollout.engine import EngineSpec
    from megarl.training.learner import LearnerSpec

_CALL_ENDS = ("<|call|>", "<|return|>", "<|eom_id|>")  # they end a turn, whether or not a model's settings say so


@dataclass(frozen=True)
class ServedJudgeSpec:
    engine: "EngineSpec"
    tokenizer: Tokenizer
    sampling: Sampling
    max_prompt_tokens: int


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
    new_stream: Callable[[], AdaptiveStream[Prompt]]  # of `train`, from its start
    agents: "RunnerSpec | None" = None  # None: every episode is a single turn
    others: tuple["LearnerSpec", ...] = ()  # the reference, critic, reward model and judge, where they are needed
    reward_tokenizer: Tokenizer | None = None
    judge: ServedJudgeSpec | None = None

    @property
    def placement(self) -> Placement:
        return place(self.recipe)

    def resuming(self) -> "Job":
        """A checkpoint will fill the models that are trained. The reference still comes from `model.path`."""
        actor, *others = (replace(spec, resuming=not spec.frozen) for spec in (self.actor, *self.others))
        return replace(self, actor=actor, others=tuple(others))


def check_inputs(recipe: Recipe) -> tuple[list[list[Row]], list[list[Row]], Architecture]:
    """Each data file's rows, and the model's sizes. It needs no torch, device or weights, so it suits a login node."""
    train_rows, val_rows = read_checked(recipe.data.train, recipe), read_checked(recipe.data.val or [], recipe)
    architecture = find_architecture(recipe.model.path)
    check_learner_sizes("actor", recipe.actor.parallel, architecture)
    check_tp("rollout.tp", recipe.rollout.tp, architecture, megatron=False)
    check_learner_sizes("reference", parallel_of(recipe, "reference"), architecture)
    return train_rows, val_rows, architecture


def check_sft_inputs(recipe: Recipe) -> tuple[dict[str, list[list[Conversation]]], Architecture]:
    given = {"data.train": recipe.data.train, "data.val": recipe.data.val or []}
    files = {key: [read_conversations([file]) for file in own] for key, own in given.items()}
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
    tools = describe_tools(recipe.agent, recipe.sandbox)
    maker = PromptMaker(recipe, tokenizer, schemas_of(tools), notice)
    files = maker.of_files("data.train", train_rows)
    train, val = ([p for own in found for p in own] for found in (files, maker.of_files("data.val", val_rows)))
    longest = check_tokens(recipe, architecture, train + val)
    _check_sandbox(recipe, train + val, notice)

    make = partial(maker.of_record, limit=longest - recipe.rollout.max_response_tokens)
    new_stream = partial(AdaptiveStream, train, list(map(len, files)), recipe.data, recipe.run.seed, make)
    if recipe.data.sampler or recipe.data.generator:  # so that one that cannot work says so now
        (trial := new_stream()).draw(recipe.run.prompts_per_step)
        trial.state()
    if recipe.agent.max_turns == 1 and (recipe.agent.command or recipe.agent.own_loops):
        notice("agent.max_turns=1: your agent will be refused a second turn")
    ends = end_tokens(folder, tokenizer, recipe.agent.multi_turn)
    rollout, steps = recipe.rollout, recipe.run.total_steps(len(train))
    sampling = Sampling(rollout.temperature, rollout.max_response_tokens, () if rollout.ignore_eos else ends)
    job = Job(recipe, steps, tokenizer, train, val, *_specs(recipe, folder, device, sampling, longest), new_stream)
    sglang_on_gpu = job.engine_name == "sglang" and device == "cuda"
    if not sglang_on_gpu and recipe.rollout.memory_fraction != RolloutConfig().memory_fraction:
        notice("rollout.memory_fraction has no effect here: it applies to SGLang on a GPU")
    _check_own_functions(recipe)
    if recipe.agent.multi_turn:
        from megarl.agents.runner import RunnerSpec

        job = replace(job, agents=RunnerSpec(recipe.agent, recipe.sandbox, tokenizer, tools, ends, longest).checked())
    job = replace(job, others=tuple(_other_roles(job, train + val)))
    if (judge := recipe.reward.judge) is not None and judge.url is None:
        job = _with_served_judge(job, judge)
    return job if recipe.reward.model is None else _with_reward_model(job, recipe.reward.model)


def end_tokens(folder: ModelFolder, tokenizer: Tokenizer, multi_turn: bool) -> tuple[int, ...]:
    ends = {*folder.stop_tokens(), tokenizer.eos_token, *map(tokenizer.token, _CALL_ENDS if multi_turn else ())}
    return tuple(sorted(token for token in ends if token is not None))


def _check_sandbox(recipe: Recipe, prompts: list[Prompt], notice: Callable[[str], None]) -> None:
    scores_code = recipe.reward.uses_built_in and any(prompt.data_source in code.SOURCES for prompt in prompts)
    runs_code = scores_code or any(entry.use == "python" for entry in recipe.agent.tools or [])
    if runs_code and (obstacle := sandbox_obstacle(recipe.sandbox)):
        notice(f"Warning: the model's code will run unsandboxed, with this user's rights, since {obstacle}")


def _with_served_judge(job: Job, config: JudgeConfig) -> Job:
    from megarl.rollout.backends import ENGINES

    key = "reward.judge.model"
    model = find_architecture(config.model, key)
    if model.scalar_head:
        raise InputError(f"{key}={config.model} is a sequence classifier; give it as reward.model")
    check_learner_sizes(f"for {key}, actor", job.recipe.actor.parallel, model)
    check_tp("reward.judge.tp", config.tp, model, megatron=False)
    if config.tp > 1 and ENGINES[job.engine_name].embedded:
        raise InputError(f"reward.judge.tp={config.tp} needs rollout.engine=sglang")
    room = min(config.max_prompt_tokens, context_of(model) - config.max_tokens)
    if room < 1:
        raise InputError(f"reward.judge.max_tokens={config.max_tokens} leaves the judge no room for its prompt")
    if config.parse:
        load_function("reward.judge.parse", config.parse)
    folder = open_folder(config.model, model, key)
    tokenizer, offloaded = Tokenizer(folder.path, {}), job.actor.config.model_copy(update={"offload": True})
    learner = replace(job.actor, role="judge", model=folder, config=offloaded, frozen=True, alone=False)
    sizes = {
        "tp": config.tp,
        "max_sequence_tokens": room + config.max_tokens,
        "memory_fraction": config.memory_fraction,
    }
    engine = replace(job.engine, folder=folder.path, architecture=model, metrics=False, **sizes)  # type: ignore[arg-type]
    sampling = Sampling(0.0, config.max_tokens, end_tokens(folder, tokenizer, multi_turn=False))
    return replace(job, others=(*job.others, learner), judge=ServedJudgeSpec(engine, tokenizer, sampling, room))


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
        if (longest := job.engine.max_sequence_tokens) > check_tokens(recipe, architecture, prompts):
            raise InputError(f"critic.path={critic.path} cannot read {longest} tokens; lower data.max_prompt_tokens")
        folder = open_folder(critic.path, architecture, "critic.path")
        if architecture.vocab < job.actor.architecture.vocab or not job.tokenizer.has_the_vocabulary_of(folder.path):
            raise InputError(f"critic.path={critic.path} must have model.path's vocabulary, since it reads its tokens")
    check_learner_sizes("critic", critic.parallel, folder.architecture)
    spec = replace(job.actor, role="critic", model=folder, config=critic, alone="critic" in job.placement.pools)
    check_spec(spec)
    yield spec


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
        recipe.run.prometheus,
    )
    actor = LearnerSpec(folder, recipe.actor, dtype, device, sampling, alone=recipe.cluster.placement == "split")
    ENGINES[name].check(engine)
    check_spec(actor)
    return actor, name, engine
