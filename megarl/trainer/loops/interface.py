"""What the loop trains on and how: RL, a replay or supervised fine-tuning."""

import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, Protocol

from megarl.learners.group import LearnerGroup
from megarl.learners.learner import OffloadPart
from megarl.rollout.router import Router
from megarl.trainer.checkpoints.manifest import RunState
from megarl.trainer.logs.metrics import Metrics
from megarl.trajectory import Trajectory

Engines = dict[str, Router]  # by what they serve. A router's roster lists the replicas that are running


@dataclass(frozen=True)
class Batch:
    step: int
    trajectories: list[Trajectory]  # to train on
    sampled: list[Trajectory]  # those, and any that dynamic sampling passed over
    prompts_drawn: int  # since the start of the run
    untrained: list[int]  # those of them that are for later steps
    started: float  # by time.perf_counter
    generated: float
    stream: dict[str, Any] = field(default_factory=dict)  # the rest of the prompt stream's state


class Devices(Protocol):
    """Who holds device memory. `HybridEngine` describes the methods."""

    metrics: dict[str, float]

    def training(self) -> contextlib.AbstractAsyncContextManager[None]: ...
    async def publish(self, version: int) -> None: ...
    async def reclaim(self, *parts: OffloadPart) -> None: ...


class Unshared:
    """With no engine, the actor keeps the devices."""

    def __init__(self) -> None:
        self.metrics: dict[str, float] = {}

    def training(self) -> contextlib.AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()

    async def publish(self, version: int) -> None:
        """There is nobody to publish to."""

    async def reclaim(self, *parts: OffloadPart) -> None:
        """They never left."""


class Course(Protocol):
    devices: Devices
    trained: list[LearnerGroup]  # the actor first
    engines: Engines

    def batches(self, after: RunState) -> AsyncGenerator[Batch, None]: ...

    async def learn(self, batch: Batch, state: RunState) -> tuple[Metrics, RunState]:
        """While the learners hold the devices. The state comes back with the course's own part of it updated."""

    async def validate(self, step: int) -> Metrics:
        """Nothing, if there is no validation data."""
