"""Real engine replicas are killed and frozen, and are replaced while the trainer's processes stay as they are."""

import asyncio
import contextlib
import signal
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import psutil
import pytest

from megarl.agents.single_turn import Episode, single_turn
from megarl.algorithms.algorithm import Algorithm
from megarl.cluster.workers import Worker
from megarl.config.schema import AlgorithmConfig
from megarl.errors import RunError, Stopped
from megarl.hybrid_engine.startup import Workers
from megarl.learners.learner import Learner
from megarl.rollout.engine import Engine
from megarl.trajectory import Prompt, Sampling

import rigs
from probes import EngineProbe, SenderProbe, Subject

pytestmark = pytest.mark.slow

PROMPTS = [Prompt(np.array(tokens, np.int32)) for tokens in ([5, 17, 100, 64], [70, 3, 64], [9], [50, 51])]
SAMPLING = Sampling(rigs.TEMPERATURE, 6, ())


@dataclass
class Replica:
    """What one has on this machine."""

    engine: Worker[Engine]
    leader: psutil.Process
    children: list[psutil.Process]  # the library's, with its scheduler first
    files: set[Path]  # its sockets' folder, and its shared memory

    @staticmethod
    async def of(engine):
        _, pid, _ = await (await Worker.create("subject", engine.process, Subject, 0)).call(Subject.describe)
        pids = await (await Worker.create("probe", engine.process, EngineProbe, engine)).call(EngineProbe.child_pids)
        everyone = list(map(psutil.Process, [pid, *pids]))
        sockets = [Path(found.laddr) for process in everyone for found in process.net_connections("unix")]
        regions = [Path(region.path) for process in everyone for region in process.memory_maps()]
        files = {path.parent for path in sockets if path.parent.name.startswith("megarl-")}
        files |= {path for path in regions if path.parent == Path("/dev/shm") and path.exists()}
        assert files
        return Replica(engine, everyone[0], everyone[1:], files)

    def assert_gone(self):
        assert [process for process in (self.leader, *self.children) if rigs.is_running(process.pid)] == []
        assert [path for path in self.files if path.exists()] == []


@dataclass
class Rig:
    parts: Workers
    notices: list[str]

    @property
    def hybrid(self):
        return self.parts.hybrid_engine

    async def replicas(self):
        return [await Replica.of(engine) for engine in self.hybrid.engines.workers]

    async def generate(self, sampling=SAMPLING):
        episodes = [Episode(p, group, i, sampling, (0,)) for group, p in enumerate(PROMPTS) for i in range(2)]
        return await asyncio.gather(*(single_turn(episode, self.parts.router) for episode in episodes))

    async def train_on(self, batch):
        """It shows that the batch came from the actor's weights, and then changes and publishes those."""
        algorithm = Algorithm(AlgorithmConfig(), SAMPLING.max_tokens)
        scored = algorithm.with_advantages([replace(t, reward=float(t.sample)) for t in batch])
        assert {int(version) for t in batch for version in t.versions} == {self.hybrid.version}
        async with rigs.training_step(self.hybrid):
            metrics = await self.parts.actor.train(algorithm.updates(scored, 1), algorithm.objective, 3e-3)
        assert metrics["training/rollout_log_probs_diff_max"] < 1e-4

    async def assert_serving(self, count):
        """So many replicas have the actor's weights, and get requests."""
        engines = self.hybrid.engines
        assert await engines.call(Engine.status) == [(self.hybrid.version, True)] * count
        before = await engines.call(Engine.progress)
        batch = await self.generate()
        assert all(now[0] > then[0] for now, then in zip(await engines.call(Engine.progress), before, strict=True))
        await self.train_on(batch)


@contextlib.asynccontextmanager
async def serving(cluster, folder, engine, devices, split=0, **options):
    notices, spec = [], rigs.learner_spec(folder, offload=True)
    async with rigs.parts_on(cluster, devices, spec, engine, split=split, notice=notices.append, **options) as parts:
        await parts.hybrid_engine.publish()
        yield Rig(parts, notices)


def is_spawned(process):
    """Whether an engine's library started it, and it is still importing."""
    try:
        return "--multiprocessing-fork" in process.cmdline()
    except psutil.NoSuchProcess:
        return False


def responses(batch):
    return [trajectory.response.tolist() for trajectory in batch]


@contextlib.contextmanager
def before_request(process, method, action):
    """`action()` runs whenever the driver is about to call this method of an object in the process."""
    request = process.request

    def intercepting(operation, *args):
        if operation == "call" and args[1] == method:
            action()
        return request(operation, *args)

    process.request = intercepting
    try:
        yield
    finally:
        del process.request


