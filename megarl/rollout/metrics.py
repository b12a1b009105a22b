"""An engine replica's metrics for Prometheus."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from megarl.cluster.exporter import Exporter
from megarl.rollout.engine import Engine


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
