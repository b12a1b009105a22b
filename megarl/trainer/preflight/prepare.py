"""Checks an RL recipe before any worker starts, the cheapest checks first, and builds its `Job`."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from megarl.agents.tools.toolbox import describe_tools, schemas_of
from megarl.cluster.devices import DeviceKind, disable_expandable_segments
from megarl.cluster.launch import find_devices
from megarl.cluster.memory import free_host_bytes
from megarl.config.algorithm import BUILT_IN
from megarl.config.plugins import load_function
from megarl.config.rollout import MAX_ALLOWED_TOKENS
from megarl.config.schema import Recipe
from megarl.data.images.settings import with_images_decided
from megarl.data.overlap import overlap_warnings
from megarl.data.stream import PromptStream
from megarl.errors import InputError
from megarl.planner.hardware import GPUS, local_gpu, named_device
from megarl.planner.layouts import suggesting_layouts
from megarl.planner.models import Models, recipe_models
from megarl.planner.phases import Budget
from megarl.planner.plan import memory_warning
from megarl.planner.shortcuts import packing_notices
from megarl.planner.validation import check_device, check_engine, check_models, fp8_notice
from megarl.rewards import code
from megarl.rewards.sandbox import why_no_sandbox
from megarl.trainer.preflight.job import Job
from megarl.trainer.preflight.prompts import Files, PromptMaker, checked_files, scored_as, tokenizer_of
from megarl.trainer.preflight.roles import OpenModel, end_tokens, open_actor, with_other_roles
from megarl.trainer.preflight.sizes import check_tokens, check_validation_tokens, harmless_tokens
from megarl.trajectory import Prompt, Sampling
from megarl.weights.files.folder import ModelFolder, open_folder

if TYPE_CHECKING:
    from megarl.learners.learner import LearnerSpec
    from megarl.rollout.engine import EngineSpec


_ROWS_BEFORE_THE_MODEL = 2000  # of each file. Tokenising checks the rest
_SHARE_OF_AN_UNKNOWN_GPU = 0.7  # the most for the engine, if the driver's machine has no GPU to plan with


def check_inputs(recipe: Recipe, rows: int | None = None) -> tuple[Files, Files, Models]:
    """Check the data files and the models' sizes, and return them.

    It needs no device or weights, so it suits a login node.
    """
    train_files, val_files = checked_files(recipe, "train", rows), checked_files(recipe, "val", rows)
    models = recipe_models(recipe, offline=False)
    with suggesting_layouts():
        check_models(recipe, models)
    return train_files, val_files, models


def prepare(recipe: Recipe, notice: Callable[[str], None], trains: bool = True) -> Job:
    """Check an RL recipe against its files and this machine, and return its job. Raises InputError."""
    recipe = with_images_decided(recipe)
    train_files, val_files, models = check_inputs(recipe, _ROWS_BEFORE_THE_MODEL)
    data = recipe.data
    if not trains and data.train == data.val and not (data.weights or data.sampler or data.generator):
        train_files = []  # an evaluation's recipe had none, and they would all count as leaked into validation
    if recipe.rollout.engine != "transformers":
        for variable in disable_expandable_segments():
            notice(
                f"Removed expandable_segments from {variable}: the engine's memory release fails with it. "
                "The trainer still uses it"
            )
    device = find_devices(recipe.cluster)
    check_engine(recipe, recipe.rollout.capabilities_on(device))
    warn_of_memory(recipe, models, device, notice)
    job = build_job(recipe, train_files, val_files, models, device, open_folder, notice)
    _check_sandbox(recipe, job.scored_prompts, notice)
    return job


def without_dpo(recipe: Recipe, notice: Callable[[str], None]) -> Recipe:
    """Drop the `dpo` section for another command, so that one recipe can serve several."""
    if recipe.dpo is not None:
        notice("The `dpo` section is read only by `megarl dpo`")
    return recipe.model_copy(update={"dpo": None})


def warn_of_memory(
    recipe: Recipe, models: Models, device: DeviceKind, notice: Callable[[str], None], sft: bool = False
) -> None:
    hardware = named_device("cpu") if device == "cpu" else local_gpu()  # a cluster's head may have none to go by
    if hardware and (warning := memory_warning(recipe, models, hardware, free_host_bytes(), sft)):
        notice(warning)


def build_job(
    recipe: Recipe,
    train_files: Files,
    val_files: Files,
    models: Models,
    device: DeviceKind,
    open_model: OpenModel,
    notice: Callable[[str], None],
) -> Job:
    """Tokenise the data and build the job: the part of `prepare` that ignores this machine's devices.

    Raises InputError.
    """
    architecture, recipe = models["actor"], _with_distillations_reward(recipe, notice)
    folder = open_actor(recipe, architecture, open_model)
    for text in (*folder.notices(), *packing_notices(recipe, models)):
        notice(text)
    tokenizer = tokenizer_of(recipe, folder.tokenizer_path, notice)
    folder = replace(folder, tokenizer_changes=tokenizer.changes())
    tools = describe_tools(recipe.agent, recipe.sandbox)
    maker = PromptMaker(recipe, tokenizer, schemas_of(tools), notice, harmless_tokens(recipe, models, tokenizer))
    train, val = maker.of_files("data.train", train_files), maker.of_files("data.val", val_files)
    for text in overlap_warnings(train.keys, val.keys):
        notice(text)
    longest = check_tokens(recipe, architecture, train, val)

    make = partial(maker.of_record, limit=longest - recipe.rollout.max_response_tokens)
    new_stream = partial(PromptStream, train, [part.kept for part in train.parts], recipe.data, recipe.run.seed, make)
    if recipe.data.sampler or recipe.data.generator:  # so that one that cannot work says so now
        trial = new_stream()
        trial.draw(recipe.run.prompts_per_step)
        trial.state()
    if recipe.agent.max_turns == 1 and recipe.agent.brings_own_agent:
        notice("agent.max_turns=1: your agent will be refused a second turn")
    ends = end_tokens(folder, tokenizer, recipe.agent.multi_turn)
    rollout, steps = recipe.rollout, recipe.run.total_steps(len(train))
    longest_of_all = check_validation_tokens(recipe, architecture, val, longest)
    actor, engine = _specs(recipe, folder, device, _sampling(recipe, ends), longest_of_all)
    actor, engine = replace(actor, images=tokenizer.images), replace(engine, images=tokenizer.images)
    engine = replace(engine, most_requests=_most_requests(recipe, len(val)))
    engine = replace(engine, tokenizer=tokenizer) if rollout.stop else engine
    takes_a_share = not rollout.capabilities_on(device).embedded and device == "cuda"
    if takes_a_share:
        engine = replace(engine, memory_fraction=_engine_share(recipe, models, notice))
    job = Job(recipe, steps, tokenizer, train, val, actor, engine, new_stream)
    if not takes_a_share and rollout.memory_fraction != "auto":
        notice("rollout.memory_fraction has no effect here: it applies to SGLang and vLLM on a GPU")
    if unquantised := fp8_notice(recipe, architecture):
        notice(unquantised)
    _check_own_functions(recipe)
    if recipe.agent.multi_turn:
        from megarl.agents.runner import RunnerSpec

        blocked = recipe.cluster.devices == 1 and rollout.extra_prompts > 0
        agents = RunnerSpec(recipe.agent, recipe.sandbox, tokenizer, tools, ends, longest, blocked)
        job = replace(job, agents=agents.checked())
    return with_other_roles(job, models, open_model, longest, notice)


def _with_distillations_reward(recipe: Recipe, notice: Callable[[str], None]) -> Recipe:
    """Say what the reward is for in a run that does not train on it, and drop built-in scorers that cannot work."""
    if recipe.algorithm.trains_on_reward or recipe.data.val is None:
        return recipe
    recipe = scored_as(recipe, "val")
    if recipe.reward.scores_answers:
        notice("The reward scores only validation. To train on it beside the teacher, set algorithm.advantage=grpo")
    else:
        notice("No scorer applies to data.val, so validation measures only the KL to the teacher")
    return recipe


def _sampling(recipe: Recipe, end_tokens: tuple[int, ...]) -> Sampling:
    rollout = recipe.rollout
    return Sampling(
        rollout.temperature,
        rollout.max_response_tokens,
        stop_tokens=() if rollout.ignore_eos else end_tokens,
        routes=recipe.algorithm.routing_replay,
        top_k=MAX_ALLOWED_TOKENS if rollout.truncates and rollout.top_k < 0 else rollout.top_k,
        top_p=rollout.top_p,
        allowed_sets=rollout.truncates,
        stop_strings=tuple(rollout.stop),
    )


def _engine_share(recipe: Recipe, models: Models, notice: Callable[[str], None]) -> float:
    """Resolve `rollout.memory_fraction`. Raises InputError if this machine's GPU cannot run the engine."""
    if gpu := local_gpu():
        check_device(recipe, gpu)
        return Budget(recipe, models, gpu).memory_fraction
    if recipe.rollout.memory_fraction != "auto":
        return recipe.rollout.memory_fraction
    share = min(Budget(recipe, models, GPUS["h100"]).memory_fraction, _SHARE_OF_AN_UNKNOWN_GPU)
    notice(f"rollout.memory_fraction is {share}, as for GPUs of 80 GB, since this machine has none to plan with")
    return share


