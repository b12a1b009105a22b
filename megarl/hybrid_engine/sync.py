"""The driver's part in a weight sync: one call to each device, and one to each engine replica."""

import asyncio
import contextlib
import itertools
from collections.abc import Collection, Sequence

from megarl.cluster.workers import Worker, WorkerGroup, cancel_all
from megarl.errors import RunError
from megarl.hybrid_engine.replicas import Replicas
from megarl.hybrid_engine.sender import Sender, SendReport
from megarl.rollout.engine import Engine


class WeightSync:
    """Starts all senders and engines on a sync, and waits for them. They hand the buckets over among themselves."""

    def __init__(self, senders: WorkerGroup[Sender], members: Sequence[Sequence[int]], minimum_bytes: int) -> None:
        """`members` has, for each replica, the numbers of the senders on its devices."""
        self.senders, self.minimum_bytes, self._members = senders, minimum_bytes, members
        self._numbers = itertools.count()  # a version of the weights may be sent twice, so syncs have their own

    def senders_of(self, replica: int) -> WorkerGroup[Sender]:
        return WorkerGroup([self.senders.workers[member] for member in self._members[replica]])

    async def run(self, replicas: Replicas, version: int) -> int:
        """Give the running replicas the trainer's weights as `version`, and return the bytes that crossed devices.

        An engine's error is raised only once the senders have finished, since the trainer's next collective must not
        meet a round that is still under way.
        """
        sync = next(self._numbers)
        with_engine = {member for number in replicas.numbers for member in self._members[number]}

        async def update(number: int, engine: Worker[Engine]) -> None:
            try:
                await engine.call(Engine.update, version, sync)
            except Exception:
                await self.senders_of(number).call(Sender.go_on_alone, sync)
                raise

        updating = asyncio.ensure_future(replicas.each(update))
        try:
            reports = await self._send(sync, with_engine)
            for number, members in enumerate(self._members):
                if stall := next(filter(None, (reports[member].stall for member in members)), None):
                    replicas.lose(number, stall)
            await updating
        finally:
            await cancel_all([updating])
        return sum(report.sent_bytes for report in reports)

    async def _send(self, sync: int, with_engine: Collection[int]) -> list[SendReport]:
        """Run every device's sender. `with_engine` has the numbers of those whose engine replica is running.

        If this is cancelled, it waits until the senders have finished their rounds without the engines. A rank that
        went on to the trainer's next collective would deadlock with a peer that is still in a round.
        """
        arguments = [(sync, member in with_engine) for member in range(len(self.senders.workers))]
        sending = asyncio.ensure_future(self.senders.scatter(Sender.send, arguments))
        try:
            return await asyncio.shield(sending)
        except asyncio.CancelledError:
            with contextlib.suppress(RunError):
                await self.senders.call(Sender.go_on_alone, sync)
                await sending
            raise
        finally:
            await cancel_all([sending])
