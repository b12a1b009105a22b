"""Scaling a recipe's placement and parallel sizes down to fewer devices."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from megarl.config.checks import Command
from megarl.config.loading import build_recipe
from megarl.config.parallel import ParallelConfig
from megarl.config.placement import parallel_of, pool_sizes
from megarl.config.roles import WITH_DEVICES
from megarl.config.schema import Recipe
from megarl.errors import InputError

# The order in which roles lose their own devices, when there are fewer devices than pools.
_GIVEN_UP_FIRST = ("judge", "reward", "reference", "teacher", "critic", "rollout")


class DeviceCounts(NamedTuple):
    nodes: int
    per_node: int


def scaled_down(recipe: Recipe, at_hand: DeviceCounts, command: Command) -> Recipe:
    """Return the recipe on as many of these devices as it can use. Each new size divides the recipe's own.

    So whatever the real sizes can cut evenly, the new ones can too.
    """
    if recipe.cluster.nodes <= at_hand.nodes and recipe.cluster.devices_per_node <= at_hand.per_node:
        return recipe
    pools = {"actor": recipe.cluster.devices} if command == "sft" else pool_sizes(recipe)
    most = DeviceCounts(
        min(at_hand.nodes, recipe.cluster.nodes), min(at_hand.per_node, recipe.cluster.devices_per_node)
    )
    for budget in range(most.nodes * most.per_node, 1, -1):
        sizes = _shrunk_pools(pools, budget)
        for devices in _arrangements(sum(sizes.values()), most):
            with contextlib.suppress(InputError):  # as when a tensor-parallel group would straddle two nodes
                return build_recipe(_laid_out(recipe, pools, sizes, devices), command)
    return build_recipe(_laid_out(recipe, pools, {"actor": 1}, DeviceCounts(1, 1)), command)


def _shrunk_pools(pools: dict[str, int], budget: int) -> dict[str, int]:
    """Divide `budget` devices among the roles' pools.

    Each starts with one, and the smallest grows first. A role that is left out shares the actor's devices.
    """
    sizes = dict.fromkeys(pools, 1)
    for role in _GIVEN_UP_FIRST:
        if len(sizes) > budget:
            sizes.pop(role, None)
    while True:
        spare = budget - sum(sizes.values())
        grown = {role: size * _least_factor(pools[role] // size) for role, size in sizes.items()}
        growing = [role for role in sizes if 0 < grown[role] - sizes[role] <= spare]
        if not growing:
            return sizes
        smallest = min(growing, key=lambda role: sizes[role])
        sizes[smallest] = grown[smallest]


def _arrangements(total: int, most: DeviceCounts) -> Iterator[DeviceCounts]:
    """Yield the ways to spread `total` devices, on the most nodes first, since the network is what most often fails."""
    for nodes in range(most.nodes, 0, -1):
        if total % nodes == 0 and total // nodes <= most.per_node:
            yield DeviceCounts(nodes, total // nodes)


def _laid_out(recipe: Recipe, pools: dict[str, int], sizes: dict[str, int], devices: DeviceCounts) -> dict[str, Any]:
    tree = recipe.model_dump()
    tree["cluster"] |= {"nodes": devices.nodes, "devices_per_node": devices.per_node}
    for role in ("actor", *WITH_DEVICES):
        if (section := tree[role]) is None:
            continue
        owner = role if role in sizes else "actor"
        if role != "actor":
            section["devices"] = sizes.get(role)
        if role in sizes or section["parallel"] is not None:
            section["parallel"] = _shrunk_parallel(parallel_of(recipe, owner), pools[owner], sizes[owner]).model_dump()
        if section.get("deep_ep") and section["parallel"]["ep"] == 1:
            section["deep_ep"] = False
        if section.get("fsdp_size"):
            section["fsdp_size"] = math.gcd(section["fsdp_size"], sizes[owner])

    rollout = tree["rollout"]
    tp = math.gcd(rollout["tp"], sizes.get("rollout", sizes["actor"]))
    rollout |= {"tp": tp, "ep": math.gcd(rollout["ep"], tp), "dp": math.gcd(rollout["dp"], tp)}
    rollout["devices"] = sizes.get("rollout")
    if rollout["engine_args"].get("moe_dense_tp_size", 1) != 1:
        rollout["engine_args"]["moe_dense_tp_size"] = None
    if "rollout" not in sizes:
        tree["cluster"]["placement"] = "colocated"
        tree["run"]["max_staleness"] = 0
    rollout["extra_prompts"] = 0  # the trial has too few prompts and steps to carry any over
    if judge := tree["reward"]["judge"]:
        judge["devices"] = sizes.get("judge")
        judge["tp"] = math.gcd(judge["tp"], sizes.get("judge", sizes["actor"]), devices.per_node)
    return tree


def _shrunk_parallel(parallel: ParallelConfig, real_devices: int, devices: int) -> ParallelConfig:
    """Return parallel sizes for fewer devices. TP, PP, CP and DP take their factors in turn, so that most are tried."""
    real = {"tp": parallel.tp, "pp": parallel.pp, "cp": parallel.cp, "dp": real_devices // parallel.copy_size}
    sizes = dict.fromkeys(real, 1)
    while math.prod(sizes.values()) < devices:
        for kind in real:
            sizes[kind] *= _least_factor(math.gcd(real[kind] // sizes[kind], devices // math.prod(sizes.values())))
    return ParallelConfig(
        tp=sizes["tp"],
        pp=sizes["pp"],
        cp=sizes["cp"],
        vpp=parallel.vpp if sizes["pp"] > 1 else 1,
        ep=math.gcd(parallel.ep, devices // sizes["pp"]),
    )


def _least_factor(number: int) -> int:
    """Return the number's least prime factor, or 1 for 1."""
    return next((factor for factor in range(2, number + 1) if number % factor == 0), 1)
