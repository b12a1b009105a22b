"""Checking a recipe's parallel sizes and options against its models and its engine."""

import functools
import math
from collections.abc import Callable
from typing import NoReturn

from megarl.config.engines import CAPABILITIES, EngineCapabilities
from megarl.config.parallel import EngineParallel, ParallelConfig
from megarl.config.placement import LayoutError, learner_config, parallel_of
from megarl.config.roles import role_named
from megarl.config.schema import LearnerConfig, LoraConfig, Recipe
from megarl.errors import InputError
from megarl.models.architecture import Architecture
from megarl.models.vision import SPLICED_NAMES
from megarl.planner.hardware import Device
from megarl.planner.models import Models
from megarl.weights.adapters import adapted_tensors
from megarl.weights.layouts.fp8 import BLOCK, quantised_tensors, unaligned_modules

_MAX_BUCKETS = 200_000


def check_models(recipe: Recipe, models: Models, with_engines: bool = True) -> None:
    """Raise InputError if an option or a parallel size of the recipe does not suit one of its models.

    A model that shares the actor's devices has the actor's parallel sizes.
    """
    if recipe.algorithm.routing_replay and with_engines and not models["actor"].expert_layers:
        raise InputError(_no_experts("algorithm.routing_replay", models["actor"]))
    if recipe.cluster.bucket_mib != "auto":
        _check_bucket(recipe.cluster.bucket_mib, models["actor"])
    for role, model in models.items():
        config = learner_config(recipe, role)
        if config.aux_loss_coef and not model.expert_layers:
            raise InputError(_no_experts(f"{role}.aux_loss_coef", model))
        if config.deep_ep and role == "actor":
            _check_deep_ep(recipe, model)
        if config.lora:
            _check_lora(role, config.lora, model)
        if model.tower:
            _check_tower(role, config, model)
        if config.backend == "fsdp":
            continue
        owner = role_named(role).section if role_named(role).own_devices(recipe) else "actor"
        key = "reward.judge" if role_named(owner).served else f"{owner}.parallel"
        if problem := learner_layout_error(key, parallel_of(recipe, owner), model, guest=role != "actor"):
            raise LayoutError(problem if role == owner else f"for the {role} model, {problem}", recipe, owner)
    if with_engines and (problem := engine_layout_error("rollout", recipe.rollout.parallel, models["actor"])):
        raise LayoutError(problem, recipe, "rollout")
    if with_engines and recipe.rollout.engine != "auto":
        check_engine(recipe, CAPABILITIES[recipe.rollout.engine])
    if with_engines:
        _check_engine_weights(recipe, models["actor"])


def _check_tower(role: str, config: LearnerConfig, model: Architecture) -> None:
    assert model.tower is not None
    if model.runs_whole and config.backend != "fsdp":
        raise InputError(
            f"on Megatron, images are offered for {SPLICED_NAMES}, and not for `{model.tower.kind}`; "
            f"set {role_named(role).section}.backend=fsdp"
        )
    if model.tower.trained and config.lora:
        raise InputError(f"model.freeze=[] would train the vision tower, and {role}.lora trains only its adapter")


def fp8_notice(recipe: Recipe, model: Architecture) -> str | None:
    """Return the notice for matrices that `rollout.quantization=fp8` would be expected to cover, and cannot."""
    modules = unaligned_modules(model, recipe.rollout.parallel) if recipe.rollout.quantization else []
    if not modules:
        return None
    return (
        f"rollout.quantization=fp8 leaves {', '.join(modules)} unquantised: at rollout.tp={recipe.rollout.tp}, "
        f"a rank's part of them is not made of {BLOCK} x {BLOCK} blocks"
    )


