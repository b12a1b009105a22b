"""An episode's time limit, which is paused while the episode waits for a resource that it shares with others."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator

_TICK_S = 1.0


class EpisodeClock:
    """A timeout for one episode that can be paused while the episode queues for an engine or a tool.

    Queueing time depends on the batch and the cluster, so it must not decide an episode's reward. With
    `discounts_stalls`, nor does the time for which the event loop is blocked, as by an update on a single device.
    """

    def __init__(self, limit_s: float, discounts_stalls: bool = False) -> None:
        self._left_s, self._discounts_stalls = limit_s, discounts_stalls
        self._ticker: asyncio.TimerHandle | None = None
        self._deadline: asyncio.Timeout | None = None
        self._waits = 0
        self._stopped_at, self._earlier_stops_s = 0.0, 0.0
        self.expired = False

    @property
    def stopped_s(self) -> float:
        """The total number of seconds for which the clock has been paused so far."""
        return self._earlier_stops_s + (time.monotonic() - self._stopped_at if self._waits else 0)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run the block under the time limit. At the limit the block is cancelled, and `expired` is set."""
        self._deadline = deadline = asyncio.timeout(self._left_s)
        if self._discounts_stalls:
            self._tick()
        try:
            async with deadline:
                yield
        except TimeoutError:
            if not deadline.expired():
                raise
        finally:
            if self._ticker:
                self._ticker.cancel()
            self._deadline, self.expired = None, deadline.expired()

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Pause the clock for the duration of the block.

        Such blocks may overlap, in any of the episode's tasks. The clock runs again when the last one ends.
        """
        if not self._waits:
            self._stop()
        self._waits += 1
        try:
            yield
        finally:
            self._waits -= 1
            if not self._waits:
                self._resume()

    def _tick(self) -> None:
        """Move the deadline back if this call comes very late. It then runs before the deadline's own timer does."""
        loop = asyncio.get_running_loop()
        late_s, deadline = loop.time() - self._ticker.when() if self._ticker else 0, self._deadline
        if late_s > _TICK_S and deadline and not deadline.expired() and (end := deadline.when()) is not None:
            deadline.reschedule(end + late_s)
        self._ticker = loop.call_later(_TICK_S, self._tick)

    def _stop(self) -> None:
        self._stopped_at = time.monotonic()
        if self._deadline and not self._deadline.expired() and (end := self._deadline.when()) is not None:
            self._left_s = end - asyncio.get_running_loop().time()
            if self._left_s > 0:
                self._deadline.reschedule(None)

    def _resume(self) -> None:
        self._earlier_stops_s += time.monotonic() - self._stopped_at
        if self._deadline and self._deadline.when() is None:
            self._deadline.reschedule(asyncio.get_running_loop().time() + self._left_s)
