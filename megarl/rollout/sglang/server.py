"""The life of one replica's SGLang processes."""

import asyncio
import contextlib
import ctypes
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Awaitable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import psutil

from megarl.cluster.signals import deaf_children
from megarl.errors import WorkerLostError

R = TypeVar("R")


class Server:
    """Starts SGLang, turns the death of any of its processes into an error, and ends only what it started.

    SGLang's own answer to a crash or a shutdown is to kill this process's whole tree, which may be the driver's.
    Its processes die with the thread that builds this object, so that must be the event loop's.
    """

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._loop = asyncio.get_running_loop()
        self._death: asyncio.Future[str] = self._loop.create_future()
        before = set(multiprocessing.active_children())
        try:
            with deaf_children():
                self.engine = _launch(arguments)
        except BaseException:
            _kill(_started_since(before))
            raise
        self.manager = self.engine.tokenizer_manager  # Engine's own methods refuse to run inside an event loop
        self._processes = _started_since(before)
        self._sentinels = [os.pidfd_open(process.pid) for process in self._processes]
        for sentinel, process in zip(self._sentinels, self._processes, strict=True):
            self._loop.add_reader(sentinel, self._note_death, sentinel, process.pid)
        self._shared_files = {file for process in self._processes for file in _shared_files(process.pid)}
        if self.manager is not None:  # a replica has one, on its first node
            self.manager._subprocess_watchdog.stop()
            _start_reply_loop(self.manager, self._loop)

    async def guard(self, call: Awaitable[R]) -> R:
        """Await a call that a dead process would never answer."""
        task = asyncio.ensure_future(call)
        try:
            await asyncio.wait([task, self._death], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
            if not task.done():
                raise WorkerLostError(self._death.result())
            return task.result()
        finally:
            task.cancel()

    def close(self) -> None:
        for task in self.manager.asyncio_tasks if self.manager else ():
            task.cancel()
        while self._sentinels:
            self._loop.remove_reader(sentinel := self._sentinels.pop())
            os.close(sentinel)
        _kill(self._processes)
        for file in self._shared_files:
            file.unlink(missing_ok=True)

    def _note_death(self, sentinel: int, pid: int) -> None:
        self._loop.remove_reader(sentinel)
        if not self._death.done():
            self._death.set_result(f"SGLang's process {pid} died; any traceback of its own is printed above")


def _launch(arguments: dict[str, Any]) -> Any:
    from sglang.srt.entrypoints.engine import Engine

    class OwnedEngine(Engine):  # type: ignore[misc]
        def shutdown(self) -> None:
            """`Server.close` does this, for SGLang's processes alone."""

    # A crashing child sends SIGQUIT here. `signal.signal` works on the main thread only, and a Ray actor is not on it.
    ctypes.CDLL(None).signal(signal.SIGQUIT, ctypes.c_void_p(signal.SIG_IGN))
    logging.getLogger(Engine.__module__).addFilter(lambda record: "SIGQUIT handler" not in record.getMessage())
    # Its children are spawned, and would each run the main script again, which may be one that calls `megarl.train`.
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        return OwnedEngine(**arguments, custom_sigquit_handler=signal.SIG_IGN)
    finally:
        sys.modules["__main__"] = main


def _start_reply_loop(manager: Any, loop: asyncio.AbstractEventLoop) -> None:
    """On the main thread SGLang takes over two signals as it starts this loop. Take them back."""
    handlers = {signal.SIGTERM: signal.getsignal(signal.SIGTERM), signal.SIGQUIT: signal.SIG_IGN}
    manager.auto_create_handle_loop()
    if threading.current_thread() is threading.main_thread():
        for number, handler in handlers.items():
            loop.remove_signal_handler(number)
            signal.signal(number, handler)


def _shared_files(pid: int | None) -> set[Path]:
    """The files that one of SGLang's processes has made in shared memory. It never removes them."""
    try:
        return {
            Path(region.path) for region in psutil.Process(pid).memory_maps() if region.path.startswith("/dev/shm/sgl")
        }
    except psutil.Error:
        return set()


def _started_since(before: set[multiprocessing.process.BaseProcess]) -> list[psutil.Process]:
    """With data-parallel attention, the schedulers are the children of a controller."""
    found = []
    for child in set(multiprocessing.active_children()) - before:
        with contextlib.suppress(psutil.Error):
            found.append(process := psutil.Process(child.pid))
            found += process.children() if "controller" in " ".join(process.cmdline()) else []
    return found


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    for child in multiprocessing.active_children():
        if any(child.pid == process.pid for process in processes):
            child.join(10)
