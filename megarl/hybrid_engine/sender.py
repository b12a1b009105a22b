"""A device's part in publishing weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from megarl.training.learner import Learner
from megarl.training.world import World
from megarl.weights.buckets import BucketHandle
from megarl.weights.exchange import Exchange
from megarl.weights.plan import Round


@dataclass(frozen=True)
class Duty:
    rounds: Sequence[Round]
    dtype: str
    shared: bool  # the engine rank on this device is another process
    bridge: tuple[int, int, str] | None  # in split placement: its rank in the group of both pools, their size and URL


class Sender:
    """A rollout device has no learner, and only receives."""

    def __init__(self, learner: Learner | None, world: World, duty: Duty) -> None:
        self._learner, self._shared = learner, duty.shared
        group = world.bridge(*duty.bridge) if duty.bridge else world.exchange_group
        parameters, like = learner.parameters() if learner else {}, torch.empty(0, dtype=getattr(torch, duty.dtype))
        self._exchange = Exchange(parameters, duty.rounds, group, duty.shared, like.to(world.device))

    def inbox(self) -> BucketHandle:
        return self._exchange.inbox.handle(self._shared)

    def send_round(self, version: int, index: int) -> int:
        """Fill this device's inbox, and return the bytes sent to other devices."""
        if self._learner is not None:
            self._learner.require("weights")
        sent = self._exchange.run(index)
        self._exchange.inbox.seal(version, index)
        return sent
