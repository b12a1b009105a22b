"""Placing the engines, starting them and the learners, and wiring the two together."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from megarl.cluster.rendezvous import new_rendezvous
from megarl.cluster.workers import Cluster, Process, WorkerGroup, new_path, together
from megarl.config.placement import Placement
from megarl.hybrid_engine.engine import HybridEngine, HybridOptions, park
from megarl.hybrid_engine.sender import Duty, Sender
from megarl.rollout.backends import EngineBackend
from megarl.rollout.engine import Engine, EngineSpec, Site
from megarl.rollout.router import Router
from megarl.training.group import LearnerGroup, learner_layouts
from megarl.training.learner import LearnerSpec
from megarl.training.world import World
from megarl.weights.layout import Layout
from megarl.weights.plan import minimum_elements, place_replicas, plan_transfer
from megarl.weights.receiver import Link


@dataclass(frozen=True)
class Parts:
    actor: LearnerGroup
    others: dict[str, LearnerGroup]  # by role
    router: Router
    hybrid_engine: HybridEngine


@dataclass(frozen=True)
class Rollout:
    backend: EngineBackend
    spec: EngineSpec
    bucket_mib: float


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


def bucket_elements(bucket_mib: float, dtype: str) -> int:
    return int(bucket_mib * 2**20) // _itemsize(dtype)


async def start_parts(
    cluster: Cluster, placement: Placement, learner: LearnerSpec, rollout: Rollout, others: Sequence[LearnerSpec] = ()
) -> Parts:
    """Nothing is published yet, and the actor holds its devices."""
    backend, engine, pool = rollout.backend, rollout.spec, placement.of("rollout")
    # Weights move among the actor's devices and then, in split placement, the engines'.
    members = list(dict.fromkeys([*placement.of("actor"), *pool]))
    first, empty = len(members) - len(pool), Layout({})
    nodes = [device // placement.devices_per_node for device in members]
    sources = learner_layouts(learner, len(placement.of("actor")))
    sources += [empty] * (len(members) - len(sources))
    by_rank = [backend.layout(engine.architecture, engine.tp, rank) for rank in range(engine.tp)]
    replicas = [[first + i for i in own] for own in place_replicas(sources[first:], by_rank, nodes[first:])]
    layouts = {member: by_rank[rank] for own in replicas for rank, member in enumerate(own)}
    targets = [layouts.get(member, empty) for member in range(len(members))]
    plan = plan_transfer(sources, targets, nodes, bucket_elements(rollout.bucket_mib, learner.dtype))

    engines_starting = _start_engines(cluster, rollout, [[members[member] for member in own] for own in replicas])
    if placement.split:
        learners_starting = start_learners(cluster, placement, learner, others)
        engines, (actor, parked) = await together([engines_starting, learners_starting])
        receivers = [(None, world) for world in (await _start_world(cluster, pool, learner.device)).workers]
    else:
        engines, receivers = (
            await engines_starting,
            [],
        )  # first, since SGLang sizes its cache by the memory it finds free
        await engines.call(Engine.sleep)
        actor, parked = await start_learners(cluster, placement, learner, others)

    processes = [cluster.processes[device] for device in members]
    url = await new_rendezvous(processes) if placement.split else None
    args = [
        (*own, Duty(rounds, learner.dtype, not backend.embedded, (rank, len(members), url) if url else None))
        for rank, (own, rounds) in enumerate(zip([*actor.residents(), *receivers], plan, strict=True))
    ]
    senders = await WorkerGroup.create("sync rank", processes, Sender, args)
    links = [
        Link(inbox, target.shapes, target.filled(), [step.unpack for step in rounds])
        for inbox, target, rounds in zip(await senders.call(Sender.inbox), targets, plan, strict=True)
    ]
    await engines.scatter(Engine.connect, [([links[member] for member in own],) for own in replicas])

    options = HybridOptions(
        len(plan[0]), minimum_elements(sources, targets) * _itemsize(learner.dtype), placement.split
    )
    return Parts(actor, parked, Router(engines, backend.embedded), HybridEngine(actor, senders, engines, options))


async def _start_world(cluster: Cluster, pool: range, device: str) -> WorkerGroup[World]:
    processes = [cluster.processes[index] for index in pool]
    url = await new_rendezvous(processes)
    args = [(rank, len(pool), device, url, processes[0].timeout_s) for rank in range(len(pool))]
    return await WorkerGroup.create("rank", processes, World, args)


async def _start_engines(cluster: Cluster, rollout: Rollout, replicas: list[list[int]]) -> WorkerGroup[Engine]:
    """A replica has a process on each of its nodes. The first is its engine, and the others only run their ranks."""
    backend = rollout.backend
    leaders: list[tuple[Process, tuple[EngineSpec, Site]]] = []
    followers: list[tuple[Process, tuple[EngineSpec, Site]]] = []
    for devices in replicas:
        shares = [list(own) for _, own in itertools.groupby(devices, lambda device: cluster.processes[device].node)]
        url = await new_rendezvous([cluster.processes[device] for device in devices])
        for index, share in enumerate(shares):
            process = cluster.processes[share[0]] if backend.embedded else cluster.process_on(share)
            site = Site(new_path(process, "engine"), url, process.node.address, len(shares), index)
            (followers if index else leaders).append((process, (rollout.spec, site)))
    groups = [("engine replica", leaders, backend.build), ("further engine node", followers, backend.follow)]
    started: list[WorkerGroup[Engine]] = await together(
        WorkerGroup.create(role, [process for process, _ in members], factory, [args for _, args in members])
        for role, members, factory in groups
        if members and factory
    )
    return started[0]


def _itemsize(dtype: str) -> int:
    size: int = getattr(torch, dtype).itemsize
    return size
