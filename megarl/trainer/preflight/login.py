"""A run's checks on a machine that is not the run's own, such as a login node. They need no GPU and no weights."""

import asyncio
import re
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from megarl.cluster.devices import DeviceKind
from megarl.config.checks import OFFLINE, Command
from megarl.config.loading import FUNCTION_KEYS, places_of
from megarl.config.schema import Recipe
from megarl.data.images.settings import with_images_decided
from megarl.errors import InputError
from megarl.models.architecture import Architecture
from megarl.planner.hardware import GPUS, Device
from megarl.planner.layouts import suggesting_layouts
from megarl.planner.models import Models, recipe_models
from megarl.planner.phases import Budget
from megarl.planner.plan import memory_warning
from megarl.planner.validation import check_engine, check_models
from megarl.rollout.installation import EngineImportError
from megarl.trainer.preflight.job import Job
from megarl.trainer.preflight.prepare import build_job, check_inputs, without_dpo
from megarl.trainer.preflight.roles import open_actor
from megarl.weights.files.folder import ModelFolder, open_folder, open_settings

Notice = Callable[[str], None]


def check_run(recipe: Recipe, command: Command, device: DeviceKind, gpu: Device | None, notice: Notice) -> None:
    """Make every check that the run makes before it starts a worker, and check its memory. Raises InputError."""
    recipe = with_images_decided(recipe)
    if command == "sft":
        from megarl.trainer.preflight.supervised import build_sft_job, check_sft_inputs

        recipe = without_dpo(recipe, notice)
        files, architecture = check_sft_inputs(recipe)
        _check_memory(recipe, {"actor": architecture}, command, device, gpu, notice)
        build_sft_job(recipe, files, open_actor(recipe, architecture, _open_without_download), device, notice)
        return
    if command in OFFLINE:
        from megarl.trainer.preflight.pairs import build_pair_job, check_pair_inputs

        inputs = check_pair_inputs(recipe, command, notice)
        _check_memory(inputs.recipe, inputs.models, command, device, gpu, notice)
        build_pair_job(inputs, device, _open_without_download, notice)
        return
    train_files, val_files, models = check_inputs(recipe)
    check_engine(recipe, recipe.rollout.capabilities_on(device))
    _check_memory(recipe, models, command, device, gpu, notice)
    job = build_job(recipe, train_files, val_files, models, device, _open_without_download, notice)
    asyncio.run(_try_scorers(job, notice))


def check_run_in_container(
    recipe: Recipe, command: Command, device: DeviceKind, gpu: Device | None, notice: Notice
) -> None:
    """Make the checks that are possible outside the job's container, with its other paths and packages.

    Raises InputError.
    """
    _check_function_names(recipe)
    if command in ("sft", "reward-model"):
        recipe = without_dpo(recipe, notice)
    unchecked = "the data and the imports of your own functions"
    try:
        models = recipe_models(recipe, sft=command in OFFLINE)
    except InputError as error:
        notice(f"Not checked outside the container: {unchecked}, and all that needs the model's sizes ({error})")
        return
    if not _check_layout_and_engine(recipe, models, command, device):
        unchecked = f"rollout.engine_args, {unchecked}"
    _check_memory(recipe, models, command, device, gpu, notice)
    notice(f"Not checked outside the container: {unchecked}")


def check_for_doctor(recipe: Recipe, command: Command, device: DeviceKind, in_container: bool, notice: Notice) -> None:
    """Check the parallel layout and the engine, which are all that a doctor's trial keeps. Raises InputError."""
    try:
        models = recipe_models(recipe, sft=command in OFFLINE)
    except InputError as error:
        if not in_container:
            raise
        notice(f"Not checked outside the container: all that needs the model's sizes ({error})")
        return
    if not _check_layout_and_engine(recipe, models, command, device):
        notice("Not checked, since the engine is not installed here for that device: rollout.engine_args")


def _check_layout_and_engine(recipe: Recipe, models: Models, command: Command, device: DeviceKind) -> bool:
    """Check the parallel sizes and the engine's settings. Return False if the engine is not installed here."""
    with suggesting_layouts(with_engines=command not in OFFLINE):
        check_models(recipe, models, with_engines=command not in OFFLINE)
    if command in OFFLINE:
        return True
    engine = recipe.rollout.capabilities_on(device)
    check_engine(recipe, engine)
    if find_spec(engine.name) is None:
        return False
    try:
        _check_engine_arguments(recipe, models["actor"], device)
    except EngineImportError:  # a login node without a GPU may have the engine's installation for a CPU
        return False
    return True


def _check_memory(
    recipe: Recipe, models: Models, command: Command, device: DeviceKind, gpu: Device | None, notice: Notice
) -> None:
    """Refuse a run whose own tensors do not fit on the job's GPU or, if that is not known, on any GPU.

    The planner's reserves are rougher estimates, so a run that lacks room only for those draws a warning.
    """
    if device == "cpu":
        return
    sft, largest = command in OFFLINE, gpu or max(GPUS.values(), key=lambda known: known.memory)
    budget = Budget(recipe, models, largest, sft)
    if any(phase.tensors > largest.memory for phase in budget.phases) or not (sft or budget.sequences_in_cache()):
        which = f"On {gpu.name}s" if gpu else f"Even on {largest.name}s"
        problems = (memory_warning(recipe, models, largest, None, sft) or "").removeprefix("Warning: ")
        raise InputError(f"{which}, {problems}. To queue it all the same, give --force")
    likely = gpu or GPUS["h100"]
    if warning := memory_warning(recipe, models, likely, None, sft):
        advice = "" if gpu else ". Name the job's GPU with --device"
        notice(f"Warning: on {likely.name}s, {warning.removeprefix('Warning: ')}{advice}")


def _open_without_download(model: str, architecture: Architecture, key: str = "model.path") -> ModelFolder:
    """Open a model's folder. For a model on the hub, download only its settings and tokenizer."""
    if Path(model).is_dir():
        return open_folder(model, architecture, key)
    return open_settings(model, architecture, key)


async def _try_scorers(job: Job, notice: Notice) -> None:
    """Score a few prompts, to find a broken scorer. A remote judge is skipped, as only the job may reach it."""
    from megarl.rewards.pool import RewardPool
    from megarl.trainer.loops.rule_scoring import RuleScoring

    pool = RewardPool(job.recipe.reward, job.recipe.sandbox)
    async with pool.running():
        await RuleScoring(job.recipe, job.tokenizer, pool, None).try_out(job.scored_prompts, notice)


def _check_engine_arguments(recipe: Recipe, model: Architecture, device: DeviceKind) -> None:
    from megarl.rollout.backends import ENGINES
    from megarl.trainer.preflight.prepare import engine_spec

    spec = engine_spec(recipe, ModelFolder(Path(recipe.model.path), model, {}, {}), device, model.context)
    ENGINES[spec.name].check(spec)


def _check_function_names(recipe: Recipe) -> None:
    """Check that each user function in the working folder exists.

    The file is only read, as its imports may be missing.
    """
    tree = recipe.model_dump()
    for key in FUNCTION_KEYS:
        for holder, index in places_of(tree, key):
            file, _, name = str(holder[index]).rpartition(":")
            if not (file.endswith(".py") and Path(file).absolute().is_relative_to(Path.cwd())):
                continue
            if not Path(file).is_file():
                raise InputError(f"{key}: the file {file} does not exist")
            if not re.search(rf"\b{re.escape(name)}\b|import \*", Path(file).read_text(errors="replace")):
                raise InputError(f"{key}: {file} defines no function {name}")
