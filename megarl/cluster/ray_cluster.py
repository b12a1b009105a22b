"""Worker processes as Ray actors on a placement group with one bundle for each node."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from megarl.cluster.devices import DeviceKind, usable_cores
from megarl.cluster.host import Host
from megarl.cluster.ray_runtime import import_ray, private_ray
from megarl.cluster.workers import Cluster, Process, wait_for_all
from megarl.config.schema import ClusterConfig
from megarl.errors import InputError, RunError, WorkerLostError

ray = import_ray()

_QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS"
_CLOSE_TIMEOUT_S = 10
_PULSE_TIMEOUT_S = 10
_CONCURRENT_CALLS = 100_000  # Ray's default of 1,000 would queue generation requests behind each other


@contextlib.asynccontextmanager
async def open_ray_cluster(
    config: ClusterConfig, kind: DeviceKind, environment: Mapping[str, str], scratch: Path
) -> AsyncIterator["RayCluster"]:
    with private_ray(usable_cores(), config.devices_per_node if kind == "cuda" else 0, str(scratch)):
        cluster = RayCluster(config, kind, environment, scratch)
        try:
            await cluster.start()
            yield cluster
        except RunError as error:
            # The first to report a dead or stalled rank is often a peer that was waiting for it.
            if culprits := await cluster.find_lost(stalled_too=isinstance(error, WorkerLostError)):
                raise WorkerLostError(f"{'; '.join(culprits)}. The first report was that {error}") from error
            raise
        finally:
            await cluster.stop()


class _RayHost(Host):
    async def gpu(self) -> str:
        """The GPU that Ray gave this process, as CUDA_VISIBLE_DEVICES names it, or nothing."""
        return ",".join(map(str, import_ray().get_gpu_ids()))

    async def pulse(self) -> None:
        """This has a thread of its own, and so answers while the process waits in a collective."""


class _RayProcess:
    def __init__(self, name: str, actor: Any, timeout_s: float) -> None:
        self.name, self.actor, self.timeout_s = name, actor, timeout_s

    async def pulse(self) -> None:
        await self.actor.pulse.options(concurrency_group="pulse").remote()

    async def request(self, method: str, *args: Any) -> Any:
        try:
            return await getattr(self.actor, method).remote(*args)
        except ray.exceptions.RayTaskError as error:
            raise (error.cause if isinstance(error.cause, InputError | RunError) else RunError(error)) from None
        except ray.exceptions.ActorUnavailableError as error:
            raise WorkerLostError(f"its process cannot be reached. Ray says: {error}") from None
        except ray.exceptions.RayError as error:
            raise WorkerLostError(f"its process died. Ray says: {str(error).strip().splitlines()[-1]}") from None


class RayCluster(Cluster):
    def __init__(self, config: ClusterConfig, kind: DeviceKind, environment: Mapping[str, str], scratch: Path) -> None:
        self._config, self._environment, self.scratch = config, environment, scratch
        self._gpus_each = int(kind == "cuda")
        self._gpus: list[str] = []
        self._beside: list[_RayProcess] = []
        self._started: list[_RayProcess] = []

    async def start(self) -> None:
        config = self._config
        bundle = {"CPU": 1, "GPU": config.devices_per_node} if self._gpus_each else {"CPU": 1}
        self._group = ray.util.placement_group([bundle] * config.nodes, strategy="STRICT_SPREAD")
        await wait_for_all("placement", {"the placement group": self._group.ready()}, config.timeout_s)
        nodes = [device // config.devices_per_node for device in range(config.devices)]
        # Megatron's sequence parallelism overlaps its transfers only with one queue. Engines keep their own default.
        environment = {_QUEUES: os.environ.get(_QUEUES, "1"), **self._environment}
        started = [self._spawn("a device", node, self._gpus_each, environment) for node in nodes]
        requests = {f"device {index}": process.request("gpu") for index, process in enumerate(started)}
        gpus = await wait_for_all("start-up", requests, config.timeout_s)
        # Ray hands GPUs out in no fixed order, and neighbouring ranks should be on neighbouring devices.
        order = sorted(range(config.devices), key=lambda i: (nodes[i], len(gpus[i]), gpus[i]))
        self.processes, self._gpus = [started[i] for i in order], [gpus[i] for i in order]
        for rank, index in enumerate(order):
            started[index].name = f"trainer rank {rank}"

    def process_on(self, devices: Sequence[int]) -> Process:
        # It shares GPUs that the device processes have already claimed from Ray, so it claims none.
        visible = ",".join(self._gpus[device] for device in devices) if self._gpus_each else ""
        environment = {**self._environment, "CUDA_VISIBLE_DEVICES": visible}
        self._beside.append(
            self._spawn(
                f"the engine on devices {list(devices)}", devices[0] // self._config.devices_per_node, 0, environment
            )
        )
        return self._beside[-1]

    async def find_lost(self, stalled_too: bool) -> list[str]:
        async def examine(process: _RayProcess) -> str | None:
            try:
                await asyncio.wait_for(process.pulse(), _PULSE_TIMEOUT_S)
            except (TimeoutError, ray.exceptions.ActorUnavailableError):
                return f"{process.name} has stalled" if stalled_too else None
            except ray.exceptions.RayError:
                return f"{process.name} died"
            return None

        return [finding for finding in await asyncio.gather(*map(examine, self._started)) if finding]

    async def stop(self) -> None:
        """Engines get a moment to end their children. Device processes may be stuck in a collective, and get none."""
        closing = asyncio.gather(*(process.request("clear") for process in self._beside), return_exceptions=True)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(closing, _CLOSE_TIMEOUT_S)
        for process in self._started:
            ray.kill(process.actor)

    def _spawn(self, name: str, node: int, gpus: int, environment: Mapping[str, str]) -> _RayProcess:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        actor_class = ray.remote(concurrency_groups={"pulse": 1})(_RayHost).options(
            num_cpus=0,
            num_gpus=gpus,
            max_concurrency=_CONCURRENT_CALLS,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, placement_group_bundle_index=node),
        )
        self._started.append(_RayProcess(name, actor_class.remote(dict(environment)), self._config.timeout_s))
        return self._started[-1]
