"""A device process's place in the run's torch.distributed world."""

import datetime
import functools
from pathlib import Path

import torch
import torch.distributed as dist


class World:
    def __init__(self, rank: int, size: int, device: str, rendezvous: Path, timeout_s: float) -> None:
        self.rank, self.size = rank, size
        self.timeout = datetime.timedelta(seconds=timeout_s)
        # A process sees only its own GPU. A file needs no port, and a TCP store would query the DNS resolver.
        self.device = torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")
        if device == "cuda":
            torch.cuda.set_device(self.device)
        backend = "nccl" if device == "cuda" else "gloo"
        dist.init_process_group(backend, f"file://{rendezvous}", self.timeout, world_size=size, rank=rank)

    @functools.cached_property
    def exchange_group(self) -> dist.ProcessGroup:
        """All ranks, for moving weights. It has been used once: NCCL needs every rank in a group's first call."""
        group: dist.ProcessGroup = dist.new_group(timeout=self.timeout)
        dist.all_reduce(torch.zeros(1, device=self.device), group=group)
        return group

    def close(self) -> None:
        dist.destroy_process_group()
