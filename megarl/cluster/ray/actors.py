"""Worker processes as Ray actors, on a placement group with one bundle per node. Import this once Ray is connected."""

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
from megarl.cluster.footprint import Footprint, current_footprint, erase
from megarl.cluster.host import Host
from megarl.cluster.inheritance import InheritedState
from megarl.cluster.network import LOOPBACK
from megarl.cluster.object_store import set_object_store
from megarl.cluster.ray.inventory import explain_shortage
from megarl.cluster.ray.object_store import RayObject
from megarl.cluster.workers import Cluster, Node, Process, together, wait_for_all
from megarl.config.cluster import ClusterConfig
from megarl.errors import InputError, RunError, WorkerLostError

_CLOSE_TIMEOUT_S = 10
_PING_TIMEOUT_S = 10
_FOOTPRINT_TIMEOUT_S = 2
_KILL_TIMEOUT_S = 120  # a GPU's driver can take long to free a killed process's memory
_CONCURRENT_CALLS = 100_000  # Ray's default of 1,000 would queue generation requests behind each other


@contextlib.asynccontextmanager
async def open_ray_cluster(config: ClusterConfig, kind: DeviceKind) -> AsyncIterator["RayCluster"]:
    """Start a `RayCluster` for the block. If the block fails, the error also names any dead or stalled process."""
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
class _ActorLocation:
    """Where Ray has placed an actor: its node's address, scratch folder and cores, and its GPU."""

    address: str
    scratch: Path
    cores: int
    gpu: str  # as CUDA_VISIBLE_DEVICES names it; empty on a CPU


