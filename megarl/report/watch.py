"""Warning of trouble while a run goes on."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from megarl.report.files import number
from megarl.report.trouble import find_trouble


class Watch:
    """Follows a run's metrics, and gives one notice for each kind of trouble, when it first shows."""

    def __init__(self, notice: Callable[[str], None]) -> None:
        self._notice, self._warned = notice, set[str]()
        self._series: dict[str, dict[int, float]] = defaultdict(dict)

    def start_from(self, rows: Mapping[int, Mapping[str, float]]) -> None:
        """Replace all that was added with these metrics, by step."""
        self._series.clear()
        for step in sorted(rows):
            self.add(step, rows[step])

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            if number(value) is not None:
                self._series[name][step] = value

    def warn(self) -> None:
        for trouble in find_trouble(self._series, running=True):
            if trouble.title not in self._warned:
                self._warned.add(trouble.title)
                self._notice(str(trouble))
