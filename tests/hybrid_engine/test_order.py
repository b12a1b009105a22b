"""The real learner and embedded engine in this process, with their calls recorded."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from megarl.cluster.launch import open_cluster
from megarl.cluster.workers import cancel_all
from megarl.config.cluster import ClusterConfig
from megarl.config.roles import REWARD_MODEL
from megarl.errors import RunError
from megarl.hybrid_engine.engine import offload_all
from megarl.learners.group import LearnerGroup
from megarl.learners.learner import Learner
from megarl.rollout.requests import PartialCompletion, Request
from megarl.weights.sync.exchange import Exchange
from megarl.weights.sync.receiver import InboxReader

import rigs

pytestmark = pytest.mark.slow

REQUEST = Request(np.array([5, 6], np.int32), rigs.SAMPLING, seed=0, group=0)


@pytest.fixture
async def rig(model_folder):
    spec = rigs.learner_spec(model_folder("llama"), offload=True)
    async with (
        open_cluster(ClusterConfig(), "cpu") as cluster,
        rigs.parts_on(cluster, 1, spec, "transformers") as parts,
    ):
        await parts.hybrid_engine.publish()
        yield parts


def resident(worker):
    return worker.process._host._objects[worker.key]


async def test_device_memory_changes_hands_in_one_order(rig, monkeypatch):
    process, calls = rig.actor.world.processes[0], []
    request = process.request
    engine = resident(rig.hybrid_engine.engines.workers[0])

    async def recording(operation, key, method, args):
        reply = await request(operation, key, method, args)
        engine_bytes = sum(len(p.untyped_storage()) for p in engine._model.parameters())
        calls.append((" ".join([method, *(arg for arg in args if isinstance(arg, str))]), engine_bytes > 0))
        return reply

    with monkeypatch.context() as patch:
        patch.setattr(process, "request", recording)
        async with rigs.training_step(rig.hybrid_engine):
            calls.append(("training", None))
    assert calls == [  # each with whether the engine's weights then take memory
        ("sleep", False),
        ("restore weights", False),
        ("restore optimizer", False),
        ("training", None),
        ("offload optimizer", False),
        ("send", True),
        ("update", True),
        ("offload weights", True),
        ("wake", True),
    ]
    assert rig.hybrid_engine.metrics["sync/calls"] == 5 < await rigs.sync_rounds(rig.hybrid_engine)


async def test_each_round_is_sent_while_the_one_before_is_copied(rig, monkeypatch):
    hybrid, events = rig.hybrid_engine, []
    exchange, receiver = (
        resident(hybrid.sync.senders.workers[0])._exchange,
        resident(hybrid.engines.workers[0])._receiver,
    )
    run, load = exchange.run, receiver._load
    monkeypatch.setattr(exchange, "run", lambda index: events.append(1) or run(index))
    monkeypatch.setattr(receiver, "_load", lambda *args: events.append(-1) or load(*args))
    async with rigs.training_step(hybrid):
        pass
    filled = np.cumsum(events)  # how many inboxes wait for the engine
    assert (filled.max(), filled[-1]) == (2, 0) and len(events) == 2 * await rigs.sync_rounds(hybrid) > 4


async def test_an_engine_that_fails_in_a_sync_serves_nothing_and_the_next_sync_works(rig, monkeypatch):
    hybrid = rig.hybrid_engine
    engine = resident(hybrid.engines.workers[0])
    for owner, step in ((engine, "_claim"), (engine._receiver, "_load")):  # before its first round, and in it
        with monkeypatch.context() as patch, pytest.raises(RunError, match="ZeroDivisionError"):
            patch.setattr(owner, step, lambda *_: 1 / 0)
            async with rigs.training_step(hybrid):
                pass
        with pytest.raises(RunError, match="missing or half written"):
            await rig.router.generate(REQUEST)
    async with rigs.training_step(hybrid):
        pass
    assert (await rig.router.generate(REQUEST)).versions[0] == 1


async def test_a_cancelled_sync_ends_only_once_the_senders_have_run_every_round(rig, monkeypatch):
    run, rounds, is_stuck = Exchange.run, [], asyncio.Event()

    async def stuck(*_):
        is_stuck.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(Exchange, "run", lambda self, index: rounds.append(index) or run(self, index))
    monkeypatch.setattr(InboxReader, "receive", stuck)
    await rig.hybrid_engine.actor.ranks.call(Learner.restore, "weights")
    publishing = asyncio.create_task(rig.hybrid_engine.publish())
    await is_stuck.wait()
    await cancel_all([publishing])
    assert publishing.cancelled() and len(rounds) == await rigs.sync_rounds(rig.hybrid_engine) > 2


async def test_a_reward_model_takes_only_the_kv_caches_place(rig, monkeypatch):
    frozen = await LearnerGroup.start(replace(rig.actor.spec, role=REWARD_MODEL, frozen=True), rig.actor.world)
    await offload_all(frozen)
    process, calls = rig.actor.world.processes[0], []
    request = process.request
    with monkeypatch.context() as patch:
        patch.setattr(process, "request", lambda *args: calls.append(args[2]) or request(*args))
        async with rig.hybrid_engine.swap_in(frozen):
            assert calls == ["release_kv_cache", "restore"]
            with pytest.raises(RunError, match="asleep"):
                await rig.router.generate(REQUEST)
    assert calls[-2:] == ["offload", "wake"]
    assert (await rig.router.generate(REQUEST)).versions[0] == 0


async def test_nothing_is_generated_during_training_or_after_a_failed_step(rig):
    with pytest.raises(ZeroDivisionError):
        async with rigs.training_step(rig.hybrid_engine):
            with pytest.raises(RunError, match="missing or half written"):
                await rig.router.generate(REQUEST)
            raise ZeroDivisionError
    with pytest.raises(RunError, match="missing or half written"):
        await rig.router.generate(REQUEST)
    assert rig.hybrid_engine.version == 0


async def test_publishing_offloaded_weights_is_an_error_and_not_a_crash(rig):
    with pytest.raises(RunError, match="weights must be restored"):
        await rig.hybrid_engine.publish()


async def test_sleep_abandons_running_requests_and_waits_for_them_to_end(rig, monkeypatch):
    engine, gate = resident(rig.hybrid_engine.engines.workers[0]), asyncio.Event()
    generate = engine._generate

    async def held(*args):
        await gate.wait()
        return await generate(*args)

    monkeypatch.setattr(engine, "_generate", held)
    long = replace(REQUEST, sampling=replace(REQUEST.sampling, max_tokens=10**9, stop_tokens=()))
    running, sleeping = asyncio.create_task(engine.generate(long)), asyncio.create_task(engine.sleep())
    assert not (await asyncio.wait([sleeping], timeout=0.05))[0]
    gate.set()
    with pytest.raises(RunError, match="abandoned"):
        await running
    await sleeping


async def test_paused_calls_go_on_oldest_first_whatever_order_their_aborts_took(rig, monkeypatch):
    engine, begun, aborted = resident(rig.hybrid_engine.engines.workers[0]), [], asyncio.Event()

    async def newest_ends_first(request, version):
        begun.append(request.group)
        await aborted.wait()
        await asyncio.sleep(0.01 * (3 - request.group))
        return PartialCompletion([], [], "length" if version else None)

    monkeypatch.setattr(engine, "_generate", newest_ends_first)
    monkeypatch.setattr(engine, "_abort", aborted.set)
    calls = asyncio.gather(*(engine.generate(replace(REQUEST, group=group)) for group in range(3)))
    await rig.actor.ranks.call(Learner.restore, "weights")
    await rig.hybrid_engine.publish()
    await calls
    assert begun == [0, 1, 2] * 2
