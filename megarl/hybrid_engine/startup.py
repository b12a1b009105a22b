"""Placing the engines, starting them and the learners, and wiring the two together."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from megarl.cluster.workers import Cluster, WorkerGroup
from megarl.config.schema import ClusterConfig
from megarl.hybrid_engine.engine import HybridEngine, HybridOptions, park
from megarl.hybrid_engine.sender import Sender
from megarl.rollout.backends import EngineBackend
from megarl.rollout.engine import Engine, EngineSpec
from megarl.rollout.router import Router
from megarl.training.group import LearnerGroup, learner_layouts
from megarl.training.learner import LearnerSpec
from megarl.training.world import World
from megarl.weights.plan import minimum_elements, place_replicas, plan_transfer
from megarl.weights.receiver import Link


@dataclass(frozen=True)
class Colocated:
    actor: LearnerGroup
    others: dict[str, LearnerGroup]  # by role
    router: Router
    hybrid_engine: HybridEngine


async def start_learners(
    cluster: Cluster, config: ClusterConfig, actor: LearnerSpec, others: Sequence[LearnerSpec] = ()
) -> tuple[LearnerGroup, dict[str, LearnerGroup]]:
    """The actor, which then holds the devices, and the other models by role."""
    rendezvous = cluster.new_path("world")
    args = [(rank, config.devices, actor.device, rendezvous, config.timeout_s) for rank in range(config.devices)]
    world = await WorkerGroup.create("device", cluster.processes[: config.devices], World, args)
    parked: dict[str, LearnerGroup] = {}
    for other in others:
        parked[other.role] = await LearnerGroup.start(other, world)
        await park(parked[other.role])
    return await LearnerGroup.start(actor, world), parked


def bucket_elements(config: ClusterConfig, dtype: str) -> int:
    return int(config.bucket_mib * 2**20) // _itemsize(dtype)


async def start_colocated(
    cluster: Cluster,
    config: ClusterConfig,
    learner: LearnerSpec,
    backend: EngineBackend,
    engine: EngineSpec,
    others: Sequence[LearnerSpec] = (),
) -> Colocated:
    """Nothing is published yet: the engines are asleep, and the actor holds the devices."""
    sources = learner_layouts(learner, config.devices)
    by_rank = [backend.layout(engine.architecture, engine.tp, rank) for rank in range(engine.tp)]
    replicas = place_replicas(sources, by_rank, config.devices_per_node)
    rank_on = {device: rank for devices in replicas for rank, device in enumerate(devices)}
    targets = [by_rank[rank_on[device]] for device in range(config.devices)]
    plan = plan_transfer(sources, targets, config.devices_per_node, bucket_elements(config, learner.dtype))

    # The engines go first, because SGLang sizes its KV cache by the memory that it finds free.
    engines = await _start_engines(cluster, backend, engine, replicas)
    actor, parked = await start_learners(cluster, config, learner, others)

    args = [(*own, rounds, not backend.embedded) for own, rounds in zip(actor.residents(), plan, strict=True)]
    senders = await WorkerGroup.create("actor rank", actor.ranks.processes, Sender, args)
    links = [
        Link(inbox, target.shapes, target.filled(), [step.unpack for step in rounds])
        for inbox, target, rounds in zip(await senders.call(Sender.inbox), targets, plan, strict=True)
    ]
    await engines.scatter(Engine.connect, [([links[device] for device in devices],) for devices in replicas])

    options = HybridOptions(len(plan[0]), minimum_elements(sources, targets) * _itemsize(learner.dtype))
    return Colocated(actor, parked, Router(engines, backend.embedded), HybridEngine(actor, senders, engines, options))


async def _start_engines(
    cluster: Cluster, backend: EngineBackend, spec: EngineSpec, replicas: list[list[int]]
) -> WorkerGroup[Engine]:
    processes = [
        cluster.processes[devices[0]] if backend.embedded else cluster.process_on(devices) for devices in replicas
    ]
    args = [(spec, cluster.new_path("engine")) for _ in replicas]
    engines = await WorkerGroup.create("engine replica", processes, backend.build, args)
    await engines.call(Engine.sleep)
    return engines


def _itemsize(dtype: str) -> int:
    size: int = getattr(torch, dtype).itemsize
    return size
