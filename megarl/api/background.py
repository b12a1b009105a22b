"""An event loop on a thread of its own, so that blocking code, even in a notebook, can drive asynchronous workers."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

R = TypeVar("R")


class BackgroundLoop:
    """An event loop on a background thread, which runs one submitted coroutine at a time.

    The loop keeps running between calls, so that it can replace a lost engine while the caller is busy.
    """

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._one_at_a_time = asyncio.Lock()
        self._thread = threading.Thread(target=self._loop.run_forever, name="megarl session", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, R], cancellable: bool = False) -> R:
        """Run `work` after any earlier calls, and wait for its result.

        Ctrl-C cancels `work` if it is `cancellable`. Other work is first finished, so that it is never left half done.
        """
        future = asyncio.run_coroutine_threadsafe(self._in_turn(work), self._loop)
        try:
            return future.result()
        except KeyboardInterrupt:
            if cancellable:
                future.cancel()
            else:
                concurrent.futures.wait([future])
            raise

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _in_turn(self, work: Coroutine[Any, Any, R]) -> R:
        async with self._one_at_a_time:
            return await work