def _check_sandbox(recipe: Recipe, prompts: list[Prompt], notice: Callable[[str], None]) -> None:
    scores_code = recipe.reward.uses_built_in and any(prompt.data_source in code.SOURCES for prompt in prompts)
    runs_code = scores_code or any(entry.use == "python" for entry in recipe.agent.tools or [])
    if runs_code and (problem := why_no_sandbox(recipe.sandbox)):
        notice(f"Warning: the model's code will run unsandboxed, with this user's rights, since {problem}")


def _check_own_functions(recipe: Recipe) -> None:
    for part, built_in in BUILT_IN.items():
        if (reference := getattr(recipe.algorithm, part)) not in built_in:
            try:
                inspect.signature(load_function(f"algorithm.{part}", reference)).bind(None, None)
            except TypeError as error:
                raise InputError(f"algorithm.{part}={reference} must take two arguments: {error}") from None


def engine_spec(recipe: Recipe, folder: ModelFolder, device: DeviceKind, longest: int) -> "EngineSpec":
    from megarl.rollout.engine import EngineSpec

    rollout = recipe.rollout
    return EngineSpec(
        rollout.engine_on(device),
        folder.path,
        folder.architecture_in_run,
        recipe.model.dtype_on(device),
        device,
        rollout.parallel,
        longest,
        _SHARE_OF_AN_UNKNOWN_GPU if rollout.memory_fraction == "auto" else rollout.memory_fraction,
        rollout.engine_args,
        recipe.run.prometheus,
        recipe.algorithm.routing_replay,
        _max_in_flight(recipe, device),
        fp8=rollout.quantization == "fp8",
        allowed_sets=rollout.truncates,
        tower_source=folder.tower_source,
    )


