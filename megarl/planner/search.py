"""The search for parallel layouts that fit, ranked by their overhead, and for small changes that make a recipe fit."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from megarl.config.checks import check_layout
from megarl.config.parallel import ParallelConfig
from megarl.config.placement import pool_sizes
from megarl.config.schema import Recipe
from megarl.errors import InputError
from megarl.models.blocks.base import Layer
from megarl.planner.changes import Changes, changed, differing, parallel_changes
from megarl.planner.hardware import Device
from megarl.planner.layouts import engine_layouts, learner_layouts
from megarl.planner.memory import StateBytes, rank_of
from megarl.planner.models import Models
from megarl.planner.phases import Budget
from megarl.planner.validation import check_models, engine_layout_error, learner_layout_error
from megarl.weights.layouts.cuts import round_up
from megarl.weights.layouts.trainers import fsdp_shards

_FRACTION = "rollout.memory_fraction"
_EFFICIENCY = 0.5  # of the data sheet's rate, in matrix products
_HOST_ADAM_RATE = 1e9  # elements in a second, with their copies
_CHUNKS = range(1, 5)
_ENOUGH_SEQUENCES = 32  # at once in a replica, which keeps its GPUs busy


@dataclass(frozen=True)
class Candidate:
    """A layout that the search tried.

    Its costs are shares of the time that the update's arithmetic alone would take.
    """

    changes: Changes
    communication: float
    bubble: float  # with the wait for the fullest stage
    extra: float  # adding up the micro-batches' gradients, recomputation, and Adam on the host

    @property
    def cost(self) -> float:
        return self.communication + self.bubble + self.extra


def search(
    recipe: Recipe, models: Models, device: Device, host_memory: int | None = None, sft: bool = False
) -> Iterator[Candidate]:
    """Yield the actor's layouts that fit, fastest first, each with the cheapest settings that make it fit.

    Models that have devices of their own keep their layouts.
    """
    for settings in [{}] if sft else _shared_settings(recipe, models, device):
        found = _search(recipe, settings, models, device, host_memory, sft)
        if best := next(found, None):
            return itertools.chain([best], found)
    return iter(())


def _shared_settings(recipe: Recipe, models: Models, device: Device) -> Iterator[Changes]:
    """Yield choices of the engines' sizes, their memory share and offloading, the nearest to the recipe's first."""
    offloads: list[Changes] = [{}, *([{"actor.offload": True}] if recipe.actor.offload not in (True, "auto") else [])]
    tried = []
    for offload, most in itertools.product(offloads, (recipe.rollout.memory_fraction, 1.0)):
        engines = _engine_changes(changed(recipe, offload), models, device, most)
        if engines is not None and (offload, engines) not in tried:
            tried.append((offload, engines))
            yield engines | offload


def _search(
    recipe: Recipe, engines: Changes, models: Models, device: Device, host_memory: int | None, sft: bool
) -> Iterator[Candidate]:
    base = Budget(changed(recipe, engines | parallel_changes("actor", ParallelConfig())), models, device, sft)
    candidates = []
    layouts = learner_layouts(len(base.placement.of("actor")), _CHUNKS)
    usable = (layout for layout in layouts if layout.cp <= 16 and not learner_layout_error("", layout, models["actor"]))
    for parallel in usable if recipe.actor.backend == "megatron" else [ParallelConfig()]:
        if _has_room(base, parallel):
            caps = [recipe.actor.max_tokens_per_microbatch] if sft else _caps(recipe, parallel)
            for settings in itertools.product(caps, ("none", "full"), (False, True)):
                candidates.append(_costed(base, parallel, *settings))
    placed = set()
    for candidate in sorted(candidates, key=lambda candidate: candidate.cost):
        sizes, changes = tuple(candidate.changes.values())[:-3], candidate.changes | engines
        if sizes in placed:
            continue
        if not sft:
            changes |= _fraction_that_fits(changed(recipe, changes), models, device)
        if _fits(changed(recipe, changes), models, device, host_memory, sft):
            placed.add(sizes)
            yield Candidate(differing(recipe, changes), candidate.communication, candidate.bubble, candidate.extra)


def _has_room(base: Budget, parallel: ParallelConfig) -> bool:
    """Return whether a middle stage's weights and gradients alone fit. This rules out most layouts cheaply."""
    return sum(_middle_state(base, parallel)[:2]) < base.device.memory


