"""Placing the engines, starting them and the learners, and wiring the two together."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from megarl.cluster.rendezvous import new_ports, new_rendezvous
from megarl.cluster.workers import Cluster, Process, WorkerGroup, new_path, together
from megarl.config.placement import Placement
from megarl.hybrid_engine.engine import HybridEngine, HybridOptions, park
from megarl.hybrid_engine.sender import Duty, Sender
from megarl.rollout.backends import ENGINES
from megarl.rollout.engine import Engine, EngineSpec, Site
from megarl.rollout.router import Router
from megarl.training.group import LearnerGroup
from megarl.training.learner import LearnerSpec
from megarl.training.world import World
from megarl.weights.sync.wiring import Wiring


@dataclass(frozen=True)
class Parts:
    actor: LearnerGroup
    others: dict[str, LearnerGroup]  # by role
    router: Router
    hybrid_engine: HybridEngine
    judge: "Parts | None" = None  # a served judge: its frozen learner, which only holds its weights, and its engines


async def start_learners(
    cluster: Cluster, placement: Placement, actor: LearnerSpec, others: Sequence[LearnerSpec] = ()
) -> tuple[LearnerGroup, dict[str, LearnerGroup]]:
    """The actor, which then holds its devices, and the other models by role. Pools start at the same time."""
    started: dict[str, LearnerGroup] = {}

    async def start_pool(pool: range) -> None:
        world = await _start_world(cluster, pool, actor.device)
        for spec in (spec for spec in (*others, actor) if placement.of(spec.role) == pool):
            started[spec.role] = await LearnerGroup.start(spec, world)
            if spec is not actor:
                await park(started[spec.role])

    await together(start_pool(pool) for pool in dict.fromkeys(placement.of(spec.role) for spec in (actor, *others)))
    return started.pop(actor.role), started


async def start_parts(
    cluster: Cluster,
    placement: Placement,
    learner: LearnerSpec,
    engine: EngineSpec,
    bucket_mib: float,
    others: Sequence[LearnerSpec] = (),
    judge: EngineSpec | None = None,
) -> Parts:
    """Nothing is published yet, and the actor holds its devices. A judge's learner is among `others`."""
    supply = _Supply(cluster, placement, learner, engine, bucket_mib)
    if judge is not None:
        beside_actor = replace(placement, pools={"actor": placement.of("actor")})
        holder = next(spec for spec in others if spec.role == "judge")
        judging = _Supply(cluster, beside_actor, holder, judge, bucket_mib)
        judges = await judging.start_engines()
    if placement.split:
        learners_starting = start_learners(cluster, placement, learner, others)
        engines, (actor, parked) = await together([supply.start_engines(), learners_starting])
    else:
        engines = await supply.start_engines()  # first, since SGLang sizes its cache by the memory it finds free
        actor, parked = await start_learners(cluster, placement, learner, others)
    parts = replace(await supply.connect(actor, engines), others=parked)
    return parts if judge is None else replace(parts, judge=await judging.connect(parked["judge"], judges))


@dataclass
class _Supply:
    """One model's engines, and how its learner feeds them."""

    _cluster: Cluster
    _placement: Placement
    _learner: LearnerSpec
    _engine: EngineSpec
    _bucket_mib: float

    def __post_init__(self) -> None:
        learner, engine = self._learner, self._engine
        itemsize = getattr(torch, learner.dtype).itemsize
        self._wiring = Wiring(
            learner.architecture, itemsize, self._placement, learner.config, engine.parallel, engine.name
        )

    async def start_engines(self) -> WorkerGroup[Engine]:
        """Those that share devices are left asleep."""
        devices = [[self._wiring.members[member] for member in own] for own in self._wiring.replicas]
        engines = await _start_engines(self._cluster, self._engine, devices)
        if not self._placement.split:
            await engines.call(Engine.sleep)
        return engines

    async def connect(self, source: LearnerGroup, engines: WorkerGroup[Engine]) -> Parts:
        split, backend, wiring = self._placement.split, ENGINES[self._engine.name], self._wiring
        processes = [self._cluster.processes[device] for device in wiring.members]
        receivers, url = [], None
        if split:
            worlds = await _start_world(self._cluster, self._placement.of("rollout"), self._learner.device)
            receivers, url = [(None, world) for world in worlds.workers], await new_rendezvous(processes)
        shared = self._bucket_mib, self._learner.model.path, self._learner.dtype, not backend.embedded, url
        args = [(*own, Duty(wiring, member, *shared)) for member, own in enumerate([*source.residents(), *receivers])]
        senders = await WorkerGroup.create("sync rank", processes, Sender, args)
        links = [new_path(process, "link") for process in processes]
        (rounds,) = set(await senders.scatter(Sender.leave_link, [(link,) for link in links]))
        await engines.scatter(Engine.connect, [([links[member] for member in own],) for own in wiring.replicas])
        options = HybridOptions(rounds, wiring.minimum_bytes(), split)
        return Parts(source, {}, Router(engines, backend.embedded), HybridEngine(source, senders, engines, options))


async def _start_world(cluster: Cluster, pool: range, device: str) -> WorkerGroup[World]:
    processes = [cluster.processes[index] for index in pool]
    url = await new_rendezvous(processes)
    args = [(rank, len(pool), device, url, processes[0].timeout_s) for rank in range(len(pool))]
    return await WorkerGroup.create("rank", processes, World, args)


async def _start_engines(cluster: Cluster, spec: EngineSpec, replicas: list[list[int]]) -> WorkerGroup[Engine]:
    """A replica has a process on each of its nodes. The first is its engine, and the others only run their ranks."""
    backend = ENGINES[spec.name]
    leaders: list[tuple[Process, tuple[EngineSpec, Site]]] = []
    followers: list[tuple[Process, tuple[EngineSpec, Site]]] = []
    for devices in replicas:
        shares = [list(own) for _, own in itertools.groupby(devices, lambda device: cluster.processes[device].node)]
        url = await new_rendezvous([cluster.processes[device] for device in devices])
        ports = await new_ports(cluster.processes[devices[0]]) if spec.parallel.dp > 1 else None
        for index, share in enumerate(shares):
            process = cluster.processes[share[0]] if backend.embedded else cluster.process_on(share)
            site = Site(new_path(process, "engine"), url, process.node.address, len(shares), index, ports)
            (followers if index else leaders).append((process, (spec, site)))
    groups = [("engine replica", leaders, backend.build), ("further engine node", followers, backend.follow)]
    started: list[WorkerGroup[Engine]] = await together(
        WorkerGroup.create(role, [process for process, _ in members], factory, [args for _, args in members])
        for role, members, factory in groups
        if members and factory
    )
    return started[0]
