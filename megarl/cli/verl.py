"""`megarl verl`. How the work is split is never a reason to refuse, so the layout is made to work."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from megarl.cli.terminal import printable
from megarl.config import yaml_text
from megarl.config.checks import Command, check_layout, check_recipe
from megarl.config.loading import load_recipe, unchecked_recipe
from megarl.config.parallel import ParallelConfig
from megarl.config.placement import LayoutError
from megarl.config.schema import Recipe
from megarl.config.verl.translation import Translation, translate
from megarl.errors import InputError
from megarl.planner.hardware import likely_device
from megarl.planner.layouts import (
    Changes,
    as_overrides,
    changed,
    check_models,
    differing,
    nearest_layouts,
    parallel_changes,
)
from megarl.planner.models import recipe_models
from megarl.planner.phases import Budget
from megarl.planner.search import remedies, search
from megarl.weights.families import UnmappedError


def print_recipe(words: Sequence[str]) -> None:
    translation = translate(words)
    unchecked_recipe(translation.recipe)  # each value by itself
    remarks = [*_listing(translation), *(f"Left out, and refused in a run: {own}" for own in translation.mismatches)]
    remarks += ["Run this with `megarl eval`."] * translation.only_validates
    comments = "".join(f"# {line}\n" for remark in remarks for line in printable(remark).splitlines())
    print(yaml_text.dump(translation.recipe) + comments, end="")


def recipe_to_run(words: Sequence[str]) -> tuple[Recipe, Command]:
    translation = translate(words)
    if translation.mismatches:
        raise InputError("; ".join(translation.mismatches))
    recipe = load_recipe(translation.recipe, command="plan")
    _check_folder(Path(recipe.run.dir), translation.resumes)
    for line in _listing(translation):
        print(printable(line), flush=True)
    for changes, reason in _adjustments(recipe):
        print(printable(f"Using {as_overrides(changes)}, since {reason}"), flush=True)
        recipe = changed(recipe, changes)
    command: Command = "eval" if translation.only_validates else "train"
    check_recipe(recipe, command)
    return recipe, command


def _listing(translation: Translation) -> Iterator[str]:
    for reason, keys in translation.no_effect.items():
        wrapped = textwrap.wrap(" ".join(keys), 116, break_long_words=False, break_on_hyphens=False)
        yield "\n  ".join([f"No effect here, as {reason}:", *wrapped])


def _check_folder(folder: Path, resumes: bool) -> None:
    advice = "choose another trainer.default_local_dir or experiment_name"
    if resumes and (theirs := next(folder.glob("global_step_*"), None)):
        raise InputError(f"verl would resume from {theirs}, which megarl cannot read; {advice}")
    if not resumes and any(folder.glob("checkpoints/step_*")):
        raise InputError(f"trainer.resume_mode=disable, and megarl would resume the run in {folder}; {advice}")


def _adjustments(recipe: Recipe) -> Iterator[tuple[Changes, str]]:
    try:
        models = recipe_models(recipe, offline=False)
    except UnmappedError as error:
        sharded = differing(recipe, {"actor.backend": "fsdp"} | parallel_changes("actor", ParallelConfig()))
        sharded |= differing(recipe, {"actor.recompute": "full"}) if recipe.actor.recompute == "selective" else {}
        yield sharded, str(error).partition(";")[0]
        models = recipe_models(recipe := changed(recipe, sharded), offline=False)
    device = likely_device(recipe.cluster)
    if recipe.rollout.engine_on(device.kind) == "transformers" and recipe.rollout.tp > 1:
        yield (
            (single := differing(recipe, {f"rollout.{size}": 1 for size in ("tp", "ep", "dp")})),
            "this engine is not parallel",
        )
        recipe = changed(recipe, single)
    for _ in ("actor", "rollout"):
        try:
            check_layout(recipe)
            check_models(recipe, models)
        except LayoutError as error:
            if not (nearest := nearest_layouts(recipe, models, error.role)):
                raise
            yield nearest[0], str(error).partition(";")[0]
            recipe = changed(recipe, nearest[0])
    if device.kind == "cuda" and (problems := Budget(recipe, models, device).problems()):
        best = next((own.changes for own in search(recipe, models, device)), None)
        if found := best or next(iter(remedies(recipe, models, device)), None):
            yield found, f"by estimate {problems[0]}"
