"""A trainer rank's part in publishing weights."""

from collections.abc import Sequence

from megarl.training.learner import Learner
from megarl.training.world import World
from megarl.weights.buckets import BucketHandle
from megarl.weights.exchange import Exchange
from megarl.weights.plan import Round


class Sender:
    """`shared` says that the engine rank on this device is another process."""

    def __init__(self, learner: Learner, world: World, rounds: Sequence[Round], shared: bool) -> None:
        self._learner, self._shared = learner, shared
        self._exchange = Exchange(learner.parameters(), rounds, world.exchange_group, shared)

    def inbox(self) -> BucketHandle:
        return self._exchange.inbox.handle(self._shared)

    def send_round(self, version: int, index: int) -> int:
        """Fill this device's inbox, and return the bytes sent to other devices."""
        self._learner.require("weights")
        sent = self._exchange.run(index)
        self._exchange.inbox.seal(version, index)
        return sent
