"""Detecting this machine's devices, and the environment variables and allocator settings of a worker process."""

import ctypes
import ipaddress
import os
from collections.abc import Sequence
from typing import Literal

from megarl.cluster.network import interface_with, is_loopback
from megarl.config.cluster import ClusterConfig
from megarl.errors import InputError

DeviceKind = Literal["cpu", "cuda"]

_MIN_CPU_DEVICES = 16  # so that a laptop can try real parallel layouts, though it has fewer cores
_HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"  # without huge pages, page faults take a fifth of an update on a CPU
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def usable_cores() -> int:
    """Return how many cores this process may use, which under Slurm or Docker is fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def find_local_devices(cluster: ClusterConfig) -> DeviceKind:
    """Resolve `cluster.device` on this machine. Raises InputError if the recipe asks for more than it has."""
    if cluster.nodes > 1:
        raise InputError(
            f"cluster.nodes={cluster.nodes} asks for more than the 1 node available; "
            "use megarl slurm, or set cluster.address to join a Ray cluster"
        )

    import torch

    gpus = 0 if cluster.device == "cpu" else torch.cuda.device_count()
    kind: DeviceKind = "cuda" if gpus or cluster.device == "cuda" else "cpu"
    available = gpus if kind == "cuda" else max(_MIN_CPU_DEVICES, usable_cores())
    if cluster.devices_per_node > available:
        unit = "GPU(s)" if kind == "cuda" else "CPU devices (one process each)"
        raise InputError(
            f"cluster.devices_per_node={cluster.devices_per_node} asks for more than the {available} {unit} available"
        )
    return kind


def tune_this_process() -> None:
    """Set default environment variables for speed, unless the user has set them. Call before torch allocates memory."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")  # once this is set, forking prints no warning
    os.environ.setdefault(_HUGE_PAGES, "1")


def reuse_freed_memory() -> None:
    """Make glibc keep freed blocks for the next tensors, until `give_back_free_memory`.

    By default it returns large ones to the system at once, and faulting them in again takes a tenth of a pass on a CPU.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # its largest
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def give_back_free_memory(kind: str) -> None:
    """Return this process's cached free memory (torch's CUDA cache, or the C heap's) to the system.

    No other process can use cached memory, and a heap fragments.
    """
    if kind == "cuda":
        import torch

        torch.cuda.empty_cache()
    elif trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def worker_environment(kind: DeviceKind, threads: int | None, address: str) -> dict[str, str]:
    """Return the environment variables for a worker process on this machine.

    `address` is where the run's other nodes reach this one, or the loopback address if there are no others.
    """
    environment = {_HUGE_PAGES: os.environ.get(_HUGE_PAGES, "1")}
    if threads is not None:
        environment["OMP_NUM_THREADS"] = str(threads)
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        # By default gloo uses the address of the host's name, which is often a loopback address.
        if (interface := interface_with(address)) and (is_loopback(address) or os.environ.get(variable, "lo") == "lo"):
            environment[variable] = interface
    if kind == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    else:
        # torch 2.15's new NCCL back end takes GPU memory for every group at once, and many of Megatron's stay idle.
        environment["TORCH_DIST_USE_NCCL2"] = os.environ.get("TORCH_DIST_USE_NCCL2", "0")
        # Transformer Engine would compute float32 products in TF32, which torch does not.
        environment["NVIDIA_TF32_OVERRIDE"] = os.environ.get("NVIDIA_TF32_OVERRIDE", "0")
    return environment


def without_expandable_segments() -> dict[str, str]:
    """Return the allocator variables that turn on expandable segments, each with that option removed from its value."""
    found = {}
    for variable in _ALLOCATOR_VARIABLES:
        options = os.environ.get(variable, "").split(",")
        kept = [option for option in options if option.replace(" ", "").lower() != "expandable_segments:true"]
        if kept != options:
            found[variable] = ",".join(kept)
    return found


def disable_expandable_segments() -> list[str]:
    """Remove expandable segments from this process's environment, and return the names of the variables changed.

    CUDA IPC and SGLang's memory saver both fail with that option. Call this before CUDA starts.
    """
    os.environ.update(changed := without_expandable_segments())
    return list(changed)


def rank_order(processes: Sequence[tuple[str, int, str]]) -> list[int]:
    """Return the indices of `processes`, each an (address, bundle, GPU), sorted by node address and then by GPU.

    Ray hands out nodes and GPUs in no fixed order, and neighbouring ranks should be on neighbouring devices.
    """

    def key(index: int) -> tuple[bytes, int, int, str]:
        address, bundle, gpu = processes[index]
        try:
            return ipaddress.ip_address(address).packed, bundle, len(gpu), gpu
        except ValueError:  # Ray also accepts a host name as an address
            return address.encode(), bundle, len(gpu), gpu

    return sorted(range(len(processes)), key=key)
