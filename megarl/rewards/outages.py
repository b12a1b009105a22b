"""Telling an outage of a scorer's service from an answer that cannot be scored, and retrying through it."""

import asyncio
import math
import random
import re
import socket
import time
from collections.abc import Awaitable, Callable, Iterator

from megarl.rewards.result import Outage, Score

ScoreCall = Callable[[], Awaitable[Score]]

_FIRST_WAIT_S, LONGEST_WAIT_S = 1.0, 30.0
_BUSY_STATUSES = (429, 502, 503, 504)
# requests, urllib3, httpx, aiohttp, openai and redis each have their own connection errors, with similar names.
_NO_CONNECTION = re.compile(r"Connect(ion)?(Error|Timeout)|NetworkError|RemoteProtocolError|ServiceUnavailable")


def outage_of(error: BaseException) -> Outage | None:
    """Return whether an exception, or one that it was raised from, shows that a scorer's service is down.

    The result is "certain", "possible" if this one answer may have caused it, or None.
    """
    found: Outage | None = None
    for link in _chain(error):
        status, names = _http_status(link), " ".join(kind.__name__ for kind in type(link).__mro__)
        # These count as connection errors, but one slow answer causes them too, as does a pipe to the model's program.
        if isinstance(link, BrokenPipeError | ConnectionResetError) or "APITimeoutError" in names:
            return "possible"
        if status in _BUSY_STATUSES or isinstance(link, socket.gaierror) or _NO_CONNECTION.search(names):
            return "certain"
        if (status or 0) >= 500 or (status is None and (isinstance(link, OSError) or "Timeout" in names)):
            found = "possible"
    return found


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.exceptions[0] if isinstance(error, ExceptionGroup) else error.__cause__ or error.__context__


def _http_status(error: BaseException) -> int | None:
    holders = error, getattr(error, "response", None)
    found = (getattr(holder, name, None) for holder in holders for name in ("status_code", "status"))
    return next((status for status in found if isinstance(status, int)), None)


def growing_waits() -> Iterator[float]:
    """Yield the seconds to wait between retries: exponential back-off, with jitter so that retries spread out."""
    wait_s = _FIRST_WAIT_S
    while True:
        yield wait_s * random.uniform(0.5, 1)
        wait_s = min(2 * wait_s, LONGEST_WAIT_S)


class OutageRetrier:
    """Calls one scorer or judge, and retries while its service is down. It does not retry until `allow` is called."""

    def __init__(self, name: str) -> None:
        self._name, self._limit_s = name, 0.0
        self._known_good: ScoreCall | None = None  # scores again the latest answer that got a score
        self._down_since = math.inf  # the time of the first sign of an outage since that score
        self._waiting = 0

    def allow(self, limit_s: float, notice: Callable[[str], None]) -> None:
        """Allow waits of up to `limit_s` for an outage to end. `notice` is told when one begins and ends."""
        self._limit_s, self._notice = limit_s, notice

    async def score(self, attempt: ScoreCall) -> Score:
        """Call `attempt`, retrying it through an outage, and return its last `Score`."""
        score = await attempt()
        if score.outage and self._limit_s:
            self._down_since = min(self._down_since, time.monotonic())
            # If the service is up, retry once: it may have come back only since this answer failed.
            score = await (self._wait(attempt, score) if await self._is_down(score) else attempt())
        if score.value is not None:
            self._known_good, self._down_since = attempt, math.inf
        return score

    async def _is_down(self, failed: Score) -> bool:
        """Return whether a failed score means that the service is down.

        A timeout or a server error may be caused by one answer, so it counts only if an answer that got a score earlier
        now fails too.
        """
        if failed.outage == "certain":
            return True
        if self._known_good is not None and (await self._known_good()).outage:
            return True
        self._down_since = math.inf
        return False

    async def _wait(self, attempt: ScoreCall, score: Score) -> Score:
        """Retry `attempt` until the service is back or the deadline passes, and return the last `Score`.

        All answers share one deadline, or a service that stays down would cost each of them the whole wait.
        """
        self._down_since = min(self._down_since, time.monotonic())
        deadline, waits = self._down_since + self._limit_s, growing_waits()
        if not self._waiting and time.monotonic() < deadline:
            cause = score.failure.strip().splitlines()[-1]
            self._notice(
                f"{self._name} seems down, and is tried again for reward.outage_wait_s={self._limit_s:g}: {cause}"
            )
        self._waiting += 1
        try:
            while (left_s := deadline - time.monotonic()) > 0:
                await asyncio.sleep(min(next(waits), left_s))
                if (score := await attempt()).outage and not await self._is_down(score):
                    return await attempt()
                if not score.outage:
                    if self._waiting == 1:
                        self._notice(f"{self._name} is back")
                    return score
        finally:
            self._waiting -= 1
        return score._replace(failure=f"{score.failure}\nIt was down for all of reward.outage_wait_s={self._limit_s:g}")
