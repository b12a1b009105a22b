"""A worker that can be replaced alone, while the rest of the run goes on."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from megarl.cluster.workers import Cluster, Process, Worker, cancel_all
from megarl.errors import InputError, RunError, WorkerLostError

T = TypeVar("T")
# How often in a row a worker is replaced, and how often the work of lost workers is handed to another.
MAX_REPLACEMENTS = 3


class Replaceable(Generic[T]):
    """Manages one worker that is restarted when it is lost, up to `MAX_REPLACEMENTS` times in a row.

    `spawn` makes the worker's processes, and `build` starts the worker in them. Both run again for a replacement.
    """

    def __init__(
        self,
        name: str,
        cluster: Cluster,
        spawn: Callable[[], Sequence[Process]],
        build: Callable[[Sequence[Process]], Awaitable[Worker[T]]],
        notice: Callable[[str], None],
    ) -> None:
        self.name, self._cluster, self._spawn, self._build, self._notice = name, cluster, spawn, build, notice
        self.worker: Worker[T] | None = None  # None from a loss until the replacement has started
        self._processes: Sequence[Process] = ()
        self._losses, self._cause = 0, ""  # the number of losses in a row, and the reason for the latest
        self._ending: asyncio.Task[None] | None = None
        self._replacing: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self._processes = self._spawn()
        self.worker = await self._build(self._processes)

    def lose(self, cause: str) -> None:
        """Record that the worker is lost, tell the user, and begin to kill what is left of it."""
        self._notice(f"Lost {self.name}: {cause}")
        self._losses, self._cause = self._losses + 1, cause
        self.worker = None
        self._end_processes()

    def mark_healthy(self) -> None:
        """Reset the count of losses in a row. Call this when the worker has completed real work."""
        self._losses = 0

    async def wait_until_ended(self) -> None:
        """Wait until a lost worker's processes are gone and their memory is free. Raises WorkerLostError."""
        if self._ending is not None:
            await asyncio.shield(self._ending)

    def replace(self) -> asyncio.Task[None]:
        """Start a new worker in the background, unless that is under way. The task may raise WorkerLostError."""
        if self._replacing is None:
            self._replacing = asyncio.create_task(self._replace())
        return self._replacing

    def raise_failure(self) -> None:
        """Raise WorkerLostError if `replace` has given up on this worker."""
        if self._replacing is not None and self._replacing.done():
            self._replacing.result()

    async def cancel_replacement(self) -> None:
        """Cancel a replacement that is under way, and kill the processes that it was starting."""
        replacing, self._replacing = self._replacing, None
        await cancel_all([replacing] if replacing else [])

    async def close(self) -> None:
        """Cancel all background tasks. The cluster ends any processes that remain."""
        await self.cancel_replacement()
        await cancel_all([self._ending] if self._ending else [])

    async def _replace(self) -> None:
        while self.worker is None:
            await self.wait_until_ended()
            if self._losses > MAX_REPLACEMENTS:
                raise WorkerLostError(f"{self.name} was lost {self._losses} times in a row. Last, {self._cause}")
            try:
                await self.start()
            # The first worker did start, so another try or a restart of the whole run may work.
            except (InputError, RunError) as error:
                self.lose(str(error))
            except asyncio.CancelledError:
                self._end_processes()
                raise
        self._replacing = None

    def _end_processes(self) -> None:
        processes, self._processes = self._processes, ()
        self._ending = asyncio.create_task(self._cluster.end(processes))
