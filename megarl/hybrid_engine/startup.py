"""Placing the engines, starting them and the learners, and connecting them for weight syncs."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from megarl.cluster.rendezvous import new_ports, new_rendezvous
from megarl.cluster.replaceable import Replaceable
from megarl.cluster.workers import Cluster, Process, Worker, WorkerGroup, new_path, together
from megarl.config.engines import CAPABILITIES
from megarl.config.placement import Placement
from megarl.config.roles import JUDGE, Role
from megarl.hybrid_engine.engine import HybridEngine, offload_all
from megarl.hybrid_engine.replicas import Replicas
from megarl.hybrid_engine.sender import Sender, SenderSpec
from megarl.hybrid_engine.sync import WeightSync
from megarl.learners.group import LearnerGroup
from megarl.learners.learner import LearnerSpec
from megarl.learners.world import World
from megarl.rollout.backends import ENGINES
from megarl.rollout.engine import Engine, EngineSpec, Site
from megarl.rollout.router import Router
from megarl.weights.sync.spec import SyncSpec


@dataclass(frozen=True)
class Workers:
    actor: LearnerGroup
    others: dict[Role, LearnerGroup]
    router: Router
    hybrid_engine: HybridEngine
    judge: "Workers | None" = None  # a served judge: its frozen learner, which only holds its weights, and its engines

    async def aclose(self) -> None:
        """Call before the cluster is closed."""
        await self.hybrid_engine.close()
        if self.judge is not None:
            await self.judge.aclose()


async def start_learners(
    cluster: Cluster, placement: Placement, actor: LearnerSpec, others: Sequence[LearnerSpec] = ()
) -> tuple[LearnerGroup, dict[Role, LearnerGroup]]:
    """Start all learners, each pool at the same time. Return the actor, and the others, offloaded, by role."""
    started: dict[Role, LearnerGroup] = {}

    async def start_pool(pool: range) -> None:
        world = await _start_world(cluster, pool, actor.device)
        for spec in (spec for spec in (*others, actor) if placement.of(spec.role.name) == pool):
            started[spec.role] = await LearnerGroup.start(spec, world)
            if spec is not actor:
                await offload_all(started[spec.role])

    await together(
        start_pool(pool) for pool in dict.fromkeys(placement.of(spec.role.name) for spec in (actor, *others))
    )
    return started.pop(actor.role), started


async def start_workers(
    cluster: Cluster,
    placement: Placement,
    learner: LearnerSpec,
    engine: EngineSpec,
    bucket_mib: float,
    others: Sequence[LearnerSpec] = (),
    judge: EngineSpec | None = None,
    notice: Callable[[str], None] = print,
) -> Workers:
    """Start the learners and the engines, and connect them.

    On return the actor holds its devices, and no weights have been published. A served judge's learner is among
    `others`.

    `notice` is told of each replica that is lost or replaced.
    """
    engines = _EngineSet("engine", cluster, placement, learner, engine, bucket_mib, notice)
    if judge is not None:
        colocated = replace(placement, pools={"actor": placement.of(JUDGE.name)})
        holder = next(spec for spec in others if spec.role is JUDGE)
        judge_engines = _EngineSet("judge", cluster, colocated, holder, judge, bucket_mib, notice)
        await judge_engines.start_engines()
    if placement.split:
        learners_starting = start_learners(cluster, placement, learner, others)
        _, (actor, offloaded) = await together([engines.start_engines(), learners_starting])
    else:
        await engines.start_engines()  # first, since SGLang sizes its cache by the memory it finds free
        actor, offloaded = await start_learners(cluster, placement, learner, others)
    workers = replace(await engines.connect(actor), others=offloaded)
    return workers if judge is None else replace(workers, judge=await judge_engines.connect(offloaded[JUDGE]))


@dataclass
class _EngineSet:
    """Starts one model's engine replicas, and connects them to the learner whose weights they get."""

    _role: str
    _cluster: Cluster
    _placement: Placement
    _learner: LearnerSpec
    _engine: EngineSpec
    _bucket_mib: float
    _notice: Callable[[str], None]

    def __post_init__(self) -> None:
        learner, engine = self._learner, self._engine
        self._sync_spec = SyncSpec(
            learner.architecture,
            learner.dtype,
            self._placement,
            learner.config,
            engine.parallel,
            engine.name,
            engine.fp8,
        )
        self._backend, self._embedded = ENGINES[engine.name], CAPABILITIES[engine.name].embedded
        self._sync: WeightSync | None = None  # once the learner has started
        self._places = [
            Replaceable(self._name(i), self._cluster, partial(self._spawn, i), partial(self._build, i), self._notice)
            for i in range(len(self._sync_spec.replicas))
        ]

    async def start_engines(self) -> None:
        await together(place.start() for place in self._places)

    async def connect(self, source: LearnerGroup) -> Workers:
        split, embedded, sync_spec = self._placement.split, self._embedded, self._sync_spec
        processes = [self._cluster.processes[device] for device in sync_spec.members]
        receivers, url = [], None
        if split:
            worlds = await _start_world(self._cluster, self._placement.of("rollout"), self._learner.device)
            receivers, url = [(None, world) for world in worlds.workers], await new_rendezvous(processes)
        shared = self._bucket_mib, self._learner.model.path, not embedded, url
        args = [
            (*learner_and_world, SenderSpec(sync_spec, member, new_path(processes[member], "handover"), *shared))
            for member, learner_and_world in enumerate([*source.residents(), *receivers])
        ]
        senders = await WorkerGroup.create("sync rank", processes, Sender, args)
        self._sync = WeightSync(senders, sync_spec.replicas, sync_spec.minimum_bytes())
        replicas = Replicas(self._places, embedded, not split, self._engine.max_in_flight, self._notice)
        await together(self._link(number, engine) for number, engine in enumerate(replicas.members.workers))
        return Workers(source, {}, replicas.router, HybridEngine(source, self._sync, replicas, split))

    def _name(self, number: int) -> str:
        return f"{self._role} replica {number}"

    def _devices(self, number: int) -> list[int]:
        """Return a replica's devices, by rank."""
        return [self._sync_spec.members[member] for member in self._sync_spec.replicas[number]]

    def _spawn(self, number: int) -> list[Process]:
        """Start a replica's processes, one on each of its nodes."""
        cluster = self._cluster
        by_node = itertools.groupby(self._devices(number), lambda device: cluster.processes[device].node)
        shares = [list(devices) for _, devices in by_node]
        return [cluster.processes[share[0]] if self._embedded else cluster.process_on(share) for share in shares]

    async def _build(self, number: int, processes: Sequence[Process]) -> Worker[Engine]:
        """Build a replica in its processes, and return its engine, which is in the first. The others only run ranks.

        A replica that shares its devices is left asleep.
        """
        spec, backend, name = self._engine, self._backend, self._name(number)
        url = await new_rendezvous(processes)
        ports = await new_ports(processes[0]) if spec.parallel.dp > 1 else None
        keeper = None if self._embedded else self._cluster.processes[self._devices(number)[0]]
        starting = []
        for index, process in enumerate(processes):
            site = Site(new_path(process, "engine"), url, process.node.address, len(processes), index, ports, keeper)
            factory = backend.follow if index else backend.build
            assert factory is not None
            starting.append(Worker.create(f"node {index} of {name}" if index else name, process, factory, spec, site))
        engine: Worker[Engine] = (await together(starting))[0]
        if not self._placement.split:
            await engine.call(Engine.sleep)
        if self._sync is not None:  # this is a replacement
            await self._link(number, engine)
        return engine

    async def _link(self, number: int, engine: Worker[Engine]) -> None:
        """Tell each of a replica's ranks how its weights will arrive."""
        assert self._sync is not None
        senders = self._sync.senders_of(number)
        links = [new_path(process, "link") for process in senders.processes]
        await senders.scatter(Sender.write_receiver_spec, [(link,) for link in links])
        await engine.call(Engine.connect, links)


async def _start_world(cluster: Cluster, pool: range, device: str) -> WorkerGroup[World]:
    processes = [cluster.processes[index] for index in pool]
    url = await new_rendezvous(processes)
    args = [(rank, len(pool), device, url, processes[0].timeout_s) for rank in range(len(pool))]
    return await WorkerGroup.create("rank", processes, World, args)
