"""An object in a process of its own, which can be killed: the place for code that may never return."""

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

from megarl.cluster.inheritance import Inheritance
from megarl.cluster.process_tree import END, continue_under_guard, kill_tree
from megarl.cluster.signals import deaf_children, stay_deaf_alone
from megarl.cluster.tracebacks import MESSAGE_CHARS, traceback_text
from megarl.config.secrets import hide
from megarl.config.user_sources import SOURCES
from megarl.errors import InputError, RunError, shortened

_LENGTH_BYTES = 8
_START_TIMEOUT_S = 300
_END_TIMEOUT_S = 5
_COMMAND = (sys.executable, "-P", "-c", f"from {__name__} import serve; serve()")


class ChildLostError(RunError):
    """The process died, or was killed for missing a deadline, before it replied. The message follows "it"."""


class CallTimeoutError(ChildLostError):
    """The process was at work on a call when its deadline came, so the same call would probably be late again."""


class UnhealthyProcessError(Exception):
    """Raised in a child, like MemoryError, it has the process replaced. The message follows "it"."""


class Child:
    """`factory(*args)` is built on the first call, and again after a loss.

    Plain methods run on the main thread, one at a time, and may use signals. Async ones run concurrently on another.
    It is not an asyncio subprocess: importing SGLang replaces the event loop policy, after which those cannot start.
    """

    def __init__(self, factory: Callable[..., Any], *args: Any) -> None:
        self._factory, self._args = factory, args
        self._process: subprocess.Popen[bytes] | None = None
        self._starting = asyncio.Lock()
        self._numbers = itertools.count()
        self._pending: dict[int, asyncio.Future[Any]] = {}
        self.losses = 0  # whoever keeps state in the object can tell from this that it is gone

    async def start(self) -> None:
        async with self._starting:
            if self._process is None:
                ours, theirs = socket.socketpair()
                with theirs:
                    reader, self._writer = await asyncio.open_connection(sock=ours)
                    with deaf_children():
                        self._process = subprocess.Popen(_COMMAND, stdin=theirs.fileno(), start_new_session=True)
                self._listener = asyncio.create_task(self._listen(reader))
                try:
                    await self._ask(self._factory, (Inheritance(), *self._args), _START_TIMEOUT_S)
                except BaseException:
                    self.stop()
                    raise

    async def call(self, method: str, *args: Any, timeout_s: float | None) -> Any:
        """Raises ChildLostError, an InputError of the method's, or RunError with the traceback of any other."""
        await self.start()
        return await self._ask(method, args, timeout_s)

    def stop(self, reason: str = "was stopped", kind: type[ChildLostError] = ChildLostError) -> None:
        """With whatever it started."""
        process, self._process = self._process, None
        if process is None:
            return
        self.losses += 1
        self._listener.cancel()
        self._writer.close()
        process.send_signal(END)
        try:
            process.wait(_END_TIMEOUT_S)
        except subprocess.TimeoutExpired:  # the guard itself is frozen
            kill_tree(process.pid)
            process.wait()
        for reply in self._pending.values():
            if not reply.done():
                reply.set_exception(kind(reason))

    async def _ask(self, target: Any, args: tuple[Any, ...], timeout_s: float | None) -> Any:
        number, loop = next(self._numbers), asyncio.get_running_loop()
        self._writer.write(_frame((number, target, args)))
        reply = self._pending[number] = loop.create_future()
        try:
            await asyncio.wait([reply], timeout=timeout_s)
            if timeout_s is None:
                return reply.result()
            if not reply.done():  # this loop may itself have been held up, with the reply there to be read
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
                reply.exception()  # so that one which a cancelled caller never saw is not logged

    def _is_frozen(self) -> bool:
        """As by SIGSTOP or a debugger."""
        with contextlib.suppress(psutil.Error):
            guarded = psutil.Process(self._process.pid).children() if self._process else []
            return any(process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP) for process in guarded)
        return False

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
                    reply.set_exception(error) if error else reply.set_result(result)
        self.stop("died")


def serve() -> None:
    """The child's main function. Its standard input is a socket."""
    continue_under_guard()
    stay_deaf_alone()
    requests, replies, writing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(0), "wb"), threading.Lock()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    shared: set[str] = set()  # the user's files that the parent has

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

    resident = None
    while size := int.from_bytes(requests.read(_LENGTH_BYTES)):
        number, target, args = pickle.loads(requests.read(size))
        try:
            if resident is None:
                args[0].adopt()
                shared.update(SOURCES)
                resident = target(*args[1:])
                send(number)
            elif inspect.isawaitable(result := getattr(resident, target)(*args)):
                asyncio.run_coroutine_threadsafe(send_when_done(number, result), background_loop())
            else:
                send(number, result)
        except Exception as error:
            send(number, error=error)


@functools.cache
def background_loop() -> asyncio.AbstractEventLoop:
    """In a child, where its async methods run."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _portable(error: Exception) -> Exception:
    """Not every exception survives pickling, and a user's may be of any length."""
    if isinstance(error, MemoryError | UnhealthyProcessError):
        return UnhealthyProcessError("ran out of memory" if isinstance(error, MemoryError) else str(error))
    if isinstance(error, InputError):
        return InputError(shortened(hide(str(error)), MESSAGE_CHARS))
    return RunError(traceback_text(error))


def _frame(message: Any) -> bytes:
    payload = pickle.dumps(message)
    return len(payload).to_bytes(_LENGTH_BYTES) + payload
