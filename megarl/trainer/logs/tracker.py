"""What all experiment trackers share. The run folder has the same metrics, so a tracker's failure is a warning."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

from megarl.config.schema import Recipe
from megarl.config.secrets import hide
from megarl.config.trackers import TrackerConfig
from megarl.errors import shortened

Config = TypeVar("Config", bound=TrackerConfig)

_PRIVATE_SECTIONS = ("agent", "reward")  # they may hold a secret under a key that does not look like one
_LONGEST_REASON = 500


class Tracker(ABC, Generic[Config]):
    """Sends a run's metrics to a service. A subclass implements `_start`, `_send` and `_finish`."""

    NAME: ClassVar[str]  # of its key in `run`, and of its subfolder in the run folder
    TITLE: ClassVar[str]
    PACKAGES: ClassVar[str]  # for `pip install`

    def __init__(self, config: Config, recipe: Recipe, notice: Callable[[str], None]) -> None:
        self._config, self._notice = config, notice
        self._has_started = self._is_working = False
        self._folder = Path(recipe.run.dir) / self.NAME
        self._run_name = config.name or Path(recipe.run.dir).name
        self._recipe = {name: part for name, part in recipe.without_secrets().items() if name not in _PRIVATE_SECTIONS}

    def open(self) -> None:
        """Start the tracker's run or, if the run folder holds the id of one, resume that."""
        if self._has_started:
            return
        with self._disabled_on_failure():
            self._folder.mkdir(exist_ok=True)
            file = self._folder / "id"
            run_id, place = self._start(file.read_text().strip() if file.exists() else None)
            self._has_started = self._is_working = True
            file.write_text(run_id)
            self._notice(f"{self.TITLE}: {hide(place)}")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._is_working:
            with self._disabled_on_failure():
                self._send(step, metrics)

    def close(self, failed: bool) -> None:
        if self._has_started:
            with self._disabled_on_failure():
                self._finish(failed)

    @abstractmethod
    def _start(self, run_id: str | None) -> tuple[str, str]:
        """Start a run, or resume the one with this id. Return its id, and where a user can find it."""

    @abstractmethod
    def _send(self, step: int, metrics: Mapping[str, float]) -> None: ...

    @abstractmethod
    def _finish(self, failed: bool) -> None: ...

    @contextlib.contextmanager
    def _disabled_on_failure(self) -> Iterator[None]:
        """Turn an exception in the block into a warning, and stop logging to this tracker."""
        try:
            yield
        except Exception as error:  # the library's errors, and those of its service and the network
            self._is_working = False
            reason = shortened(hide(str(error)), _LONGEST_REASON)
            hint = f"; run `pip install {self.PACKAGES}`" if isinstance(error, ImportError) else ""
            self._notice(f"Warning: going on without {self.TITLE}: {reason}{hint}")
