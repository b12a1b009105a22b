"""Handling SIGTERM, SIGUSR1, SIGHUP and Ctrl-C: the first stops the run cleanly, and a second ends it at once."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import NoReturn, Self

from megarl.cluster.signals import STOP_SIGNALS, is_under_nohup
from megarl.trainer.stopping import Stop

_SAME_SIGNAL_S = 0.02  # `timeout` signals its child and then its whole group, so one request may arrive twice
_SHOW_CURSOR = "\x1b[?25h"


class StopSignals:
    """A context manager that turns the first stop signal into a request to stop, and a second into an exit.

    The handlers stay after the block, since a signal during the interpreter's exit must not change the status.
    """

    def __init__(self, resumable: bool, second_exits: bool = True) -> None:
        self.stop, self._resumable, self._second_exits = Stop(), resumable, second_exits
        self.working = False  # until this is set, a signal exits at once, as nothing needs cleaning up
        self._first: float | None = None
        self._ended = False

    def __enter__(self) -> Self:
        for number in STOP_SIGNALS:
            if not is_under_nohup(number):
                signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        self._ended = True

    def _handle(self, number: int, _: object) -> None:
        name = signal.Signals(number).name
        if self._ended:
            return
        if not self.working:
            _exit_now(f"Stopped by {name} before the start", os.EX_TEMPFAIL if self._resumable else 1)
        # A closing terminal sends several, so SIGHUP counts as neither a first nor a second signal.
        if number == signal.SIGHUP:
            self.stop.request(name)
        elif self._first is None:
            self._first = time.monotonic()
            hint = ". A second signal exits at once" if self._second_exits else ""
            _write_unbuffered(f"{name}: {'saving and ' if self._resumable else ''}stopping{hint}")
            self.stop.request(name)
        elif self._second_exits and time.monotonic() - self._first > _SAME_SIGNAL_S:
            _exit_now(f"error: ended at once by a second signal, {name}", 1)


@contextlib.contextmanager
def saving_before_fatal_signals(stop: Stop) -> Iterator[None]:
    """Defer fatal signals for a run inside a user's program, so that the run can save first.

    A stop signal that would have ended the program stops the run instead, and is raised again after the block.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    fatal = [number for number in STOP_SIGNALS if on_main_thread and signal.getsignal(number) == signal.SIG_DFL]
    received: list[int] = []

    def handle(number: int, _: object) -> None:
        received.append(number)
        stop.request(signal.Signals(number).name)

    for number in fatal:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def _write_unbuffered(message: str) -> None:
    """Write a line straight to standard error, past the buffers that the interrupted code may be in the middle of."""
    with contextlib.suppress(OSError):  # Ctrl-C also ends a `tee` that was reading
        os.write(2, f"{message}\n".encode())


def _exit_now(message: str, status: int) -> NoReturn:
    """Print a message and exit at once, with no clean-up. Workers end when their driver does."""
    _write_unbuffered(message + (_SHOW_CURSOR if os.isatty(1) and os.isatty(2) else ""))
    os._exit(status)
