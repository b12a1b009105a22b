"""SIGTERM, SIGUSR1, SIGHUP and Ctrl-C: the first stops the run in order, and the second ends it at once."""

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
    """The handlers stay after the block: a signal during the interpreter's exit must not change the status."""

    def __init__(self, resumable: bool, second_exits: bool = True) -> None:
        self.stop, self._resumable, self._second_exits = Stop(), resumable, second_exits
        self.working = False  # until then, nothing has been started that would need ending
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
            _leave(f"Stopped by {name} before the start", os.EX_TEMPFAIL if self._resumable else 1)
        if number == signal.SIGHUP:  # it counts as neither the first nor the second: more follow a closing terminal
            self.stop.request(name)
        elif self._first is None:
            self._first = time.monotonic()
            hint = ". A second signal exits at once" if self._second_exits else ""
            _say(f"{name}: {'saving and ' if self._resumable else ''}stopping{hint}")
            self.stop.request(name)
        elif self._second_exits and time.monotonic() - self._first > _SAME_SIGNAL_S:
            _leave(f"error: ended at once by a second signal, {name}", 1)


@contextlib.contextmanager
def saving_before_fatal_signals(stop: Stop) -> Iterator[None]:
    """For a run inside a user's program. A signal that would end the program stops the run, and ends it afterwards."""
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


def _say(message: str) -> None:
    """Past the streams' buffers, which the interrupted code may be in the middle of."""
    with contextlib.suppress(OSError):  # Ctrl-C also ends a `tee` that was reading
        os.write(2, f"{message}\n".encode())


def _leave(message: str, status: int) -> NoReturn:
    """Workers end when their driver does."""
    _say(message + (_SHOW_CURSOR if os.isatty(1) and os.isatty(2) else ""))
    os._exit(status)
