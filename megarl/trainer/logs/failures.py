"""Handling failures to write a log. They give a warning, once for each cause, and never end a run."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path

from megarl.config.secrets import hide
from megarl.errors import shortened

_LONGEST_REASON = 500


class LogFailures:
    """Turns failures to write logs into warnings, one for each file and cause."""

    def __init__(self, notice: Callable[[str], None]) -> None:
        self._notice = notice
        self._reported: set[tuple[str, object]] = set()
        self._seen: set[Path] = set()

    @contextlib.contextmanager
    def tolerated(self, name: str) -> Iterator[None]:
        """Turn an exception in the block into a warning. `name` is the file or folder that the block writes."""
        try:
            yield
        except Exception as error:
            self.report(name, error)

    def report(self, name: str, error: Exception) -> None:
        """Warn that `name` cannot be written, unless that was already reported for the same cause."""
        reason = shortened(hide(str(error)) or type(error).__name__, _LONGEST_REASON)
        self._seen = {path for path in self._seen if path.name != name.removesuffix("/")}  # it may never have been made
        cause = getattr(error, "errno", None) or type(error)
        self._warn(name, cause, f"cannot write {name}, and the run goes on without it until that works again: {reason}")

    def make_folder(self, folder: Path) -> None:
        """Create a folder if it is missing, and warn if it was deleted since the last call. May raise OSError."""
        self.expect(folder, f"{folder.name}/")
        folder.mkdir(parents=True, exist_ok=True)

    def expect(self, path: Path, name: str) -> None:
        """Warn if `path` has been deleted since an earlier call. Call this before each write to it."""
        if path in self._seen and not os.path.lexists(path):
            self._warn(name, "deleted", f"{name} was deleted during the run, and is begun again")
        self._seen.add(path)

    def _warn(self, name: str, cause: object, message: str) -> None:
        if (name, cause) not in self._reported:
            self._reported.add((name, cause))
            self._notice(f"Warning: {message}")


_CURRENT: ContextVar[LogFailures] = ContextVar("log_failures")


def current_failures() -> LogFailures:
    """Return the `LogFailures` of this task's open run folder or, outside a run, one that uses `warnings.warn`."""
    return _CURRENT.get(None) or LogFailures(warnings.warn)


@contextlib.contextmanager
def collecting(failures: LogFailures) -> Iterator[None]:
    """Make `current_failures` return `failures` inside the block, and in the tasks that the block starts."""
    before = current_failures()
    _CURRENT.set(failures)
    try:
        yield
    finally:
        _CURRENT.set(before)
