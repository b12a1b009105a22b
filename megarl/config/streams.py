"""Wrapping standard output and error so that they mask secrets, and do not fail when their reader has gone."""

import errno
import os
import sys
from collections.abc import Iterable
from typing import Any, TextIO

from megarl.config.secrets import hide

_READER_IS_GONE = (errno.EPIPE, errno.EIO, errno.ECONNRESET, errno.EBADF)  # as after `| head`, or a hang-up


class _GuardedStream:
    """A text stream that masks secrets in what it writes, and drops its output once nobody reads it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self.is_log = stream, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(hide(text) if isinstance(text, str) else text)
        except OSError as error:
            self._survive(error)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._survive(error)

    def _survive(self, error: OSError) -> None:
        if error.errno in _READER_IS_GONE:
            _discard_output(self._stream.fileno())
        elif not self.is_log:
            raise error


def guard_streams(are_logs: bool = False) -> None:
    """Wrap `sys.stdout` and `sys.stderr` for the life of the process, so that they mask secrets.

    Output that has no reader is dropped. Any other failure, such as a full disk, is raised unless `are_logs`.
    """
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name) or open(os.devnull, "w")  # noqa: SIM115  (None if the command began with it closed)
        guarded = stream if isinstance(stream, _GuardedStream) else _GuardedStream(stream)
        guarded.is_log = are_logs
        setattr(sys, name, guarded)


def _discard_output(broken: int) -> None:
    """Redirect a broken file descriptor to /dev/null, along with stdout or stderr if it leads to the same reader.

    This is done to the descriptors because libraries write to them directly, and new processes inherit them.
    """
    same = [descriptor for descriptor in (1, 2) if descriptor != broken and _same_file(descriptor, broken)]
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (broken, *same):
        os.dup2(nowhere, descriptor)
    if nowhere != broken:
        os.close(nowhere)


def _same_file(first: int, second: int) -> bool:
    try:
        return os.path.sameopenfile(first, second)
    except OSError:
        return False
