"""Serving metrics to Prometheus from a thread, which answers while the event loop is busy."""

import socketserver
import threading
from collections.abc import Callable, Iterable

from prometheus_client import CollectorRegistry, Metric, MetricsHandler

from megarl.cluster.network import family_of, join_address


class Exporter:
    """An HTTP server that gives Prometheus the metrics from `collect`, on a port that the system chooses."""

    def __init__(self, host: str, collect: Callable[[], Iterable[Metric]]) -> None:
        class MetricsServer(socketserver.ThreadingTCPServer):  # unlike HTTPServer, it does not look its name up in DNS
            address_family, daemon_threads = family_of(host), True

        self.collect, registry = collect, CollectorRegistry()
        registry.register(self)
        self._server = MetricsServer((host, 0), MetricsHandler.factory(registry))
        self._address = join_address(host, self._server.server_address[1])
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def address(self) -> str:
        return self._address

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
