"""The recipe's `cluster` section: the machines and devices of a run."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from megarl.config.fields import MAX_DEVICES, Auto, BucketMib, DevicesPerNode, Nodes, OrAuto, Seconds, Section, Text

# On a GPU a round must be long enough to fill the network. On a CPU an inbox should stay in the cache.
_BUCKET_MIB = {"cuda": 256, "cpu": 32}


class ClusterConfig(Section):
    device: Literal["auto", "cuda", "cpu"] = Field(
        "auto", description="`cuda` or `cpu`. `auto` is cuda if a GPU is visible."
    )
    nodes: Nodes = Field(1, description="The number of machines. More than one needs Slurm or a Ray cluster.")
    address: Text | None = Field(
        None,
        description="A Ray cluster to join, as `HOST:PORT` or `auto`. null: `RAY_ADDRESS`, if that is set. `local`: "
        "never join one.",
    )
    devices_per_node: DevicesPerNode = Field(
        1, description="The number of GPUs to use on each node or, on a CPU, the number of processes."
    )
    placement: Literal["colocated", "split"] = Field(
        "colocated",
        description="`colocated`: the actor and the engines take turns on the same devices. `split`: each has its own "
        "devices.",
    )
    bucket_mib: Annotated[BucketMib | Auto, OrAuto] = Field(
        "auto",
        description="The bucket size of the weight sync. Each device has three buffers of half this size. `auto`: "
        f"{_BUCKET_MIB['cuda']} on CUDA, and {_BUCKET_MIB['cpu']} on a CPU.",
    )
    join_timeout_s: Seconds = Field(
        180.0, description="How long to wait for nodes to join the cluster, or to become free."
    )
    timeout_s: Seconds = Field(
        3600.0,
        description="How long to wait for one call to a worker, or for a busy engine's next token, before it counts as "
        "stalled.",
    )

    @property
    def devices(self) -> int:
        return self.nodes * self.devices_per_node

    @property
    def devices_by_node(self) -> list[range]:
        return [range(first, first + self.devices_per_node) for first in range(0, self.devices, self.devices_per_node)]

    def bucket_mib_on(self, device: str) -> float:
        return _BUCKET_MIB[device] if self.bucket_mib == "auto" else self.bucket_mib

    @model_validator(mode="after")
    def _not_too_many(self) -> Self:
        if self.devices > MAX_DEVICES:
            raise ValueError(f"nodes x devices_per_node is {self.devices}, and must be at most {MAX_DEVICES}")
        return self
