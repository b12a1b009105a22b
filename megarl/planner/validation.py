"""What in a model, or an engine, rules parallel sizes out."""

import math
from collections.abc import Callable

from megarl.config.parallel import EngineParallel, ParallelConfig
from megarl.config.placement import LayoutError, learner_config, parallel_of
from megarl.config.schema import Recipe
from megarl.errors import InputError
from megarl.models.architecture import Architecture
from megarl.planner.models import Models
from megarl.weights.adapters import adapted_tensors
from megarl.weights.layouts.cuts import heads_error, mlp_error
from megarl.weights.layouts.megatron import megatron_tp_error

_MAX_BUCKETS = 200_000


def check_models(recipe: Recipe, models: Models, with_engines: bool = True) -> None:
    """Raises InputError. A model on the actor's devices has the actor's sizes."""
    if recipe.algorithm.routing_replay and with_engines and not models["actor"].experts:
        raise InputError("algorithm.routing_replay has no effect on a model without experts")
    _check_bucket(recipe.cluster.bucket_mib, models["actor"])
    for role, model in models.items():
        if role in ("actor", "critic") and getattr(recipe, role).aux_loss_coef and not model.experts:
            raise InputError(f"{role}.aux_loss_coef has no effect on a model without experts")
        if lora := getattr(recipe, role).lora if role in ("actor", "critic") else None:
            adapted_tensors(model, lora, f"{role}.lora")
        if learner_config(recipe, role).backend == "fsdp":
            continue
        owner = role if role != "judge" and getattr(getattr(recipe, role), "devices", None) else "actor"
        parallel = parallel_of(recipe, owner)
        if problem := learner_layout_error(f"{owner}.parallel", parallel, model, guest=role != "actor"):
            raise LayoutError(problem if role == owner else f"for the {role} model, {problem}", recipe, owner)
    if with_engines and (problem := engine_layout_error("rollout", recipe.rollout.parallel, models["actor"])):
        raise LayoutError(problem, recipe, "rollout")
    if with_engines and recipe.rollout.engine != "auto":
        check_engine(recipe, recipe.rollout.engine)


def _check_bucket(mib: float, model: Architecture) -> None:
    """The plan of a sync or an export lists every bucket, so a tiny one for a large model would fill the memory."""
    least = model.parameter_count() * 2 / 2**20 / _MAX_BUCKETS
    if mib < least:
        raise InputError(
            f"cluster.bucket_mib={mib:g} would cut the model into over {_MAX_BUCKETS} buckets; "
            f"raise it to {math.ceil(least)} or more"
        )


def check_engine(recipe: Recipe, engine: str) -> None:
    """What SGLang offers, and another engine does not. Raises InputError."""
    (tp, ep, dp), temperatures = recipe.rollout.parallel, (recipe.rollout.temperature, recipe.rollout.val.temperature)
    if engine == "transformers" and tp > 1:
        raise InputError(
            f"rollout.tp={tp} needs rollout.engine=sglang or vllm; the transformers engine is not parallel"
        )
    lacking = {
        f"rollout.dp={dp}": dp > 1,
        f"rollout.ep={ep}, which is neither 1 nor rollout.tp,": ep not in (1, tp),
        f"rollout.tp={tp}, which is more than a node has,": tp > recipe.cluster.devices_per_node
        and recipe.cluster.nodes > 1,
        "a temperature below 0.01 or above 2": any(own and not 0.01 <= own <= 2 for own in temperatures),
        "algorithm.routing_replay": recipe.algorithm.routing_replay,
    }
    for what in (what for what, asked in lacking.items() if asked and engine == "vllm"):
        raise InputError(f"{what} is not offered with rollout.engine=vllm; use sglang")


def learner_layout_error(key: str, parallel: ParallelConfig, model: Architecture, guest: bool = False) -> str | None:
    """A `guest` without experts may have taken its `ep` from the actor, and ignores it."""
    if parallel.pp * parallel.vpp > model.layers:
        sizes = f"{key}.pp={parallel.pp}" + (f" x vpp={parallel.vpp}" if parallel.vpp > 1 else "")
        advice = f"vpp={model.layers // parallel.pp}" if parallel.pp <= model.layers else f"pp={model.layers}"
        return f"{sizes} is more than the model's {model.layers} layers; use at most {advice}"
    try:
        parallel.chunks(model.layers)
    except ValueError as error:
        return f"{key}.first_layers and last_layers do not fit: {error}"
    return _uncut(f"{key}.tp", parallel.tp, model.heads, lambda tp: megatron_tp_error(model, tp)) or (
        None if guest and not model.experts else _experts_error(f"{key}.ep", parallel.ep, model)
    )


def engine_layout_error(key: str, parallel: EngineParallel, model: Architecture) -> str | None:
    tp, ep, dp = parallel
    for name, size in (("ep", ep), ("dp", dp)):
        if tp % size:
            return f"{key}.{name}={size} does not divide {key}.tp={tp}, the devices of a replica"
    if dp > 1 and (model.family not in ("qwen3_moe", "deepseek_v3") or model.tied):
        return f"{key}.dp={dp} is for untied Qwen3-MoE and DeepSeek-V3 models; for this one, replicas do the same"

    def problem(tp: int) -> str | None:
        if (experts := model.experts) and tp > experts.count:  # SGLang refuses it
            return f"{experts.count} experts"
        if experts and experts.width % max(tp // ep, 1):
            return f"experts' width of {experts.width}"
        return heads_error(model, max(tp // dp, 1)) or (None if model.listed else mlp_error(model, tp))

    return _experts_error(f"{key}.ep", ep, model) or _uncut(
        f"{key}.tp", tp, model.heads * dp, problem, math.lcm(ep, dp)
    )


def _experts_error(key: str, ep: int, model: Architecture) -> str | None:
    if (experts := model.experts) is None:
        return f"{key}={ep} needs a model with experts; use 1" if ep > 1 else None
    return _uncut(key, ep, experts.count, lambda ep: f"{experts.count} experts" if experts.count % ep else None)


def _uncut(key: str, size: int, most: int, problem: Callable[[int], str | None], step: int = 1) -> str | None:
    if not (found := problem(size)):
        return None
    *others, last = [str(own) for own in range(step, most + 1, step) if not problem(own)] or ["other sizes"]
    return (
        f"{key}={size} does not divide the model's {found}; use {' or '.join(filter(None, [', '.join(others), last]))}"
    )
