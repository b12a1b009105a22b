"""torch's profiler in a worker process."""

from pathlib import Path

from torch import profiler


class Tracer:
    def __init__(self) -> None:
        self._profile: profiler.profile | None = None

    def start(self) -> None:
        self._profile = profiler.profile(activities=profiler.supported_activities(), record_shapes=True)
        self._profile.start()

    def save(self, file: Path) -> None:
        """As a trace that Perfetto opens."""
        profile = self._profile
        assert profile is not None
        self.close()
        file.parent.mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(str(file))

    def close(self) -> None:
        if self._profile is not None:
            self._profile.stop()
            self._profile = None
