"""A plan as plain values, which `megarl plan` prints and `megarl train` warns from."""

from typing import Any

from megarl.config.checks import check_layout
from megarl.config.placement import parallel_of
from megarl.config.roles import role_named
from megarl.config.schema import Recipe
from megarl.errors import InputError
from megarl.planner.changes import as_overrides, changed
from megarl.planner.hardware import Device
from megarl.planner.models import Models, recipe_models
from megarl.planner.phases import PARTS, Budget, Phase
from megarl.planner.reserves import RESERVES
from megarl.planner.search import remedies, search
from megarl.planner.shortcuts import packing_notices
from megarl.planner.timing import step_time
from megarl.planner.validation import check_device, check_engine, check_models, fp8_notice
from megarl.weights.sync.spec import SyncSpec


def make_plan(
    recipe: Recipe, device: Device, host_memory: int | None = None, searching: bool = False, sft: bool = False
) -> dict[str, Any]:
    """Return what `megarl plan` prints: the placement, each phase's memory, the time, whether the run fits, and advice.

    Raises InputError. With `searching`, it is the plan of the best layout that fits, if one does.

    With `sft` it is the plan of `megarl sft`, and otherwise of `megarl train`.
    """
    models = recipe_models(recipe, sft=sft)
    response, context = recipe.rollout.max_response_tokens, models["actor"].context
    if not sft and response >= context:
        raise InputError(f"rollout.max_response_tokens={response} leaves no room for a prompt in the model's {context}")
    ranked = search(recipe, models, device, host_memory, sft) if searching else []
    recipe = changed(recipe, ranked[0].changes) if ranked else recipe
    check_layout(recipe, with_engines=not sft)
    check_models(recipe, models, with_engines=not sft)
    budget = Budget(recipe, models, device, sft)
    if not sft:
        check_engine(recipe, budget.engine)
        check_device(recipe, device)
    problems = budget.problems(host_memory)
    advice = remedies(recipe, models, device, host_memory, sft) if problems and not searching else []
    if problems and not advice and not searching:
        advice = [candidate.changes for candidate in search(recipe, models, device, host_memory, sft)[:1]]
    sizes = recipe.actor, recipe.rollout.parallel, budget.engine.name, recipe.rollout.quantization == "fp8"
    unquantised = None if sft else fp8_notice(recipe, models["actor"])
    plan = {
        "model": recipe.model.path,
        "family": models["actor"].family,
        "dtype": budget.dtype,
        "parameters": models["actor"].parameter_count(),
        "devices": recipe.cluster.devices,
        "nodes": recipe.cluster.nodes,
        "device": device.name,
        "device_bytes": device.memory,
        "fits": not problems,
        "problems": problems,
        "advice": [as_overrides(changes) for changes in advice],
        "notices": [*packing_notices(recipe, budget.models), *filter(None, [unquantised])],
        "batch": _batch(budget),
        "placement": _placement(budget),
        "phases": [_phase(phase) for phase in budget.phases],
        "sequences_in_cache": budget.sequences_in_cache(),
        "host_bytes": budget.host_bytes(),
        "sync_bytes": 0 if sft else SyncSpec(models["actor"], budget.dtype, budget.placement, *sizes).minimum_bytes(),
        "seconds": step_time(budget)._asdict(),
    }
    layouts = [
        {
            "overrides": as_overrides(candidate.changes),
            "seconds": candidate.time._asdict(),
            "communication": candidate.update.communication,
            "bubble": candidate.update.bubble,
            "extra": candidate.update.extra,
        }
        for candidate in ranked
    ]
    return plan | ({"layouts": layouts} if searching else {})


def memory_warning(
    recipe: Recipe, models: Models, device: Device, host_memory: int | None, sft: bool = False
) -> str | None:
    if not (problems := Budget(recipe, models, device, sft).problems(host_memory)):
        return None
    if found := remedies(recipe, models, device, host_memory, sft):
        advice = f"try {as_overrides(found[0])}"
    else:
        advice = "see `megarl plan --sft --search`" if sft else "see `megarl plan --search`"
    return f"Warning: by estimate this run does not fit: {'; '.join([*problems, advice])}"


def _phase(phase: Phase) -> dict[str, Any]:
    """Return a phase as plain values. `reserve` is all but the run's own tensors, and `reserves` has its terms."""
    return {
        "phase": phase.name,
        "pool": phase.pool,
        **{part: phase.parts[part] for part in PARTS},
        "reserve": phase.total - phase.tensors,
        "reserves": {name: phase.parts[name] for name in RESERVES},
        "total": phase.total,
    }


def _batch(budget: Budget) -> dict[str, int]:
    run, work = budget.recipe.run, budget.work("actor")
    return {
        "prompts": run.prompts_per_step,
        "samples_per_prompt": budget.samples // run.prompts_per_step,
        "samples": budget.samples,
        "updates": 1 if budget.sft else run.updates_per_step * run.passes_per_step,
        "samples_per_update": budget.samples // budget.updates,
        "longest_tokens": budget.longest,
        "micro_batches": work.micro_batches,
        "micro_batch_tokens": work.tokens,
    }


def _placement(budget: Budget) -> dict[str, dict[str, Any]]:
    recipe, found = budget.recipe, {}
    roles = [role for role in budget.models if not role_named(role).served or role in budget.placement.pools]
    for role in roles if budget.sft else [*roles, "rollout"]:
        pool = budget.placement.of(role)
        if role == "rollout":
            sizes = {
                "engine": budget.engine.name,
                **recipe.rollout.parallel.sizes(),
                "replicas": len(pool) // recipe.rollout.tp,
            }
            sizes |= {"memory_fraction": budget.memory_fraction} if budget.takes_a_share else {}
        elif role_named(role).served:
            tp = parallel_of(recipe, role).tp
            sizes = {"engine": budget.engine.name, "tp": tp, "replicas": len(pool) // tp}
        else:
            parallel = parallel_of(recipe, role)
            sizes = parallel.model_dump(exclude={"first_layers", "last_layers"}) | {"dp": budget.copies(role)}
            sizes["layers"] = parallel.chunks(len(budget.models[role].layers))
        found[role] = {"first_device": pool[0], "devices": len(pool), **sizes}
    return found
