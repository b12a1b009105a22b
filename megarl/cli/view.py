"""Showing a run's progress: a line for each step, and a progress bar if there is a terminal."""

import contextlib
import sys
from collections.abc import Iterator, Mapping

from rich import progress
from rich.console import Console

from megarl.cli.terminal import printable, step_line
from megarl.config.streams import guard_streams
from megarl.trainer.progress import Progress


class Lines:
    """Shows a run's progress as plain lines on standard output, which suits a log file."""

    def notice(self, message: str) -> None:
        with contextlib.suppress(OSError):  # a closed pipe or a full disk must not end a run
            print(printable(message), flush=True)

    def phase(self, name: str) -> None:
        """Do nothing: a log file has no place for the current phase, which holds only for a moment."""

    def step(self, step: int, total: int, metrics: Mapping[str, float]) -> None:
        if metrics:
            self.notice(step_line(step, total, metrics))


class _Bar(Lines):
    """Shows a run's progress on a terminal, as lines with a live progress bar."""

    def __init__(self, bar: progress.Progress) -> None:
        self._bar, self._task = bar, bar.add_task("", total=None)

    def notice(self, message: str) -> None:
        self._bar.console.out(printable(message), highlight=False)

    def phase(self, name: str) -> None:
        self._bar.update(self._task, description=name)

    def step(self, step: int, total: int, metrics: Mapping[str, float]) -> None:
        super().step(step, total, metrics)
        self._bar.update(self._task, completed=step, total=total)


@contextlib.contextmanager
def open_view() -> Iterator[Progress]:
    """Yield a progress display for the block: a bar on a terminal, and plain lines otherwise."""
    guard_streams(are_logs=True)
    console = Console()
    if not sys.stdout.isatty() or console.is_dumb_terminal:
        yield Lines()
        return
    columns = (
        progress.SpinnerColumn(),
        progress.BarColumn(bar_width=24),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        "left",
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    # Steps can take many minutes, and the estimate needs several of them in its window.
    with progress.Progress(
        *columns, console=console, transient=True, refresh_per_second=4, speed_estimate_period=86400
    ) as bar:
        yield _Bar(bar)
