"""Workers as Ray actors, on a placement group with a bundle for each node. Import it once Ray is connected."""

import asyncio
import contextlib
import os
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from megarl.cluster.devices import DeviceKind, disable_expandable_segments, rank_order, usable_cores, worker_environment
from megarl.cluster.footprint import Footprint, erase, own_footprint
from megarl.cluster.host import Host
from megarl.cluster.inheritance import Inheritance
from megarl.cluster.network import LOOPBACK
from megarl.cluster.ray.inventory import explain_shortage
from megarl.cluster.workers import Cluster, Node, Process, together, wait_for_all
from megarl.config.schema import ClusterConfig
from megarl.errors import InputError, RunError, WorkerLostError

_CLOSE_TIMEOUT_S = 10
_PULSE_TIMEOUT_S = 10
_SURVEY_TIMEOUT_S = 2
_KILL_TIMEOUT_S = 120  # a GPU's driver can take long to free a killed process's memory
_CONCURRENT_CALLS = 100_000  # Ray's default of 1,000 would queue generation requests behind each other


@contextlib.asynccontextmanager
async def open_ray_cluster(config: ClusterConfig, kind: DeviceKind) -> AsyncIterator["RayCluster"]:
    cluster = RayCluster(config, kind)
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


@dataclass(frozen=True)
class _Whereabouts:
    address: str
    scratch: Path
    gpu: str  # as CUDA_VISIBLE_DEVICES names it, or nothing


