"""Which devices each role gets. Devices are numbered by node, and then within the node."""

from collections.abc import Mapping
from dataclasses import dataclass

from megarl.config.parallel import ParallelConfig
from megarl.config.schema import Recipe
from megarl.errors import InputError

_SECTIONS = ("critic", "reference", "reward")  # the models that may have devices of their own


@dataclass(frozen=True)
class Placement:
    devices_per_node: int
    pools: Mapping[str, range]  # by role: the actor's, and those of roles that do not share them

    def of(self, role: str) -> range:
        return self.pools.get(role, self.pools["actor"])

    def nodes(self, role: str) -> list[int]:
        """The node of each of the role's devices."""
        return [device // self.devices_per_node for device in self.of(role)]

    @property
    def split(self) -> bool:
        return "rollout" in self.pools


def place_actor(recipe: Recipe) -> Placement:
    """For training with no other role."""
    placement = Placement(recipe.cluster.devices_per_node, {"actor": range(recipe.cluster.devices)})
    _check(recipe, placement, ["actor"])
    return placement


def place(recipe: Recipe) -> Placement:
    """Raises InputError. Pools with the widest tensor parallelism go first, so that no group lies across two nodes."""
    total = recipe.cluster.devices
    sizes = {role: own.devices for role in _SECTIONS if (own := getattr(recipe, role)) and own.devices}
    if recipe.cluster.placement == "split":
        half, tp = (total - sum(sizes.values())) // 2, recipe.rollout.tp
        sizes["rollout"] = recipe.rollout.devices or max(half - half % tp, tp)
    if sum(sizes.values()) >= total:
        taken = " and ".join(f"{role}.devices={size}" for role, size in sizes.items())
        raise InputError(
            f"{taken} would leave the actor none of the {total} device(s) of cluster.nodes x cluster.devices_per_node"
        )
    pools, used = {}, 0
    sizes = {"actor": total - sum(sizes.values()), **sizes}
    for role in sorted(sizes, key=lambda role: -parallel_of(recipe, role).tp):
        pools[role] = range(used, used := used + sizes[role])
    placement = Placement(recipe.cluster.devices_per_node, pools)
    _check(recipe, placement, list(dict.fromkeys([*sizes, "rollout"])))
    return placement


def parallel_of(recipe: Recipe, role: str) -> ParallelConfig:
    if role == "rollout":
        return ParallelConfig(tp=recipe.rollout.tp)
    own: ParallelConfig | None = getattr(recipe, role).parallel
    return own or recipe.actor.parallel


def _check(recipe: Recipe, placement: Placement, roles: list[str]) -> None:
    per_node = placement.devices_per_node
    for role in roles:
        parallel, pool = parallel_of(recipe, role), placement.of(role)
        key = f"rollout.tp={parallel.tp}" if role == "rollout" else f"{role}.parallel.tp={parallel.tp}"
        if len(pool) % (group := parallel.tp * parallel.pp):
            raise InputError(
                f"{key}{'' if role == 'rollout' else f' x pp={parallel.pp}'} does not divide the {len(pool)} device(s) "
                f"{_origin(recipe, role, placement)}; use a multiple of {group} devices"
            )
        for first in pool[:: parallel.tp]:
            inside = first % per_node + parallel.tp <= per_node
            if not inside and (first % per_node or parallel.tp % per_node):
                raise InputError(
                    f"{key} would put devices {first} to {first + parallel.tp - 1} in one group, which must lie inside "
                    f"a node or fill whole nodes; change it, or cluster.devices_per_node={per_node}"
                )


def _origin(recipe: Recipe, role: str, placement: Placement) -> str:
    if len(placement.of(role)) == recipe.cluster.devices:
        return "of cluster.nodes x cluster.devices_per_node"
    return f"of {role}.devices" if role != "actor" and role in placement.pools else "that are left to the actor"
