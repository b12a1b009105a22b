"""Adapting a parallel layout that was written for another trainer, such as verl. No change alters the result."""

from collections.abc import Iterator

from megarl.config.checks import check_layout
from megarl.config.parallel import ParallelConfig
from megarl.config.placement import LayoutError
from megarl.config.schema import Recipe
from megarl.models.families.settings import NotOnMegatronError
from megarl.planner.changes import Changes, changed, differing, parallel_changes
from megarl.planner.hardware import likely_device
from megarl.planner.layouts import nearest_layouts
from megarl.planner.models import recipe_models
from megarl.planner.phases import Budget
from megarl.planner.search import remedies, search
from megarl.planner.validation import check_models


def adjustments(recipe: Recipe, sft: bool = False) -> Iterator[tuple[Changes, str]]:
    """Yield each change that the recipe needs in order to run here, with the reason for it."""
    try:
        models = recipe_models(recipe, offline=False, sft=sft)
    except NotOnMegatronError as error:
        sharded = differing(recipe, {"actor.backend": "fsdp"} | parallel_changes("actor", ParallelConfig()))
        sharded |= differing(recipe, {"actor.recompute": "full"}) if recipe.actor.recompute == "selective" else {}
        yield sharded, str(error).partition(";")[0]
        recipe = changed(recipe, sharded)
        models = recipe_models(recipe, offline=False, sft=sft)
    device = likely_device(recipe.cluster)
    if not sft and not recipe.rollout.capabilities_on(device.kind).tensor_parallel and recipe.rollout.tp > 1:
        single = differing(recipe, {f"rollout.{size}": 1 for size in ("tp", "ep", "dp")})
        yield single, "this engine is not parallel"
        recipe = changed(recipe, single)
    for _ in range(2):  # each turn corrects one layout: the actor's or the engines'
        try:
            check_layout(recipe, with_engines=not sft)
            check_models(recipe, models, with_engines=not sft)
        except LayoutError as error:
            if not (nearest := nearest_layouts(recipe, models, error.role, with_engines=not sft)):
                raise
            yield nearest[0], str(error).partition(";")[0]
            recipe = changed(recipe, nearest[0])
    if device.kind == "cuda" and (problems := Budget(recipe, models, device, sft).problems()):
        best = next((candidate.changes for candidate in search(recipe, models, device, sft=sft)), None)
        if found := best or next(iter(remedies(recipe, models, device, sft=sft)), None):
            yield found, f"by estimate {problems[0]}"
