"""An engine replica's Prometheus metrics: megarl's, and those that SGLang or vLLM itself keeps."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from prometheus_client import REGISTRY, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from megarl.cluster.exporter import Exporter
from megarl.rollout.engine import Engine

_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"


class LibraryMetrics:
    """Collects SGLang's or vLLM's metrics. Their child processes write to files, and their front end registers here."""

    def __init__(self) -> None:
        self._collectors: list[Collector] = []

    @contextlib.contextmanager
    def capturing(self, folder: Path) -> Iterator[None]:
        """Capture the metrics of a library that is launched inside the block."""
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


def export_engine(engine: Engine, host: str) -> Exporter:
    def collect() -> Iterator[Metric]:
        counts, (version, awake) = engine.counts, engine.status()
        yield CounterMetricFamily("megarl_engine_requests", "Requests received.", counts.received)
        yield CounterMetricFamily("megarl_engine_prompt_tokens", "Their tokens, cached or not.", counts.prompt_tokens)
        yield CounterMetricFamily("megarl_engine_generated_tokens", "Tokens sampled.", counts.generated_tokens)
        yield GaugeMetricFamily("megarl_engine_requests_running", "Or waiting.", counts.received - counts.ended)
        yield GaugeMetricFamily("megarl_engine_awake", "1 while it may generate.", awake)
        yield GaugeMetricFamily("megarl_engine_weight_version", "-1 while it has no complete weights.", version)
        yield from engine.own_metrics()

    return Exporter(host, collect)
