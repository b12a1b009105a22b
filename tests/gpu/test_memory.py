"""What a trainer holds on its GPU, and what it gives back."""

import pytest
import torch

from megarl.cluster.launch import open_cluster
from megarl.cluster.workers import WorkerGroup
from megarl.config.cluster import ClusterConfig
from megarl.hybrid_engine.sender import Sender, SenderSpec
from megarl.learners.learner import Learner
from megarl.learners.offload import Offloader

import rigs
import tiny
from probes import LearnerProbe

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

MIB = 1 << 20


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """Of 50 million parameters, so that its tensors are large beside the allocator's segments."""
    return tiny.save_model("qwen2", tmp_path_factory.mktemp("wide"), hidden_size=1024, intermediate_size=4096)


@pytest.fixture
def without_expandable_segments(monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:False")


def reserved_from_now():
    """Gives a function for the bytes that torch has taken from the device since this call, now and at their peak."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    return lambda: (torch.cuda.memory_reserved() - before, torch.cuda.max_memory_reserved() - before)


@pytest.mark.parametrize(("adam_on_host", "bytes_each"), [(False, 18), (True, 6)])
async def test_building_a_trainer_takes_no_more_than_it_keeps(
    wide_model, without_expandable_segments, figure, adam_on_host, bytes_each
):
    spec = rigs.learner_spec(wide_model, dtype="bfloat16", device="cuda", adam_on_host=adam_on_host)
    reserved = reserved_from_now()
    async with open_cluster(ClusterConfig(), "cuda") as cluster, rigs.actor_on(cluster, 1, spec):
        _, peak = reserved()
    figure("peak bytes for each parameter", peak / spec.architecture.parameter_count())
    assert peak < bytes_each * spec.architecture.parameter_count() + 64 * MIB  # a few segments are partly used


async def test_a_trainer_can_reuse_freed_memory_for_larger_tensors(model_folder):
    spec = rigs.learner_spec(model_folder("qwen2"), device="cuda")
    async with open_cluster(ClusterConfig(), "cuda") as cluster, rigs.actor_on(cluster, 1, spec):
        reserved = reserved_from_now()
        for size in range(100, 200, 10):  # as micro-batches that grow
            torch.empty(size * MIB, dtype=torch.uint8, device="cuda")
        assert reserved()[1] < 250 * MIB


async def test_the_buckets_of_a_sync_can_be_shared_and_pin_none_of_the_cache(model_folder, tmp_path):
    spec = rigs.learner_spec(model_folder("qwen2"), device="cuda")
    sync_spec = rigs.sync_spec(spec, "sglang")
    async with open_cluster(ClusterConfig(), "cuda") as cluster, rigs.actor_on(cluster, 1, spec) as actor:
        reserved = reserved_from_now()
        torch.empty(500 * MIB, dtype=torch.uint8, device="cuda")
        spec = SenderSpec(sync_spec, 0, tmp_path / "handover", 8, spec.model.path, shared=True, bridge=None)
        await WorkerGroup.create("sync rank", actor.ranks.processes, Sender, [(*actor.residents()[0], spec)])
        assert reserved()[0] < 64 * MIB


async def test_offload_returns_memory_to_the_device(wide_model):
    spec = rigs.learner_spec(wide_model, dtype="bfloat16", device="cuda")
    async with open_cluster(ClusterConfig(), "cuda") as cluster, rigs.actor_on(cluster, 1, spec) as actor:
        await rigs.grpo_update(actor, tiny.awkward_batch())
        probe = await rigs.probe(actor.ranks)
        [held], [before] = await probe.call(LearnerProbe.storage_bytes), await probe.call(LearnerProbe.weights)
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info()[0]
        for part in ("optimizer", "weights"):
            await actor.ranks.call(Learner.offload, part)
        assert torch.cuda.mem_get_info()[0] - free > 0.9 * sum(held.values())
        await actor.ranks.call(Learner.restore, "weights")
        torch.testing.assert_close((await probe.call(LearnerProbe.weights))[0], before, rtol=0, atol=0)


def test_offload_buffers_are_pinned():
    (offloader := Offloader()).offload([torch.ones(100_001, device="cuda")])
    assert {host.is_pinned() for buffers in offloader._host.values() for host in buffers} == {True}


async def test_adam_on_the_host_gives_the_gpus_weights_and_keeps_no_state_there(model_folder):
    ends, used = [], []
    for on_host in (False, True):
        spec = rigs.learner_spec(model_folder("mixtral"), device="cuda", optimizer={"eps": 1e-4}, adam_on_host=on_host)
        async with open_cluster(ClusterConfig(), "cuda") as cluster, rigs.actor_on(cluster, 1, spec) as actor:
            for seed in range(3):
                await rigs.grpo_update(actor, tiny.awkward_batch(seed))
            used.append(torch.cuda.memory_allocated())
            ends += await (await rigs.probe(actor.ranks)).call(LearnerProbe.weights)
    assert max(abs(ends[0][name] - ends[1][name]).max() for name in ends[0]) < 2e-5
    assert used[0] - used[1] > 7 * spec.architecture.parameter_count()
