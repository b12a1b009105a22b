"""The processes that an engine's library starts: their death becomes an error, and only they are ever ended."""

import asyncio
import contextlib
import multiprocessing
import os
import sys
from collections.abc import Awaitable, Callable, Iterator
from types import ModuleType
from typing import TypeVar

import psutil

from megarl.cluster.footprint import note_temporary_folder
from megarl.cluster.signals import stop_signals_blocked_in_children
from megarl.errors import WorkerLostError
from megarl.rollout.folders import socket_folder, temporary_files_in

R = TypeVar("R")


class EngineProcesses:
    """The child processes of one SGLang or vLLM replica.

    They die with the thread that starts them, so that must be the event loop's.
    """

    def __init__(self, library: str, has_ranks_below: Callable[[psutil.Process], bool]) -> None:
        self._library, self._has_ranks_below, self._loop = library, has_ranks_below, asyncio.get_running_loop()
        self._death: asyncio.Future[str] = self._loop.create_future()
        self._sentinels: list[int] = []
        self.folder = socket_folder()
        note_temporary_folder(self.folder.path)
        self.all: list[psutil.Process] = []

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        before = set(multiprocessing.active_children())
        # They are spawned, and would each run the main script again, which may be one that calls `megarl.train`.
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            with stop_signals_blocked_in_children(), temporary_files_in(str(self.folder.path)):
                yield
        except BaseException:
            self._adopt(before)
            self.close()
            raise
        finally:
            sys.modules["__main__"] = main
        self._adopt(before)
        for process in self.all:
            sentinel = os.pidfd_open(process.pid)
            self._sentinels.append(sentinel)
            self._loop.add_reader(sentinel, self._note_death, sentinel, process.pid)

    async def guard(self, call: Awaitable[R]) -> R:
        """Await a call that a dead process would never answer."""
        task = asyncio.ensure_future(call)
        try:
            await asyncio.wait([task, self._death], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
            if self._death.done() and (not task.done() or task.exception()):
                raise WorkerLostError(self._death.result())
            return task.result()
        finally:
            task.cancel()

    def close(self) -> None:
        if not self._death.done():
            self._death.set_result(f"{self._library} was shut down")
        while self._sentinels:
            sentinel = self._sentinels.pop()
            self._loop.remove_reader(sentinel)
            os.close(sentinel)
        for process in self.all:
            with contextlib.suppress(psutil.Error):
                process.kill()
        for child in multiprocessing.active_children():
            if any(child.pid == process.pid for process in self.all):
                child.join(10)
        self.folder.close()

    def _adopt(self, before: set[multiprocessing.process.BaseProcess]) -> None:
        for child in set(multiprocessing.active_children()) - before:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(child.pid)
                self.all.append(process)
                self.all += process.children() if self._has_ranks_below(process) else []

    def _note_death(self, sentinel: int, pid: int) -> None:
        self._loop.remove_reader(sentinel)
        if not self._death.done():
            self._death.set_result(f"{self._library}'s process {pid} died; any traceback of its own is printed above")
