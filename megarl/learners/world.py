"""A device process's place in the torch.distributed world of its pool of devices."""

import datetime
import functools

import torch
import torch.distributed as dist

from megarl.cluster.allocator import start_expanding, stop_expanding
from megarl.cluster.devices import reuse_freed_memory
from megarl.cluster.rendezvous import open_store


class World:
    def __init__(self, rank: int, size: int, device: str, rendezvous: str, timeout_s: float) -> None:
        self.rank, self.size = rank, size
        self.timeout = datetime.timedelta(seconds=timeout_s)
        self.device = torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")  # it sees only its own GPU
        if device == "cuda":
            torch.cuda.set_device(self.device)
            start_expanding()
        else:
            reuse_freed_memory()
        self._backend = "nccl" if device == "cuda" else "gloo"
        store = open_store(rendezvous, size, self.timeout)
        dist.init_process_group(self._backend, None, self.timeout, size, rank, store)

    @functools.cached_property
    def exchange_group(self) -> dist.ProcessGroup:
        """A process group of all the pool's ranks, used only for moving weights in a sync or an export."""
        return self._warmed(dist.new_group(timeout=self.timeout))

    def bridge(self, rank: int, size: int, rendezvous: str) -> dist.ProcessGroup:
        """Create a process group with another pool's ranks.

        torch's public functions make only subgroups of the world.
        """
        from torch.distributed import distributed_c10d as c10d

        store, name = open_store(rendezvous, size, self.timeout), c10d.GroupName("megarl-bridge")
        group, _ = c10d._new_process_group_helper(size, rank, [], self._backend, store, name, timeout=self.timeout)
        c10d._world.pg_group_ranks[group] = {peer: peer for peer in range(size)}
        return self._warmed(group)

    def close(self) -> None:
        dist.destroy_process_group()
        stop_expanding()

    def _warmed(self, group: dist.ProcessGroup) -> dist.ProcessGroup:
        """Run a first collective on the group, and return it. NCCL needs every rank to take part in the first call."""
        dist.all_reduce(torch.zeros(1, device=self.device), group=group)
        return group