class _RayHost(Host):
    """`gpus` are those that it shares with device processes. A device process gets its own from Ray."""

    def __init__(
        self,
        config: ClusterConfig,
        kind: DeviceKind,
        cores: Mapping[str, int],
        gpus: str | None,
        inherited: Inheritance,
    ) -> None:
        inherited.adopt()
        self._address = ray.util.get_node_ip_address() if config.nodes > 1 else LOOPBACK
        own_cores = min(usable_cores(), cores.get(ray.get_runtime_context().get_node_id(), usable_cores()))
        environment = worker_environment(kind, max(own_cores // config.devices_per_node, 1), self._address)
        disable_expandable_segments()  # a cluster's nodes have an environment of their own
        if gpus is None:
            # Megatron's sequence parallelism overlaps its transfers only with one queue. Engines keep their default.
            os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
        else:
            environment["CUDA_VISIBLE_DEVICES"] = gpus
        super().__init__(environment)

    async def whereabouts(self, folder: str) -> _Whereabouts:
        """The scratch folder lies in Ray's, and so goes when that does."""
        scratch = Path(ray._private.worker._global_node.get_session_dir_path()) / folder  # type: ignore[attr-defined]
        scratch.mkdir(mode=0o700, exist_ok=True)
        return _Whereabouts(self._address, scratch, ",".join(map(str, ray.get_gpu_ids())))

    async def pulse(self) -> None:
        """This has a thread of its own, and so answers while the process waits in a collective."""

    async def survey(self) -> Footprint:
        return own_footprint()

    async def erase(self, footprint: Footprint) -> list[int]:
        """On behalf of another process on this node."""
        return erase(footprint, _KILL_TIMEOUT_S)


class _RayProcess:
    node: Node

    def __init__(self, name: str, actor: Any, timeout_s: float) -> None:
        self.name, self.actor, self.timeout_s = name, actor, timeout_s

    async def pulse(self) -> None:
        await self.actor.pulse.options(concurrency_group="pulse").remote()

    async def request(self, method: str, *args: Any) -> Any:
        return await self._send(getattr(self.actor, method), *args)

    async def request_aside(self, method: str, *args: Any) -> Any:
        """On a second thread, so the reply does not wait for the process's work."""
        return await self._send(getattr(self.actor, method).options(concurrency_group="aside"), *args)

    async def _send(self, method: Any, *args: Any) -> Any:
        try:
            return await method.remote(*args)
        except ray.exceptions.RayTaskError as error:
            raise (error.cause if isinstance(error.cause, InputError | RunError) else RunError(error)) from None
        except ray.exceptions.ActorUnavailableError as error:
            raise WorkerLostError(f"its process cannot be reached. Ray says: {error}") from None
        except ray.exceptions.RayError as error:
            raise WorkerLostError(f"its process died. Ray says: {str(error).strip().splitlines()[-1]}") from None


class _FurtherProcess(_RayProcess):
    """One that can be ended alone. `neighbour` is a device's process on the same node, which does the killing."""

    def __init__(self, name: str, actor: Any, neighbour: _RayProcess, timeout_s: float) -> None:
        super().__init__(name, actor, timeout_s)
        self.node, self._neighbour = neighbour.node, neighbour
        self._footprint: Footprint | None = None

    async def request(self, method: str, *args: Any) -> Any:
        """The footprint is taken around each `create`, since a dead or frozen process cannot be asked for it."""
        if method != "create":
            return await super().request(method, *args)
        if self._footprint is None:
            await self._survey()
        await super().request(method, *args)
        await self._survey()
        return None

    async def end(self) -> None:
        with contextlib.suppress(TimeoutError, RunError):
            await asyncio.wait_for(self._survey(), _SURVEY_TIMEOUT_S)
        ray.kill(self.actor)
        if self._footprint is not None:
            erasing = {self._neighbour.name: self._neighbour.request_aside("erase", self._footprint)}
            (left,) = await wait_for_all(f"ending {self.name}", erasing, self._neighbour.timeout_s)
            if left:
                raise WorkerLostError(f"{self.name} was killed, but its processes {left} have not ended")

    async def _survey(self) -> None:
        found: Footprint = await self.request_aside("survey")
        self._footprint = self._footprint.merged(found) if self._footprint else found


class RayCluster(Cluster):
    processes: Sequence[_RayProcess]

    def __init__(self, config: ClusterConfig, kind: DeviceKind) -> None:
        self._config, self._kind = config, kind
        self._gpus_per_node = config.devices_per_node if kind == "cuda" else 0
        bundle = {"CPU": 1.0, "GPU": float(self._gpus_per_node)} if self._gpus_per_node else {"CPU": 1.0}
        self._group = ray.util.placement_group([bundle] * config.nodes, strategy="STRICT_SPREAD")
        self._gpus: list[str] = []
        self._beside: list[_FurtherProcess] = []
        self._started: list[_RayProcess] = []

    async def start(self) -> None:
        config = self._config
        try:
            await asyncio.wait_for(self._group.ready(), config.join_timeout_s)
        except TimeoutError:
            raise RunError(explain_shortage(config, self._gpus_per_node)) from None
        self._cores = {node["NodeID"]: int(node["Resources"].get("CPU", 0)) for node in ray.nodes()}
        bundles = [device // config.devices_per_node for device in range(config.devices)]
        started = [_RayProcess("a process", self._spawn(bundle, None), config.timeout_s) for bundle in bundles]
        self._started += started
        folder = f"megarl-{secrets.token_hex(4)}"
        requests = {f"process {i}": process.request("whereabouts", folder) for i, process in enumerate(started)}
        found: list[_Whereabouts] = await wait_for_all("start-up", requests, config.timeout_s)
        order = rank_order([(at.address, bundle, at.gpu) for at, bundle in zip(found, bundles, strict=True)])
        self.processes, self._gpus = [started[i] for i in order], [found[i].gpu for i in order]
        for device, index in enumerate(order):
            started[index].node = Node(bundles[index], found[index].address, found[index].scratch)
            started[index].name = f"the process of device {device}{self._where(started[index].node)}"

    def process_on(self, devices: Sequence[int]) -> Process:
        # It shares GPUs that the device processes have already claimed from Ray, so it claims none.
        gpus = ",".join(filter(None, (self._gpus[device] for device in devices)))
        return self.process_beside(devices[0], f"the engine on devices {list(devices)}", gpus)

    def process_beside(self, device: int, name: str, gpus: str = "") -> Process:
        neighbour = self.processes[device]
        actor = self._spawn(neighbour.node.number, gpus)
        process = _FurtherProcess(f"{name}{self._where(neighbour.node)}", actor, neighbour, self._config.timeout_s)
        self._beside.append(process)
        self._started.append(process)
        return process

    async def end(self, processes: Sequence[Process]) -> None:
        ending = [process for process in self._beside if process in processes]
        self._started = [process for process in self._started if process not in ending]  # `find_lost` passes over them
        await together(process.end() for process in ending)
        self._beside = [process for process in self._beside if process not in ending]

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

        async def close(process: _FurtherProcess) -> None:
            try:
                await asyncio.wait_for(process.request("clear"), _CLOSE_TIMEOUT_S)
            except (TimeoutError, RunError):  # dead or frozen, so it cannot remove its own files
                await asyncio.wait_for(process.end(), _CLOSE_TIMEOUT_S)

        await asyncio.gather(*map(close, self._beside), return_exceptions=True)
        for process in {*self._started, *self._beside}:
            ray.kill(process.actor)
        ray.util.remove_placement_group(self._group)

    def _where(self, node: Node) -> str:
        return f" on {node.address}" if self._config.nodes > 1 else ""

    def _spawn(self, bundle: int, gpus: str | None) -> Any:
        remote: Any = ray.remote  # its annotations lack this option
        actor_class = remote(concurrency_groups={"pulse": 1, "aside": 1})(_RayHost).options(
            num_cpus=0,
            num_gpus=int(gpus is None and self._kind == "cuda"),
            max_concurrency=_CONCURRENT_CALLS,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, placement_group_bundle_index=bundle),
        )
        # Ray stores these arguments, so they hold no secret. The driver hides those in the output that Ray forwards.
        return actor_class.remote(self._config, self._kind, self._cores, gpus, Inheritance(secret_masks={}))
