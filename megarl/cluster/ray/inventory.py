"""Comparing the nodes and GPUs of the connected Ray cluster with what a recipe asks for."""

from dataclasses import dataclass

import ray

from megarl.cluster.devices import DeviceKind
from megarl.config.cluster import ClusterConfig
from megarl.errors import InputError


@dataclass(frozen=True)
class RayNode:
    """One node of the Ray cluster, with its total resources."""

    id: str
    name: str
    alive: bool
    cpus: int
    gpus: int


def list_nodes() -> list[RayNode]:
    return [
        RayNode(
            node["NodeID"], node["NodeName"], node["Alive"], *(int(node["Resources"].get(r, 0)) for r in ("CPU", "GPU"))
        )
        for node in ray.nodes()
    ]


def check_inventory(config: ClusterConfig) -> DeviceKind:
    """Resolve `cluster.device`. Raises InputError if the recipe wants more than the Ray cluster has, busy or not."""
    nodes = [node for node in list_nodes() if node.alive]
    has_gpus = any(node.gpus for node in nodes)
    kind: DeviceKind = "cuda" if config.device == "cuda" or (config.device == "auto" and has_gpus) else "cpu"
    gpus = config.devices_per_node if kind == "cuda" else 0
    if (fitting := sum(node.cpus >= 1 and node.gpus >= gpus for node in nodes)) < config.nodes:
        raise InputError(f"{_wanted(config, gpus)}, and the Ray cluster has {fitting} such: {_listing(nodes)}")
    return kind


def explain_shortage(config: ClusterConfig, gpus: int) -> str:
    """Return the error message for a placement group that Ray has not granted: what was wanted, and what is free."""
    from ray._private.state import available_resources_per_node

    free, nodes = available_resources_per_node(), list_nodes()
    room = [free.get(node.id, {}) for node in nodes if node.alive]
    fitting = sum(resources.get("CPU", 0) >= 1 and resources.get("GPU", 0) >= gpus for resources in room)
    lost = sorted({node.name for node in nodes} - {node.name for node in nodes if node.alive})
    return (
        f"{_wanted(config, gpus)}, and after cluster.join_timeout_s={config.join_timeout_s:g} the Ray cluster has "
        f"{fitting} such free" + (f"; it has lost {', '.join(lost)}" if lost else "")
    )


def _wanted(config: ClusterConfig, gpus: int) -> str:
    return f"the recipe wants {config.nodes} node(s) with " + (f"{gpus} GPU(s) each" if gpus else "a CPU each")


def _listing(nodes: list[RayNode]) -> str:
    sizes = [f"{node.cpus} CPUs and {node.gpus} GPUs" for node in nodes]
    return ", ".join(f"{sizes.count(size)} with {size}" for size in sorted(set(sizes)))
