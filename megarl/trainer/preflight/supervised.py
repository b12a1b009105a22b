"""Checks the recipe of `megarl sft`, and builds its job, with the conversations as tokenised samples."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from megarl.agents.tools.toolbox import describe_tools, schemas_of
from megarl.cluster.devices import DeviceKind
from megarl.cluster.launch import find_devices
from megarl.config.checks import keys_for_rl
from megarl.config.schema import Recipe
from megarl.data.images.settings import with_images_decided
from megarl.data.overlap import overlap_warnings
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError
from megarl.learners.backends import check_spec
from megarl.learners.learner import LearnerSpec
from megarl.models.architecture import Architecture
from megarl.planner.layouts import suggesting_layouts
from megarl.planner.models import with_its_tower
from megarl.planner.shortcuts import packing_notices
from megarl.planner.validation import check_models
from megarl.trainer.preflight.examples import Example, ExampleMaker, ReadEntry, read_entries
from megarl.trainer.preflight.prepare import warn_of_memory, without_dpo
from megarl.trainer.preflight.prompts import tokenizer_of
from megarl.trainer.preflight.roles import open_actor
from megarl.trainer.preflight.sizes import check_vocabulary
from megarl.trajectory import Sampling
from megarl.weights.files.folder import ModelFolder, find_architecture, open_folder

Files = tuple[list[ReadEntry], list[ReadEntry]]  # of `data.train` and of `data.val`


@dataclass(frozen=True)
class SupervisedJob:
    recipe: Recipe
    steps: int
    tokenizer: Tokenizer
    train: list[Example]
    val: list[Example]
    actor: LearnerSpec
    sizes: list[int]  # how many of `train` each file gave


def check_sft_inputs(recipe: Recipe) -> tuple[Files, Architecture]:
    """Check and return the conversations and the model's sizes. It needs no device or weights. Raises InputError."""
    files = read_entries(recipe, "train"), read_entries(recipe, "val")
    architecture = find_architecture(
        recipe.model.path, "model.path", recipe.actor.backend, recipe.model.override_config
    )
    architecture = with_its_tower(recipe, "actor", architecture)
    with suggesting_layouts(with_engines=False):
        check_models(recipe, {"actor": architecture}, with_engines=False)
    return files, architecture


def prepare_sft(recipe: Recipe, notice: Callable[[str], None]) -> SupervisedJob:
    """Check an SFT recipe against its files and this machine, and return its job. Raises InputError."""
    recipe = with_images_decided(without_dpo(recipe, notice))
    files, architecture = check_sft_inputs(recipe)
    device = find_devices(recipe.cluster)
    warn_of_memory(recipe, {"actor": architecture}, device, notice, sft=True)
    return build_sft_job(recipe, files, open_actor(recipe, architecture, open_folder), device, notice)


def build_sft_job(
    recipe: Recipe,
    files: Files,
    folder: ModelFolder,
    device: DeviceKind,
    notice: Callable[[str], None],
) -> SupervisedJob:
    """Build the job: the part of `prepare_sft` that ignores this machine's devices. Raises InputError."""
    actor, tokenizer = actor_and_tokenizer(recipe, folder, device, notice)
    longest = recipe.actor.longest_conversation(actor.architecture.context)
    maker = ExampleMaker(tokenizer, schemas_of(describe_tools(recipe.agent, recipe.sandbox)), longest, notice)
    train, val = maker.of_entries("data.train", files[0]), maker.of_entries("data.val", files[1])
    texts = (part for example in train.all + val.all for sample in example for part in (sample.prompt, sample.response))
    check_vocabulary(actor.architecture, texts)
    if recipe.data.weights and not all(train.sizes):
        raise InputError(
            f"no conversation of {recipe.data.train[train.sizes.index(0)]} fits, so it cannot have a weight"
        )
    for text in overlap_warnings(train.keys, val.keys):
        notice(text)
    if unused := keys_for_rl(recipe):
        notice(f"Supervised training does not use {', '.join(unused)}")
    steps = recipe.run.total_steps(len(train.all))
    return SupervisedJob(recipe, steps, tokenizer, train.all, val.all, actor, train.sizes)


def actor_and_tokenizer(
    recipe: Recipe, folder: ModelFolder, device: DeviceKind, notice: Callable[[str], None]
) -> tuple[LearnerSpec, Tokenizer]:
    """Return the actor's spec and its tokenizer, for a run that has no engine. Raises InputError."""
    tokenizer = tokenizer_of(recipe, folder.tokenizer_path, notice)
    folder = replace(folder, tokenizer_changes=tokenizer.changes())
    actor = LearnerSpec(
        folder, recipe.actor, recipe.model.dtype_on(device), device, Sampling(1.0, 0, ()), seed=recipe.run.seed
    )
    actor = replace(actor, images=tokenizer.images)
    check_spec(actor)
    for text in (*folder.notices(), *packing_notices(recipe, {"actor": folder.architecture_in_run})):
        notice(text)
    return actor, tokenizer