class _RayHost(Host):
    """The Ray actor class of every worker process.

    `gpus` is None for a device's process, which gets its GPU from Ray. For an auxiliary process, such as an engine's,
    it lists the GPUs that are shared with device processes.
    """

    def __init__(
        self,
        config: ClusterConfig,
        kind: DeviceKind,
        cores: Mapping[str, int],
        gpus: str | None,
        inherited: InheritedState,
    ) -> None:
        inherited.adopt()
        set_object_store(RayObject)
        self._address = ray.util.get_node_ip_address() if config.nodes > 1 else LOOPBACK
        self._cores = min(usable_cores(), cores.get(ray.get_runtime_context().get_node_id(), usable_cores()))
        environment = worker_environment(kind, max(self._cores // config.devices_per_node, 1), self._address)
        disable_expandable_segments()  # on a cluster, this node's environment may differ from the driver's
        if gpus is None:
            # Megatron's sequence parallelism overlaps its transfers only with one CUDA work queue. Engines keep their
            # default.
            os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
        else:
            environment["CUDA_VISIBLE_DEVICES"] = gpus
        super().__init__(environment)

    async def locate(self, folder: str) -> _ActorLocation:
        """Create the node's scratch folder, and report where this actor runs.

        The folder lies in Ray's session folder, and so is removed with it.
        """
        scratch = Path(ray._private.worker._global_node.get_session_dir_path()) / folder  # type: ignore[attr-defined]
        scratch.mkdir(mode=0o700, exist_ok=True)
        return _ActorLocation(self._address, scratch, self._cores, ",".join(map(str, ray.get_gpu_ids())))

    async def ping(self) -> None:
        """Answer a liveness check. It runs on its own thread, so it answers while the process waits in a collective."""

    async def footprint(self) -> Footprint:
        return current_footprint()

    async def erase(self, footprint: Footprint) -> list[int]:
        """Kill another worker on this node and remove its files. Return the pids that did not end in time."""
        return erase(footprint, _KILL_TIMEOUT_S)


class _RayProcess:
    """The driver's handle on one `_RayHost` actor. It turns Ray's errors into megarl's."""

    node: Node

    def __init__(self, name: str, actor: Any, timeout_s: float) -> None:
        self.name, self.actor, self.timeout_s = name, actor, timeout_s

    async def ping(self) -> None:
        await self.actor.ping.options(concurrency_group="ping").remote()

    async def request(self, method: str, *args: Any) -> Any:
        return await self._send(getattr(self.actor, method), *args)

    async def request_on_cleanup_thread(self, method: str, *args: Any) -> Any:
        """Call a method on the actor's second thread, so that the reply does not wait for the process's main work."""
        return await self._send(getattr(self.actor, method).options(concurrency_group="cleanup"), *args)

    async def _send(self, method: Any, *args: Any) -> Any:
        try:
            return await method.remote(*args)
        except ray.exceptions.RayTaskError as error:
            raise (error.cause if isinstance(error.cause, InputError | RunError) else RunError(error)) from None
        except ray.exceptions.ActorUnavailableError as error:
            raise WorkerLostError(f"its process cannot be reached. Ray says: {error}") from None
        except ray.exceptions.RayError as error:
            raise WorkerLostError(f"its process died. Ray says: {str(error).strip().splitlines()[-1]}") from None


class _AuxiliaryProcess(_RayProcess):
    """A process beyond the devices' own, such as an engine's or an episode worker's, which can be killed alone.

    `neighbour` is a device's process on the same node, which does the killing.
    """

    def __init__(self, name: str, actor: Any, neighbour: _RayProcess, timeout_s: float) -> None:
        super().__init__(name, actor, timeout_s)
        self.node, self._neighbour = neighbour.node, neighbour
        self._footprint: Footprint | None = None

    async def request(self, method: str, *args: Any) -> Any:
        """Call a `Host` method, and record the process's footprint around each `create`.

        The footprint is needed to clean up after the process, and a dead or frozen process cannot be asked for it.
        """
        if method != "create":
            return await super().request(method, *args)
        if self._footprint is None:
            await self._record_footprint()
        await super().request(method, *args)
        await self._record_footprint()
        return None

    async def end(self) -> None:
        with contextlib.suppress(TimeoutError, RunError):
            await asyncio.wait_for(self._record_footprint(), _FOOTPRINT_TIMEOUT_S)
        ray.kill(self.actor)
        if self._footprint is not None:
            erasing = {self._neighbour.name: self._neighbour.request_on_cleanup_thread("erase", self._footprint)}
            (left,) = await wait_for_all(f"ending {self.name}", erasing, self._neighbour.timeout_s)
            if left:
                raise WorkerLostError(f"{self.name} was killed, but its processes {left} have not ended")

    async def _record_footprint(self) -> None:
        found: Footprint = await self.request_on_cleanup_thread("footprint")
        self._footprint = self._footprint.merged(found) if self._footprint else found


class RayCluster(Cluster):
    """A run's worker processes as Ray actors: one for each device, and auxiliary ones on request."""

    processes: Sequence[_RayProcess]

    def __init__(self, config: ClusterConfig, kind: DeviceKind) -> None:
        self._config, self._kind = config, kind
        self._gpus_per_node = config.devices_per_node if kind == "cuda" else 0
        bundle = {"CPU": 1.0, "GPU": float(self._gpus_per_node)} if self._gpus_per_node else {"CPU": 1.0}
        self._group = ray.util.placement_group([bundle] * config.nodes, strategy="STRICT_SPREAD")
        self._gpus: list[str] = []
        self._auxiliary: list[_AuxiliaryProcess] = []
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
        requests = {f"process {i}": process.request("locate", folder) for i, process in enumerate(started)}
        found: list[_ActorLocation] = await wait_for_all("start-up", requests, config.timeout_s)
        order = rank_order([(at.address, bundle, at.gpu) for at, bundle in zip(found, bundles, strict=True)])
        self.processes, self._gpus = [started[i] for i in order], [found[i].gpu for i in order]
        for device, index in enumerate(order):
            started[index].node = Node(bundles[index], found[index].address, found[index].scratch, found[index].cores)
            started[index].name = f"the process of device {device}{self._where(started[index].node)}"

    def process_on(self, devices: Sequence[int], name: str = "the engine") -> Process:
        # It shares GPUs that the device processes have already claimed from Ray, so it claims none.
        gpus = ",".join(filter(None, (self._gpus[device] for device in devices)))
        return self.process_beside(devices[0], f"{name} on devices {list(devices)}", gpus)

    def process_beside(self, device: int, name: str, gpus: str = "") -> Process:
        neighbour = self.processes[device]
        actor = self._spawn(neighbour.node.number, gpus)
        process = _AuxiliaryProcess(f"{name}{self._where(neighbour.node)}", actor, neighbour, self._config.timeout_s)
        self._auxiliary.append(process)
        self._started.append(process)
        return process

    async def end(self, processes: Sequence[Process]) -> None:
        ending = [process for process in self._auxiliary if process in processes]
        # So that `find_lost` skips them.
        self._started = [process for process in self._started if process not in ending]
        await together(process.end() for process in ending)
        self._auxiliary = [process for process in self._auxiliary if process not in ending]

    async def find_lost(self, stalled_too: bool) -> list[str]:
        """Ping every process, and return a message for each that has died or, with `stalled_too`, does not answer."""

        async def examine(process: _RayProcess) -> str | None:
            try:
                await asyncio.wait_for(process.ping(), _PING_TIMEOUT_S)
            except (TimeoutError, ray.exceptions.ActorUnavailableError):
                return f"{process.name} has stalled" if stalled_too else None
            except ray.exceptions.RayError:
                return f"{process.name} died"
            return None

        return [finding for finding in await asyncio.gather(*map(examine, self._started)) if finding]

    async def stop(self) -> None:
        """Kill all actors, and release the placement group.

        Auxiliary processes such as engines first get a moment to end their children. Device processes get none, since
        they may be stuck in a collective.
        """

        async def close(process: _AuxiliaryProcess) -> None:
            try:
                await asyncio.wait_for(process.request("clear"), _CLOSE_TIMEOUT_S)
            except (TimeoutError, RunError):  # dead or frozen, so it cannot remove its own files
                await asyncio.wait_for(process.end(), _CLOSE_TIMEOUT_S)

        await asyncio.gather(*map(close, self._auxiliary), return_exceptions=True)
        for process in {*self._started, *self._auxiliary}:
            ray.kill(process.actor)
        ray.util.remove_placement_group(self._group)

    def _where(self, node: Node) -> str:
        return f" on {node.address}" if self._config.nodes > 1 else ""

    def _spawn(self, bundle: int, gpus: str | None) -> Any:
        remote: Any = ray.remote  # Ray's type annotations lack `concurrency_groups`
        actor_class = remote(concurrency_groups={"ping": 1, "cleanup": 1})(_RayHost).options(
            num_cpus=0,
            num_gpus=1 if gpus is None and self._kind == "cuda" else 0,
            max_concurrency=_CONCURRENT_CALLS,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, placement_group_bundle_index=bundle),
        )
        # Ray stores these arguments, so they must hold no secret. The driver hides secrets in the output that Ray
        # forwards.
        return actor_class.remote(self._config, self._kind, self._cores, gpus, InheritedState(secret_masks={}))