@pytest.mark.sglang
class TestColocated:
    """The tests share two replicas, in order."""

    @pytest.fixture(scope="class")
    @staticmethod
    async def rig(ray_cluster, model_folder):
        async with serving(ray_cluster, model_folder("qwen3-moe"), "sglang", 2) as rig:
            yield rig

    async def test_a_killed_replicas_requests_go_to_the_other_and_the_new_one_starts_on_free_devices(
        self, rig, ray_cluster, monkeypatch
    ):
        expected = await rig.generate(replace(SAMPLING, routes=True))
        (kept, lost), process_on, found_room = await rig.replicas(), ray_cluster.process_on, []
        lost.children[0].suspend()
        answering = asyncio.ensure_future(rig.generate())
        while (await kept.engine.call(Engine.progress))[0] <= 4 * SAMPLING.max_tokens:
            await asyncio.sleep(0.01)
        lost.leader.kill()
        assert responses(await answering) == responses(expected)
        assert rig.notices[0].startswith("Lost engine replica 1: engine replica 1 failed in generate")

        def starting(devices):
            lost.assert_gone()
            found_room.append(asyncio.ensure_future(rig.parts.actor.ranks.call(Learner.require, "weights")))
            return process_on(devices)

        monkeypatch.setattr(ray_cluster, "process_on", starting)
        await rig.train_on(expected)  # with the routes that the lost replica had stored
        with pytest.raises(RunError, match="weights must be restored"):
            await found_room[0]
        assert rig.notices[1:] == ["Replaced engine replica 1, and the new one has the current weights"]
        assert rig.hybrid.engines.workers[0] is kept.engine
        await rig.assert_serving(2)

    @pytest.mark.full
    async def test_a_sync_goes_on_without_a_replica_that_freezes_in_the_middle_of_it(self, rig):
        (lost, _), batch = await rig.replicas(), await rig.generate()

        def freeze():
            lost.engine.process.timeout_s = 3
            lost.leader.suspend()

        with before_request(lost.engine.process, "update", freeze):
            await rig.train_on(batch)
        assert "engine replica 0 did not finish update" in rig.notices[-1]
        lost.assert_gone()
        assert await rig.hybrid.engines.call(Engine.status) == [(rig.hybrid.version, True)]
        await rig.train_on(await rig.generate())
        await rig.assert_serving(2)

    async def test_an_engine_that_is_put_to_sleep_while_it_wakes_frees_all_its_memory(self, rig):
        engines = await rigs.probe(rig.hybrid.engines, EngineProbe)
        assert await engines.call(EngineProbe.sleep_while_waking) == [(False, [])] * 2
        async with rigs.training_step(rig.hybrid):
            pass

    @pytest.mark.full
    async def test_after_an_error_in_a_sync_the_trainer_gets_its_devices_back_from_a_frozen_replica(self, rig):
        _, frozen = await rig.replicas()

        def fail():
            frozen.children[0].suspend()
            raise ZeroDivisionError

        with before_request(frozen.engine.process, "wake", fail), pytest.raises(ZeroDivisionError):
            await rig.train_on(await rig.generate())
        await rig.hybrid.reclaim("weights", "optimizer")
        await rig.parts.actor.ranks.call(Learner.require, "weights", "optimizer")
        frozen.assert_gone()
        assert all(not awake for _, awake in await rig.hybrid.engines.call(Engine.status))

    @pytest.mark.full
    async def test_a_stop_does_not_wait_for_a_replica_that_is_starting(self, rig):
        def spawned():
            return {child for child in psutil.Process().children(recursive=True) if is_spawned(child)}

        def stop_once_it_has_children():
            starting.update(spawned() - before)
            if starting:
                raise Stopped("a signal")

        before, starting = spawned(), set()
        rig.hybrid.raise_if_stopping = stop_once_it_has_children
        with pytest.raises(Stopped):
            await rig.hybrid.publish()
        await rig.hybrid.reclaim("weights", "optimizer")
        await rig.parts.actor.ranks.call(Learner.require, "weights", "optimizer")
        assert not any(rigs.is_running(process.pid) for process in starting)


@pytest.mark.full
@pytest.mark.sglang
async def test_answers_that_an_update_has_paused_outlast_the_wait_for_a_frozen_replica(ray_cluster, model_folder):
    """The sync has one round, so the kept replica has its weights at once, and only its paused answer has to wait."""
    async with serving(ray_cluster, model_folder("llama"), "sglang", 1, split=2, bucket_mib=32) as rig:
        kept, lost = await rig.replicas()
        episode = Episode(PROMPTS[0], 0, 0, replace(SAMPLING, max_tokens=110), (0,))
        lost.children[0].suspend()
        kept.engine.process.timeout_s, lost.engine.process.timeout_s = 8, 20
        answering = asyncio.ensure_future(single_turn(episode, rig.parts.router))
        await asyncio.sleep(0.05)
        async with rigs.training_step(rig.hybrid):
            pass
        assert (await answering).versions[-1] == 1
        assert [notice.split(":")[0] for notice in rig.notices] == ["Lost engine replica 1"], "\n".join(rig.notices)
        assert rig.hybrid.engines.workers == [kept.engine]  # the trainer has not waited for the replacement
        lost.assert_gone()
        await rig.hybrid.reclaim("weights")


@pytest.mark.full
@pytest.mark.sglang
async def test_a_relay_goes_on_past_a_replica_that_stops_emptying_its_inboxes(ray_cluster, model_folder):
    async with serving(ray_cluster, model_folder("llama"), "sglang", 1, split=2) as rig:
        (first, last), batch = await rig.replicas(), await rig.generate()
        await (await rigs.probe(rig.hybrid.sync.senders, SenderProbe)).call(SenderProbe.set_patience, 5)
        first.children[0].suspend()
        await rig.train_on(batch)
        assert rig.notices == ["Lost engine replica 0: it took no weights for 5 s, in round 2"]
        first.assert_gone()
        assert rig.hybrid.engines.workers == [last.engine]
        await rig.train_on(await rig.generate())
        await rig.hybrid.reclaim("weights")


@pytest.mark.full
@pytest.mark.vllm
async def test_requests_wait_for_the_replacement_of_the_only_replica(ray_cluster, model_folder):
    async with serving(ray_cluster, model_folder("llama"), "vllm", 1) as rig:
        await rig.train_on(await rig.generate())
        (lost,), expected = await rig.replicas(), await rig.generate()
        lost.children[0].send_signal(signal.SIGKILL)
        found = await rig.generate()
        assert responses(found) == responses(expected)
        lost.assert_gone()
        await rig.train_on(found)
        assert len(rig.notices) == 2
