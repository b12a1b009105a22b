"""Running an object in a child process that can be killed. This is the place for code that may never return."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Awaitable, Callable
from typing import Any

import psutil

from megarl.cluster.inheritance import InheritedState
from megarl.cluster.process_tree import END, continue_under_guard, kill_tree
from megarl.cluster.signals import ignore_stop_signals_here, stop_signals_blocked_in_children
from megarl.cluster.tracebacks import MESSAGE_CHARS, traceback_text
from megarl.config.secrets import hide
from megarl.config.user_sources import SOURCES
from megarl.errors import InputError, RunError, shortened

_LENGTH_BYTES = 8
_START_TIMEOUT_S = 300
_END_TIMEOUT_S = 5
_COMMAND = (sys.executable, "-P", "-c", f"from {__name__} import serve; serve()")


class ChildLostError(RunError):
    """A child process died, or was killed for missing a deadline, before it replied.

    The message is a predicate such as "died", which the caller puts after a subject of its own.
    """


class CallTimeoutError(ChildLostError):
    """A child process was still working on a call at its deadline, so a retry would probably time out too."""


class UnhealthyProcessError(Exception):
    """Raised inside a child process to have that process replaced, as a MemoryError does.

    The message is a predicate such as "ran out of memory", which the caller puts after a subject of its own.
    """


class Child:
    """A handle on the object `factory(*args)` in a child process, which starts on the first call and after a loss.

    The object's synchronous methods run one at a time on the main thread, and may use signals. Async ones run
    concurrently on another thread. The process is not an asyncio subprocess, because importing SGLang replaces the
    event loop policy, after which those cannot start.
    """

    def __init__(self, factory: Callable[..., Any], *args: Any) -> None:
        self._factory, self._args = factory, args
        self._process: subprocess.Popen[bytes] | None = None
        self._starting = asyncio.Lock()
        self._numbers = itertools.count()
        self._pending: dict[int, asyncio.Future[Any]] = {}
        self.losses = 0  # how often the process has ended; a change tells a caller that the object's state is gone

    async def start(self) -> None:
        async with self._starting:
            if self._process is None:
                ours, theirs = socket.socketpair()
                with theirs:
                    reader, self._writer = await asyncio.open_connection(sock=ours)
                    with stop_signals_blocked_in_children():
                        self._process = subprocess.Popen(_COMMAND, stdin=theirs.fileno(), start_new_session=True)
                self._listener = asyncio.create_task(self._listen(reader))
                try:
                    await self._request(self._factory, (InheritedState(), *self._args), _START_TIMEOUT_S)
                except BaseException:
                    self.stop()
                    raise

    async def call(self, method: str, *args: Any, timeout_s: float | None) -> Any:
        """Call a method of the object, and return its result. The process is killed if it takes over `timeout_s`.

        Raises ChildLostError if the process is lost. If the method raises InputError, that is passed on, and any other
        exception becomes a RunError with the traceback.
        """
        await self.start()
        return await self._request(method, args, timeout_s)

    def stop(self, reason: str = "was stopped", kind: type[ChildLostError] = ChildLostError) -> None:
        """Kill the child process and every process that it started. Pending calls fail with `kind(reason)`."""
        process, self._process = self._process, None
        if process is None:
            return
        self.losses += 1
        self._listener.cancel()
        self._writer.close()
        process.send_signal(END)
        try:
            process.wait(_END_TIMEOUT_S)
        except subprocess.TimeoutExpired:  # the guard process itself is frozen
            kill_tree(process.pid)
            process.wait()
        for reply in self._pending.values():
            if not reply.done():
                reply.set_exception(kind(reason))

    async def _request(self, target: Any, args: tuple[Any, ...], timeout_s: float | None) -> Any:
        number, loop = next(self._numbers), asyncio.get_running_loop()
        self._writer.write(_frame((number, target, args)))
        reply = self._pending[number] = loop.create_future()
        try:
            await asyncio.wait([reply], timeout=timeout_s)
            if timeout_s is None:
                return reply.result()
            if not reply.done():  # this event loop may itself have been held up, with the reply waiting to be read
                await asyncio.wait([reply], timeout=min(timeout_s / 10, 1))
            if not reply.done():
                if self._is_frozen():
                    self.stop("was frozen")
                else:
                    self.stop(f"was still running after {timeout_s:g} s", CallTimeoutError)
            return reply.result()
        finally:
            del self._pending[number]
            if not reply.cancel():
                reply.exception()  # retrieve it, or asyncio would log an exception that a cancelled caller never saw

    def resident_bytes(self) -> int:
        """Return the memory that the child process takes, or 0 if it is not running."""
        with contextlib.suppress(psutil.Error):
            return sum(process.memory_info().rss for process in self._guarded())
        return 0

    def _is_frozen(self) -> bool:
        """Return whether the child process is suspended, as by SIGSTOP or a debugger."""
        with contextlib.suppress(psutil.Error):
            suspended = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
            return any(process.status() in suspended for process in self._guarded())
        return False

    def _guarded(self) -> list[psutil.Process]:
        """Return the processes below the guard that `start` made, which do the work. Raises psutil.Error."""
        return psutil.Process(self._process.pid).children() if self._process else []

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                size = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
                number, result, error, sources = pickle.loads(await reader.readexactly(size))
                SOURCES.update(sources | SOURCES)
                if isinstance(error, UnhealthyProcessError):
                    self.stop(str(error))
                    return
                if reply := self._pending.get(number):
                    if error:
                        reply.set_exception(error)
                    else:
                        reply.set_result(result)
        self.stop("died")


def serve() -> None:
    """Run the child process: build the object, then answer calls to it. Standard input is a socket to the parent."""
    continue_under_guard()
    ignore_stop_signals_here()
    requests, replies, writing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(0), "wb"), threading.Lock()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    shared: set[str] = set()  # paths of the user's source files that the parent already has

    def send(number: int, result: Any = None, error: Exception | None = None) -> None:
        with writing:
            sources = {path: SOURCES[path] for path in list(SOURCES) if path not in shared}
            replies.write(_frame((number, result, None if error is None else _portable(error), sources)))
            shared.update(sources)
            replies.flush()

    async def send_when_done(number: int, work: Awaitable[Any]) -> None:
        try:
            send(number, await work)
        except Exception as error:
            send(number, error=error)

    instance = None
    while size := int.from_bytes(requests.read(_LENGTH_BYTES)):
        number, target, args = pickle.loads(requests.read(size))
        try:
            if instance is None:
                args[0].adopt()
                shared.update(SOURCES)
                instance = target(*args[1:])
                send(number)
            elif inspect.isawaitable(result := getattr(instance, target)(*args)):
                asyncio.run_coroutine_threadsafe(send_when_done(number, result), background_loop())
            else:
                send(number, result)
        except Exception as error:
            send(number, error=error)


@functools.cache
def background_loop() -> asyncio.AbstractEventLoop:
    """Return the event loop on which a child process runs its object's async methods. The first call starts it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _portable(error: Exception) -> Exception:
    """Convert an exception to one that is safe to send to the parent: picklable, of bounded length, without secrets."""
    if isinstance(error, MemoryError | UnhealthyProcessError):
        return UnhealthyProcessError("ran out of memory" if isinstance(error, MemoryError) else str(error))
    if isinstance(error, InputError):
        return InputError(shortened(hide(str(error)), MESSAGE_CHARS))
    return RunError(traceback_text(error))


def _frame(message: Any) -> bytes:
    """Pickle a message, and prefix it with its length."""
    payload = pickle.dumps(message)
    return len(payload).to_bytes(_LENGTH_BYTES) + payload
