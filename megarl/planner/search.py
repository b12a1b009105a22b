"""Layouts that fit, ranked by what they spend beside the arithmetic; and small changes that make a recipe fit."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from megarl.config.checks import check_layout
from megarl.config.parallel import EngineParallel, ParallelConfig
from megarl.config.placement import pool_sizes
from megarl.config.schema import Recipe
from megarl.errors import InputError
from megarl.planner.changes import Changes, changed, differing, parallel_changes
from megarl.planner.hardware import Device
from megarl.planner.layouts import engine_layouts, learner_layouts
from megarl.planner.memory import State, rank_of
from megarl.planner.models import Models
from megarl.planner.obstacles import check_models, engine_obstacle, learner_obstacle
from megarl.planner.phases import Budget
from megarl.weights.layouts.cuts import round_up

_EFFICIENCY = 0.5  # of the data sheet's rate, in matrix products
_HOST_ADAM_RATE = 1e9  # elements in a second, with their copies
_CHUNKS = range(1, 5)
_ENOUGH_SEQUENCES = 32  # at once in a replica, which keeps its GPUs busy


@dataclass(frozen=True)
class Candidate:
    """Its costs are shares of the time that the update's arithmetic alone would take."""

    changes: Changes
    communication: float
    bubble: float  # with the wait for the fullest stage
    extra: float  # recomputation, and Adam on the host

    @property
    def cost(self) -> float:
        return self.communication + self.bubble + self.extra


def search(recipe: Recipe, models: Models, device: Device, host_memory: int | None = None) -> Iterator[Candidate]:
    """Best first, with the cheapest settings that make each fit. Models on their own devices stay as they are."""
    for settings in _shared_settings(recipe, models, device):
        found = _search(recipe, settings, models, device, host_memory)
        if best := next(found, None):
            return itertools.chain([best], found)
    return iter(())


def _shared_settings(recipe: Recipe, models: Models, device: Device) -> Iterator[Changes]:
    """The engines' sizes and what shares their memory, as near to the recipe's as can be."""
    offloads: list[Changes] = [{}, *([{"actor.offload": True}] if recipe.actor.offload not in (True, "auto") else [])]
    plain = Budget(changed(recipe, _plain_layout()), models, device)
    most, given = plain.largest_fraction(), recipe.rollout.memory_fraction
    tried = []
    for offload, fraction in itertools.product(offloads, (min(given, most), most) if most else ()):
        settings = offload | {"rollout.memory_fraction": fraction}
        engines = _engine_changes(changed(recipe, settings), models, device)
        if engines is not None and (offload, engines) not in tried:
            tried.append((offload, engines))
            yield engines | settings


def _search(
    recipe: Recipe, engines: Changes, models: Models, device: Device, host_memory: int | None
) -> Iterator[Candidate]:
    base = Budget(changed(recipe, engines | parallel_changes("actor", ParallelConfig())), models, device)
    candidates = []
    layouts = learner_layouts(len(base.placement.of("actor")), _CHUNKS)
    usable = (own for own in layouts if own.cp <= 16 and not learner_obstacle("", own, models["actor"]))
    for parallel in usable if recipe.actor.backend == "megatron" else [ParallelConfig()]:
        if _has_room(base, parallel):
            caps = dict.fromkeys([recipe.actor.max_tokens_per_microbatch, _least_cap(recipe, parallel)])
            for settings in itertools.product(caps, ("none", "full"), (False, True)):
                candidates.append(_costed(base, parallel, *settings))
    placed = set()
    for candidate in sorted(candidates, key=lambda own: own.cost):
        sizes, changes = tuple(candidate.changes.values())[:-3], candidate.changes | engines
        if sizes not in placed and _fits(changed(recipe, changes), models, device, host_memory):
            placed.add(sizes)
            yield Candidate(differing(recipe, changes), candidate.communication, candidate.bubble, candidate.extra)


def _has_room(base: Budget, parallel: ParallelConfig) -> bool:
    """For a middle stage's weights and gradients alone, which rules out most layouts at little cost."""
    return sum(_middle_state(base, parallel)[:2]) < base.device.memory