def _check_engine_weights(recipe: Recipe, model: Architecture) -> None:
    """Refuse the options that would change how SGLang holds the weights, where they would change nothing."""
    parallel = recipe.rollout.parallel
    has_dense_mlps = len(model.expert_layers) < len(model.layers)
    if parallel.whole_mlps and has_dense_mlps and not model.engines.sglang_whole_mlps:
        raise InputError(
            f"rollout.engine_args.moe_dense_tp_size=1 has no effect on SGLang's `{model.family}`; remove it"
        )
    if recipe.rollout.quantization and model.tower:
        raise InputError("rollout.quantization=fp8 is not offered in a run with images")
    if recipe.rollout.quantization and not quantised_tensors(model, parallel):
        if quantised_tensors(model, EngineParallel()):
            message = f"at rollout.tp={parallel.tp}, no rank's part of a matrix is made of {BLOCK} x {BLOCK} blocks"
            raise LayoutError(f"rollout.quantization=fp8 cannot work: {message}", recipe, "rollout")
        raise InputError(
            f"rollout.quantization=fp8 is not offered for this `{model.family}` model: it needs one of megarl's own "
            f"families, and widths that are multiples of {BLOCK}"
        )


def _no_experts(key: str, model: Architecture) -> str:
    """Return the message for a key that needs megarl's own block for experts, which the model lacks."""
    if model.has_experts:
        return f"{key} is not offered for `{model.family}` here, since megarl leaves its experts to transformers"
    return f"{key} has no effect on a model without experts"


def _check_deep_ep(recipe: Recipe, model: Architecture) -> None:
    if not model.expert_layers:
        raise InputError(_no_experts("actor.deep_ep", model))
    if (ep := recipe.actor.parallel.ep) not in (2, 4) and ep % 8:
        message = f"actor.deep_ep needs actor.parallel.ep to be 2, 4 or a multiple of 8, and it is {ep}"
        raise LayoutError(message, recipe, "actor")


def _check_lora(role: str, config: LoraConfig, model: Architecture) -> None:
    adapted = adapted_tensors(model, config, f"{role}.lora")
    if config.experts and role == "actor" and adapted.keys().isdisjoint(model.expert_matrices()):
        if model.expert_matrices():
            raise InputError("actor.lora.experts has no effect, since actor.lora.targets names none of their matrices")
        if model.expert_layers:
            raise InputError(
                f"actor.lora.experts is not offered for `{model.family}`, whose experts PEFT has no names for"
            )
        raise InputError(_no_experts("actor.lora.experts", model))


def _check_bucket(mib: float, model: Architecture) -> None:
    """Refuse a sync bucket so small that the plan, which lists every bucket, would fill the memory."""
    least = model.parameter_count() * 2 / 2**20 / _MAX_BUCKETS
    if mib < least:
        raise InputError(
            f"cluster.bucket_mib={mib:g} would cut the model into over {_MAX_BUCKETS} buckets; "
            f"raise it to {math.ceil(least)} or more"
        )


def check_engine(recipe: Recipe, engine: EngineCapabilities) -> None:
    """Raise InputError if the recipe asks for something that this engine does not offer."""
    tp, ep, dp, cluster = recipe.rollout.tp, recipe.rollout.ep, recipe.rollout.dp, recipe.cluster
    if tp > 1 and not engine.tensor_parallel:
        raise InputError(
            f"rollout.tp={tp} needs rollout.engine=sglang or vllm; the {engine.name} engine is not parallel"
        )

    def refuse(feature: str) -> NoReturn:
        raise InputError(f"{feature} is not offered with rollout.engine={engine.name}; use sglang")

    if dp > 1 and not engine.dp_attention:
        refuse(f"rollout.dp={dp}")
    if ep not in (1, tp) and not engine.mixes_ep_with_tp:
        refuse(f"rollout.ep={ep}, which is neither 1 nor rollout.tp,")
    if cluster.nodes > 1 and tp > cluster.devices_per_node and not engine.spans_nodes:
        refuse(f"rollout.tp={tp}, which is more than a node has,")
    lowest, highest = engine.temperatures
    for temperature in (recipe.rollout.temperature, recipe.rollout.val.temperature):
        if temperature and not lowest <= temperature <= highest:
            refuse(f"a temperature below {lowest:g} or above {highest:g}")
    if recipe.algorithm.routing_replay and not engine.returns_routes:
        refuse("algorithm.routing_replay")
    val = recipe.rollout.val
    if recipe.rollout.truncates and engine.sets_for_all_requests and val.temperature and not val.truncates:
        raise InputError(
            f"with top-p or top-k in training, rollout.engine={engine.name} cannot sample from the whole vocabulary in "
            "validation; set rollout.val.top_k or rollout.val.top_p, or use sglang"
        )
    if recipe.rollout.quantization and not engine.fp8:
        refuse("rollout.quantization=fp8")
    if engine.name == "sglang" and recipe.rollout.speculates:
        key = "rollout.engine_args.speculative_algorithm cannot be set"
        if dp > 1:
            raise InputError(f"{key}: SGLang does not offer it with rollout.dp={dp}")
        if recipe.rollout.truncates:
            raise InputError(f"{key}: SGLang would give no allowed sets, which rollout.top_p and top_k need")
        if recipe.algorithm.routing_replay:
            raise InputError(f"{key}: algorithm.routing_replay would be given the routes of drafts that were rejected")


