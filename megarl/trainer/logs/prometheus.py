"""Prometheus: the driver's metrics, and the service-discovery file that lists it and the engines."""

import asyncio
import contextlib
import json
import re
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from megarl.cluster.exporter import Exporter
from megarl.cluster.network import local_address_for
from megarl.cluster.workers import Worker, cancel_all, together
from megarl.config.run import RunConfig
from megarl.errors import InputError, RunError
from megarl.rollout.engine import Engine
from megarl.rollout.metrics import export_engine
from megarl.rollout.router import Router
from megarl.trainer.progress import Progress
from megarl.trainer.session import AsyncSession
from megarl.weights.files.durable import replace_text


class Monitor:
    """A `Progress` that passes everything on to another, and keeps each metric's latest value for Prometheus."""

    def __init__(self, run: RunConfig, progress: Progress) -> None:
        self._run, self._progress = run, progress
        self._file = Path(run.prometheus_targets or Path(run.dir) / "prometheus.json")
        self._latest: dict[str, float] = {}
        self._starts = 0
        if run.prometheus:
            self._write_targets([])

    def notice(self, message: str) -> None:
        self._progress.notice(message)

    def phase(self, name: str) -> None:
        self._progress.phase(name)

    def step(self, step: int, total: int, metrics: Mapping[str, float]) -> None:
        position = {"step": step, "steps": total, "last_step_timestamp_seconds": time.time()}
        named = {re.sub(r"[\W_]+", "_", name.replace("@", "_at_"), flags=re.ASCII): x for name, x in metrics.items()}
        self._latest = self._latest | named | position  # a new dict, since another thread reads it
        self._progress.step(step, total, metrics)

    @contextlib.asynccontextmanager
    async def following(self, session: AsyncSession) -> AsyncIterator[None]:
        """Export the driver's and the engines' metrics for the block, which spans the life of one set of workers.

        The service-discovery file is rewritten whenever a replica is lost or replaced. Without `run.prometheus` this
        does nothing.
        """
        if not self._run.prometheus:
            yield
            return
        self._starts += 1
        host = local_address_for(session.actor.ranks.processes[0].node.address)
        with contextlib.closing(Exporter(host, self._collect)) as driver:
            addresses: dict[int, str] = {}  # of the replicas' exporters, by the replica's key

            async def refresh(router: Router) -> None:
                new = [engine for engine in router.roster.replicas.values() if engine.key not in addresses]
                for engine, address in zip(new, await together(map(self._export, new)), strict=True):
                    if address is not None:
                        addresses[engine.key] = address
                self._write_targets(
                    [(driver.address(), {"role": "driver"}), *_engine_targets(session.routers, addresses)]
                )

            async def follow(router: Router) -> None:
                async for _ in router.rosters():
                    await refresh(router)

            self._write_targets([(driver.address(), {"role": "driver"})])
            await together(map(refresh, session.routers.values()))
            followers = [asyncio.create_task(follow(router)) for router in session.routers.values()]
            try:
                yield
            finally:
                await cancel_all(followers)
                self._write_targets([])

    async def _export(self, engine: Worker[Engine]) -> str | None:
        """Start an exporter in a replica's process, and return its address. If that fails, warn and return None."""
        process = engine.process
        try:
            exporter = await Worker.create(engine.name, process, export_engine, engine, process.node.address)
            return await exporter.call(Exporter.address)
        except RunError as error:
            self.notice(f"Warning: Prometheus will not see {engine.name}: {error}")
            return None

    def _collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily("megarl_worker_restarts", "How often lost workers were replaced.", self._starts - 1)
        for name, value in self._latest.items():
            yield GaugeMetricFamily(f"megarl_{name}", "Of the latest step that had it.", value)

    def _write_targets(self, targets: list[tuple[str, dict[str, str]]]) -> None:
        """Write `(address, labels)` pairs to the service-discovery file. Raises InputError if it is not megarl's."""
        run = {"run": Path(self._run.dir).name}
        try:
            if self._file.exists() and not _lists_only_megarl(self._file):
                raise InputError(f"{self._file} holds something else; choose another run.prometheus_targets")
            self._file.parent.mkdir(parents=True, exist_ok=True)
            groups = [{"targets": [address], "labels": run | labels} for address, labels in targets]
            replace_text(self._file, json.dumps(groups) + "\n")
        except OSError as error:
            self.notice(f"Warning: cannot write Prometheus's targets to {self._file}: {error}")


def _engine_targets(routers: Mapping[str, Router], addresses: Mapping[int, str]) -> list[tuple[str, dict[str, str]]]:
    return [
        (addresses[engine.key], {"role": role, "replica": str(number)})
        for role, router in routers.items()
        for number, engine in router.roster.replicas.items()
        if engine.key in addresses
    ]


def _lists_only_megarl(file: Path) -> bool:
    try:
        groups = json.loads(file.read_bytes() or b"[]")
        return isinstance(groups, list) and all({"run", "role"} <= group["labels"].keys() for group in groups)
    except (ValueError, LookupError, TypeError, AttributeError):
        return False
