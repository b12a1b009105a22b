"""An engine library's own Prometheus metrics, which only its HTTP server would serve."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from prometheus_client import REGISTRY, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"


class LibraryMetrics:
    """Its other processes write theirs to files, and its front end registers its own in this process."""

    def __init__(self) -> None:
        self._collectors: list[Collector] = []

    @contextlib.contextmanager
    def capturing(self, folder: Path) -> Iterator[None]:
        """Launch it inside this."""
        folder.mkdir()
        before, os.environ[_FOLDER_VARIABLE] = set(REGISTRY._collector_to_names), str(folder)
        try:
            yield
        finally:
            del os.environ[_FOLDER_VARIABLE]
            for collector in set(REGISTRY._collector_to_names) - before:
                REGISTRY.unregister(collector)  # or a later engine in this process could not register its own
                self._collectors.append(collector)
        self._collectors.append(MultiProcessCollector(None, str(folder)))  # type: ignore[no-untyped-call]

    def collect(self) -> Iterator[Metric]:
        for collector in self._collectors:
            yield from collector.collect()
