"""The devices that a trial can use."""

import torch

from megarl.cluster.devices import DeviceKind, usable_cores
from megarl.cluster.launch import ray_address
from megarl.cluster.ray.runtime import joined_ray
from megarl.config.cluster import ClusterConfig
from megarl.doctor.scaling import DeviceCounts
from megarl.errors import InputError

_MIN_CPU_DEVICES = 2  # so that even one core tries a layout of several


def devices_at_hand(cluster: ClusterConfig, per_node: int | None) -> tuple[DeviceKind, DeviceCounts]:
    """Return the kind and number of devices on this machine, or in the recipe's Ray cluster.

    `per_node` is the user's own limit.
    """
    if (address := ray_address(cluster)) is None:
        gpus, cores = [torch.cuda.device_count()], [usable_cores()]
    else:
        with joined_ray(address):
            from megarl.cluster.ray.inventory import list_nodes

            nodes = [node for node in list_nodes() if node.alive and node.cpus]
        gpus, cores = [node.gpus for node in nodes], [node.cpus for node in nodes]
    if cluster.device == "cpu" or (cluster.device == "auto" and not any(gpus)):
        return "cpu", DeviceCounts(len(cores), per_node or max(_MIN_CPU_DEVICES, min(cores, default=0)))
    if not any(gpus):
        raise InputError("the recipe has cluster.device=cuda, and there is no GPU here; add cluster.device=cpu")
    counts = [count for count in gpus if count]
    return "cuda", DeviceCounts(len(counts), min(*counts, per_node or counts[0]))