def _most_requests(recipe: Recipe, validation_rows: int) -> int:
    rollout = recipe.rollout
    answers = rollout.samples_per_prompt + (1 if recipe.algorithm.advantage == "remax" else 0)
    return max(recipe.prompts_under_way * answers, validation_rows * rollout.val.samples_per_prompt)


def _max_in_flight(recipe: Recipe, device: DeviceKind) -> int | None:
    """Return how many requests a replica gets at once: a few more than it runs, so that it never waits for the next."""
    rollout = recipe.rollout
    engine = rollout.capabilities_on(device)
    if rollout.max_in_flight or (engine.embedded and recipe.keeps_order_on(device)):
        return rollout.max_in_flight  # with none, an embedded engine's batches do not depend on timing
    running = rollout.running_requests_on(device)
    return running + running // 4


def _specs(
    recipe: Recipe, folder: ModelFolder, device: DeviceKind, sampling: Sampling, longest: int
) -> tuple["LearnerSpec", "EngineSpec"]:
    from megarl.learners.backends import check_spec
    from megarl.learners.learner import LearnerSpec
    from megarl.rollout.backends import ENGINES

    engine, alone = engine_spec(recipe, folder, device, longest), recipe.cluster.placement == "split"
    actor = LearnerSpec(folder, recipe.actor, engine.dtype, device, sampling, alone=alone, seed=recipe.run.seed)
    ENGINES[engine.name].check(engine)
    check_spec(actor)
    return actor, engine