def _middle_state(base: Budget, parallel: ParallelConfig) -> State:
    config, devices = base.recipe.actor.model_copy(update={"parallel": parallel}), len(base.placement.of("actor"))
    return rank_of(base.models["actor"], config, devices, parallel.pp // 2, base.itemsize).state(trained=True)


def _plain_layout() -> Changes:
    """One that any cluster can hold, for figures that do not depend on the layout."""
    return parallel_changes("actor", ParallelConfig()) | {f"rollout.{key}": 1 for key in EngineParallel._fields}


def remedies(recipe: Recipe, models: Models, device: Device, host_memory: int | None = None) -> list[Changes]:
    """The smallest sets of changes that make it fit in the layout that it has."""
    cap, fraction = _least_cap(recipe, recipe.actor.parallel), recipe.rollout.memory_fraction
    options: list[Changes] = [
        {"actor.max_tokens_per_microbatch": cap},
        {"actor.recompute": "full"},
        *({"actor.offload": own} for own in (True, False) if recipe.actor.offload is not own and device.kind == "cuda"),
        *({"rollout.memory_fraction": round(own, 2)} for own in (fraction - 0.1, fraction + 0.1) if 0 < own < 0.91),
        *([{"actor.adam_on_host": not recipe.actor.adam_on_host}] if device.kind == "cuda" else []),
    ]
    for count in range(1, len(options) + 1):
        joined = [{k: v for own in chosen for k, v in own.items()} for chosen in itertools.combinations(options, count)]
        if found := [own for own in joined if _fits(changed(recipe, own), models, device, host_memory)]:
            return [differing(recipe, own) for own in found[:3]]
    return []


def _least_cap(recipe: Recipe, parallel: ParallelConfig) -> int:
    return round_up(recipe.data.max_prompt_tokens + recipe.rollout.max_response_tokens, parallel.row_multiple)


def _fits(recipe: Recipe, models: Models, device: Device, host_memory: int | None) -> bool:
    try:
        check_layout(recipe)
        check_models(recipe, models)
    except InputError:
        return False
    return not Budget(recipe, models, device).problems(host_memory)


def _engine_changes(recipe: Recipe, models: Models, device: Device) -> Changes | None:
    """The smallest replica whose cache holds enough sequences or, if none does, the one that holds the most."""
    sizes, found = pool_sizes(recipe), []
    parallel_engine = recipe.rollout.engine_on(device.kind) != "transformers"
    options = engine_layouts(sizes.get("rollout", sizes["actor"]) if parallel_engine else 1)
    valid = [own for own in options if not engine_obstacle("", own, models["actor"])]
    for tp, same_size in itertools.groupby(valid, lambda own: own.tp):
        layouts = list(same_size)
        for parallel in (own for own in layouts if own.ep == layouts[-1].ep):  # whole experts make larger products
            changes = {f"rollout.{key}": size for key, size in parallel._asdict().items()}
            try:
                budget = Budget(changed(recipe, changes | parallel_changes("actor", ParallelConfig())), models, device)
            except InputError:
                continue
            wanted = min(budget.samples * tp / len(budget.placement.of("rollout")), _ENOUGH_SEQUENCES)
            found.append((min(budget.sequences_in_cache() / wanted, 1), -tp, budget.sequences_in_cache(), changes))
        if found and (best := max(found, key=lambda own: own[:3]))[0] == 1:
            break
    return best[3] if found and best[0] else None


def _costed(base: Budget, parallel: ParallelConfig, cap: int, recompute: str, adam_on_host: bool) -> Candidate:
    """For one update of samples that are as long as they may be. No transfer is taken to overlap with arithmetic."""
    model, device, size, devices = base.models["actor"], base.device, base.itemsize, len(base.placement.of("actor"))
    tp, cp, pp, vpp, ep = parallel.tp, parallel.cp, parallel.pp, parallel.vpp, parallel.ep
    samples, copies = base.samples // base.recipe.run.updates_per_step, devices // parallel.copy_size
    per_layer = model.products_per_token() / model.layers + model.heads * model.head_dim * base.longest
    head, tokens = model.vocab * model.hidden, -(-samples // copies) * base.longest  # of one copy
    products = model.layers * per_layer + head
    arithmetic = 6 * products * samples * base.longest / devices / (device.flops * _EFFICIENCY)

    def seconds(size_bytes: float, ranks: int, span: int) -> float:
        near = span <= base.recipe.cluster.devices_per_node
        return size_bytes * (ranks - 1) / ranks / (device.inside_node if near else device.between_nodes)

    passes, layers, rows = 3 if recompute == "full" else 2, model.layers / pp, tokens / cp
    keys = 2 * max(model.kv_heads / tp, 1) * model.head_dim
    chosen = model.experts.chosen * len(model.expert_layers) / model.layers if model.experts else 0
    state = _middle_state(base, parallel)
    own = state.optimizer / (8 if size == 4 else 12)
    communication = (
        seconds(4 * passes * layers * rows * model.hidden * size, tp, tp)
        + seconds(passes * layers * tokens * keys * size, cp, tp * cp)
        + seconds(2 * passes * layers * rows / tp * chosen * model.hidden * size, ep, ep)
        + seconds(4 * vpp * rows / tp * model.hidden * size, min(pp, 2), devices)
        + seconds(2 * (4 + size) * (state.gradients / 4 - own), 2, devices // pp)
    )
    chunks = parallel.chunks(model.layers)
    fullest = max(sum(chunks[stage::pp]) * per_layer + head * (stage == pp - 1) for stage in range(pp))
    micro_batches = round_up(-(-tokens // max(cap // base.longest * base.longest, 1)), pp if vpp > 1 else 1)
    evenness = fullest * pp / products * tokens * copies / (samples * base.longest)
    bubble = evenness * (1 + (pp - 1) / (vpp * micro_batches)) - 1
    extra = (recompute == "full") / 3 + adam_on_host * own / _HOST_ADAM_RATE / arithmetic
    settings = {"max_tokens_per_microbatch": cap, "recompute": recompute, "adam_on_host": adam_on_host}
    changes = parallel_changes("actor", parallel) | {f"actor.{key}": value for key, value in settings.items()}
    return Candidate(changes, communication / arithmetic, bubble, extra)