def check_device(recipe: Recipe, device: Device) -> None:
    """Raise InputError if the engine's settings need something that this device lacks."""
    if recipe.rollout.quantization and not device.fp8:
        raise InputError(f"rollout.quantization=fp8 needs a GPU with FP8 arithmetic, and not {device.name}")


def learner_layout_error(key: str, parallel: ParallelConfig, model: Architecture, guest: bool = False) -> str | None:
    """Return why Megatron cannot train the model at these sizes, or None if it can. `key` is their recipe key.

    A `guest` is a model other than the actor. It may have taken its `ep` from the actor, and ignores it if it is dense.
    """
    layers = len(model.layers)
    if parallel.pp * parallel.vpp > layers:
        sizes = f"{key}.pp={parallel.pp}" + (f" x vpp={parallel.vpp}" if parallel.vpp > 1 else "")
        advice = f"vpp={layers // parallel.pp}" if parallel.pp <= layers else f"pp={layers}"
        return f"{sizes} is more than the model's {layers} layers; use at most {advice}"
    try:
        parallel.chunks(layers)
    except ValueError as error:
        return f"{key}.first_layers and last_layers do not fit: {error}"
    if model.tower and (first := parallel.chunks(layers)[0]) < model.tower.deepstack:
        return (
            f"{key} leaves {first} layer(s) in the first pipeline chunk, and the vision tower's features go into the "
            f"first {model.tower.deepstack}; use fewer chunks, or raise {key}.first_layers"
        )
    if problem := _division_error(f"{key}.tp", parallel.tp, model.heads, model.megatron_tp_error):
        return problem
    context_error = functools.partial(model.megatron_cp_error, parallel.tp)
    if problem := _division_error(f"{key}.cp", parallel.cp, model.heads, context_error):
        return problem
    return None if guest and not model.expert_layers else _experts_error(f"{key}.ep", parallel.ep, model)


def engine_layout_error(key: str, parallel: EngineParallel, model: Architecture) -> str | None:
    tp, ep, dp = parallel.tp, parallel.ep, parallel.dp
    for name, size in (("ep", ep), ("dp", dp)):
        if tp % size:
            return f"{key}.{name}={size} does not divide {key}.tp={tp}, the devices of a replica"
    if dp > 1 and (model.tied or not model.engines.dp_attention):
        return f"{key}.dp={dp} is for untied Qwen3-MoE and DeepSeek-V3 models; for this one, replicas do the same"
    return _experts_error(f"{key}.ep", ep, model) or _division_error(
        f"{key}.tp",
        tp,
        model.heads * dp,
        lambda size: model.engine_tp_error(parallel._replace(tp=size)),
        step=math.lcm(ep, dp),
    )


def _experts_error(key: str, ep: int, model: Architecture) -> str | None:
    count = model.expert_count
    if not count and ep > 1 and model.has_experts:
        return f"{_no_experts(f'{key}={ep}', model)}; use 1"
    if not count:
        return f"{key}={ep} needs a model with experts; use 1" if ep > 1 else None
    return _division_error(key, ep, count, lambda size: f"{count} experts" if count % size else None)


def _division_error(key: str, size: int, most: int, problem: Callable[[int], str | None], step: int = 1) -> str | None:
    """Return the message for a parallel size that has a `problem`. It lists the sizes up to `most` that have none."""
    found = problem(size)
    if not found:
        return None
    *others, last = [str(other) for other in range(step, most + 1, step) if not problem(other)] or ["other sizes"]
    choices = f"{', '.join(others)} or {last}" if others else last
    return f"{key}={size} does not divide the model's {found}; use {choices}"
