"""SIGTERM, SIGUSR1 and Ctrl-C: the first stops the run in order, and the second ends it at once."""

import contextlib
import os
import signal
import time
from typing import NoReturn, Self

from megarl.cluster.signals import STOP_SIGNALS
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
        if self._first is None:
            self._first = time.monotonic()
            hint = ". A second signal exits at once" if self._second_exits else ""
            _say(f"{name}: {'saving and ' if self._resumable else ''}stopping{hint}")
            self.stop.request(name)
        elif self._second_exits and time.monotonic() - self._first > _SAME_SIGNAL_S:
            _leave(f"error: ended at once by a second signal, {name}", 1)


def _say(message: str) -> None:
    """Past the streams' buffers, which the interrupted code may be in the middle of."""
    with contextlib.suppress(OSError):  # Ctrl-C also ends a `tee` that was reading
        os.write(2, f"{message}\n".encode())


def _leave(message: str, status: int) -> NoReturn:
    """Workers end when their driver does."""
    _say(message + (_SHOW_CURSOR if os.isatty(1) and os.isatty(2) else ""))
    os._exit(status)
