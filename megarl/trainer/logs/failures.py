"""A failure to log warns, once for each cause, and never ends a run."""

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
    def __init__(self, notice: Callable[[str], None]) -> None:
        self._notice = notice
        self._reported: set[tuple[str, object]] = set()
        self._seen: set[Path] = set()

    @contextlib.contextmanager
    def tolerated(self, name: str) -> Iterator[None]:
        """An exception ends the block with a warning. `name` is the file or folder that the block writes."""
        try:
            yield
        except Exception as error:
            self.report(name, error)

    def report(self, name: str, error: Exception) -> None:
        reason = shortened(hide(str(error)) or type(error).__name__, _LONGEST_REASON)
        self._seen = {path for path in self._seen if path.name != name.removesuffix("/")}  # it may never have been made
        cause = getattr(error, "errno", None) or type(error)
        self._warn(name, cause, f"cannot write {name}, and the run goes on without it until that works again: {reason}")

    def make_folder(self, folder: Path) -> None:
        """Make sure of a folder, with a warning if it has been deleted since the last call. Raises OSError."""
        self.expect(folder, f"{folder.name}/")
        folder.mkdir(parents=True, exist_ok=True)

    def expect(self, path: Path, name: str) -> None:
        """Call this before each write, to get a warning if what was written earlier has been deleted."""
        if path in self._seen and not os.path.lexists(path):
            self._warn(name, "deleted", f"{name} was deleted during the run, and is begun again")
        self._seen.add(path)

    def _warn(self, name: str, cause: object, message: str) -> None:
        if (name, cause) not in self._reported:
            self._reported.add((name, cause))
            self._notice(f"Warning: {message}")


_CURRENT: ContextVar[LogFailures] = ContextVar("log_failures")


def current_failures() -> LogFailures:
    """Those of the run folder that is open in this task. Outside a run, they are Python's warnings."""
    return _CURRENT.get(None) or LogFailures(warnings.warn)


@contextlib.contextmanager
def collecting(failures: LogFailures) -> Iterator[None]:
    """Make these the `current_failures` of the block, and of the tasks that it starts."""
    before = current_failures()
    _CURRENT.set(failures)
    try:
        yield
    finally:
        _CURRENT.set(before)