def _middle_state(base: Budget, parallel: ParallelConfig) -> StateBytes:
    config, devices = base.recipe.actor.model_copy(update={"parallel": parallel}), len(base.placement.of("actor"))
    return rank_of(base.models["actor"], config, devices, parallel.pp // 2, base.itemsize).state(trained=True)


def _fraction_that_fits(recipe: Recipe, models: Models, device: Device) -> Changes:
    """Return a change that lowers `rollout.memory_fraction` to what this layout leaves, if it is higher."""
    try:
        largest = Budget(recipe, models, device).largest_fraction()
    except InputError:  # the layout cannot be placed, which `_fits` will find
        return {}
    return {_FRACTION: largest} if 0 < largest < recipe.rollout.memory_fraction else {}


def remedies(
    recipe: Recipe, models: Models, device: Device, host_memory: int | None = None, sft: bool = False
) -> list[Changes]:
    """Return the smallest sets of changes that make the recipe fit without changing its parallel sizes.

    With `sft` the token cap stays, since a lower one would drop conversations.
    """
    options: list[Changes] = []
    if not sft:
        options.append({"actor.max_tokens_per_microbatch": _least_cap(recipe, recipe.actor.parallel)})
    options.append({"actor.recompute": "full"})
    if not sft and device.kind == "cuda":
        options += [{"actor.offload": offload} for offload in (True, False) if recipe.actor.offload is not offload]
        options.append({_FRACTION: None})  # it depends on what the others leave on the device
    if device.kind == "cuda":
        options.append({"actor.adam_on_host": not recipe.actor.adam_on_host})
    for count in range(1, len(options) + 1):
        found = []
        for chosen in itertools.combinations(options, count):
            changes = {key: value for option in chosen for key, value in option.items()}
            if _FRACTION in changes:
                others = changed(recipe, {key: value for key, value in changes.items() if key != _FRACTION})
                changes[_FRACTION] = max(Budget(others, models, device).largest_fraction(beside_trainer=True), 0.01)
            if _fits(changed(recipe, changes), models, device, host_memory, sft):
                found.append(differing(recipe, changes))
        if found:
            return found[:3]
    return []


def _least_cap(recipe: Recipe, parallel: ParallelConfig) -> int:
    return round_up(recipe.data.max_prompt_tokens + recipe.rollout.max_response_tokens, parallel.row_multiple)


def _caps(recipe: Recipe, parallel: ParallelConfig) -> list[int]:
    """The token caps to try: the recipe's, the least, and between them the least one's doublings."""
    given, least = recipe.actor.max_tokens_per_microbatch, _least_cap(recipe, parallel)
    doublings = itertools.takewhile(lambda cap: cap < given, (least << shift for shift in itertools.count()))
    return list(dict.fromkeys([given, *reversed(list(doublings)), least]))


def _fits(recipe: Recipe, models: Models, device: Device, host_memory: int | None, sft: bool) -> bool:
    try:
        check_layout(recipe, with_engines=not sft)
        check_models(recipe, models, with_engines=not sft)
    except InputError:
        return False
    return not Budget(recipe, models, device, sft).problems(host_memory)


def _engine_changes(recipe: Recipe, models: Models, device: Device, most: float) -> Changes | None:
    """Return the sizes of the smallest engine replica whose cache holds enough sequences, or else the most.

    Each gets the share of a device that its workspace leaves, up to `most`.
    """
    sizes, found = pool_sizes(recipe), []
    parallel_engine = recipe.rollout.capabilities_on(device.kind).tensor_parallel
    options = engine_layouts(sizes.get("rollout", sizes["actor"]) if parallel_engine else 1)
    valid = [layout for layout in options if not engine_layout_error("", layout, models["actor"])]
    for tp, same_size in itertools.groupby(valid, lambda layout: layout.tp):
        layouts = list(same_size)
        for parallel in (
            layout for layout in layouts if layout.ep == layouts[-1].ep
        ):  # whole experts make larger products
            changes: Changes = {f"rollout.{key}": size for key, size in parallel._asdict().items()}
            plain = changed(recipe, changes | parallel_changes("actor", ParallelConfig()))
            try:
                changes[_FRACTION] = min(Budget(plain, models, device).largest_fraction(), most)
            except InputError:
                continue
            budget = Budget(changed(plain, changes), models, device)
            wanted = min(budget.samples * tp / len(budget.placement.of("rollout")), _ENOUGH_SEQUENCES)
            found.append((min(budget.sequences_in_cache() / wanted, 1), -tp, budget.sequences_in_cache(), changes))
        if found and (best := max(found, key=lambda choice: choice[:3]))[0] == 1:
            break
    return best[3] if found and best[0] else None


def _costed(base: Budget, parallel: ParallelConfig, cap: int, recompute: str, adam_on_host: bool) -> Candidate:
    """Estimate a layout's overheads in one update of samples of the greatest length.

    No transfer is taken to overlap with arithmetic.
    """
    model, device, size, devices = base.models["actor"], base.device, base.itemsize, len(base.placement.of("actor"))
    tp, cp, pp, vpp, ep = parallel.tp, parallel.cp, parallel.pp, parallel.vpp, parallel.ep
    samples, copies = base.samples // base.updates, devices // parallel.copy_size
    layer_count = len(model.layers)

    def mean(measure: Callable[[Layer], float]) -> float:
        return model.sum_over_layers(measure) / layer_count

    per_layer = (
        model.products_per_token() / layer_count + mean(lambda layer: layer.attention.query_width) * base.longest
    )
    head, tokens = model.vocab * model.hidden, -(-samples // copies) * base.longest  # of one copy
    products = layer_count * per_layer + head
    arithmetic = 6 * products * samples * base.longest / devices / (device.flops * _EFFICIENCY)

    def seconds(size_bytes: float, ranks: int, span: int) -> float:
        near = span <= base.recipe.cluster.devices_per_node
        return size_bytes * (ranks - 1) / ranks / (device.inside_node if near else device.between_nodes)

    passes, layers, rows = 3 if recompute == "full" else 2, layer_count / pp, tokens / cp
    keys = 2 * mean(lambda layer: layer.attention.key_width(tp))
    chosen = mean(lambda layer: layer.mlp.experts_per_token)
    state = _middle_state(base, parallel)
    updated_elements = state.optimizer / (8 if size == 4 else 12)
    communication = (
        seconds(4 * passes * layers * rows * model.hidden * size, tp, tp)
        + seconds(passes * layers * tokens * keys * size, cp, tp * cp)
        + seconds(2 * passes * layers * rows / tp * chosen * model.hidden * size, ep, ep)
        + seconds(4 * vpp * rows / tp * model.hidden * size, min(pp, 2), devices)
        + seconds(2 * (4 + size) * (state.gradients / 4 - updated_elements), 2, devices // pp)
    )
    micro_batches = round_up(-(-tokens // max(cap // base.longest * base.longest, 1)), pp if vpp > 1 else 1)
    if base.recipe.actor.backend == "fsdp":  # each micro-batch gathers the weights twice, and divides their gradients
        shards, moved = fsdp_shards(base.recipe.actor, devices), 2 * size + (0 if base.recipe.actor.lora else 4)
        communication += micro_batches * seconds(moved * model.parameter_count(), shards, shards)
    chunks = parallel.chunks(layer_count)
    fullest = max(sum(chunks[stage::pp]) * per_layer + head * (stage == pp - 1) for stage in range(pp))
    evenness = fullest * pp / products * tokens * copies / (samples * base.longest)
    bubble = evenness * (1 + (pp - 1) / (vpp * micro_batches)) - 1
    # Each micro-batch writes a gradient for every weight, reads it again, and adds it to the sum in fp32.
    adding = micro_batches * state.gradients / 4 * (2 * size + 8) / device.bandwidth
    recomputing = 1 / 3 if recompute == "full" else 0
    host_adam = updated_elements / _HOST_ADAM_RATE if adam_on_host else 0
    extra = recomputing + (adding + host_adam) / arithmetic
    settings = {"max_tokens_per_microbatch": cap, "recompute": recompute, "adam_on_host": adam_on_host}
    changes = parallel_changes("actor", parallel) | {f"actor.{key}": value for key, value in settings.items()}
    return Candidate(changes, communication / arithmetic, bubble, extra)
