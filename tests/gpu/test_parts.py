"""Parts that only a GPU reaches: flash attention, atomic additions, CUDA IPC and the fused Adams.

Run these in a pytest process of their own (`make test-gpu`): Megatron is adapted to one kind of device per process.
"""

import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from megarl.algorithms.objectives import LikelihoodObjective
from megarl.cluster.launch import open_cluster
from megarl.cluster.workers import WorkerGroup
from megarl.config.cluster import ClusterConfig
from megarl.data.packing import context_share, pack
from megarl.learners.attention import PackedInputs, packed_attention
from megarl.learners.state_files import StateFiles
from megarl.weights.files.megatron import write_index
from megarl.weights.sync.buckets import Bucket

import rigs
import tiny
from probes import LearnerProbe

pytestmark = pytest.mark.slow


@pytest.mark.gpu
@pytest.mark.parametrize("shapes", [[(8, 64), (2, 64), (2, 64)], [(4, 192), (4, 192), (4, 128)]], ids=["GQA", "latent"])
@pytest.mark.parametrize("window", [None, 5])
def test_flash_attention_equals_masked_attention_with_shared_prompts(shapes, window):
    packed = pack(tiny.samples(tiny.awkward_batch()), 2)
    tensors = [torch.randn(len(packed.tokens), *shape, device="cuda").bfloat16() for shape in shapes]
    results = []
    for dtype in (torch.bfloat16, torch.float32):  # fp32 takes the path that the CPU tests hold against transformers
        inputs = PackedInputs.of(context_share(packed, 0, 1), torch.device("cuda"))
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in tensors]
        output = packed_attention(*leaves, inputs, leaves[0].shape[-1] ** -0.5, window)
        results.append([x.float() for x in (output, *torch.autograd.grad(output.square().sum(), leaves))])
    for flash, exact in zip(*results, strict=True):
        assert (flash - exact).norm() < 0.02 * exact.norm()


@pytest.mark.gpu
async def test_two_passes_through_experts_give_the_same_bits(model_folder):
    """Each row goes to three experts, and in bf16 the sum of three terms depends on their order."""
    spec = rigs.learner_spec(model_folder("deepseek"), dtype="bfloat16", device="cuda")
    async with open_cluster(ClusterConfig(), "cuda") as cluster, rigs.actor_on(cluster, 1, spec) as actor:
        first, second = [np.concatenate(await actor.outputs(tiny.samples(tiny.awkward_batch()))) for _ in range(2)]
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_another_process_maps_the_same_bucket(device):
    bucket = Bucket.allocate(1000, torch.device(device), shared=True)
    bucket.data.fill_(3)
    bucket.seal(7, 2)
    script = """
import json, sys
from megarl.weights.sync.buckets import Bucket, BucketHandle
bucket = Bucket.open(BucketHandle(**json.load(sys.stdin)))
assert bucket.stamp() == (7, 2)
bucket.data.mul_(2)
bucket.synchronize()
"""
    handle = json.dumps(dataclasses.asdict(bucket.handle(shared=True)))
    subprocess.run([sys.executable, "-c", script], input=handle, text=True, check=True)
    assert bucket.data.tolist() == [6] * 1000


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
async def test_a_checkpoint_restores_the_gpus_adam(model_folder, tmp_path, dtype):
    """Transformer Engine's or Apex's, where installed. Lost state would change the update by a tenth or more."""
    spec = rigs.learner_spec(model_folder("qwen3"), dtype=dtype, device="cuda", optimizer={"eps": 1e-4})
    batches, ends = [tiny.token_mean(tiny.awkward_batch(seed)) for seed in range(3)], []
    for resuming in (False, True):
        async with open_cluster(ClusterConfig(), "cuda") as cluster, rigs.actor_on(cluster, 1, spec) as actor:
            files = await WorkerGroup.create("rank", actor.ranks.processes, StateFiles, actor.residents())
            if resuming:
                await files.call(StateFiles.load, tmp_path, 2)
            else:
                for batch in batches[:2]:
                    await actor.train([batch], LikelihoodObjective(), 1e-2)
                await files.call(StateFiles.begin_save, tmp_path, True, 1)
                write_index(tmp_path, spec.architecture, (await files.call(StateFiles.finish_save))[0])
            await actor.train(batches[2:], LikelihoodObjective(), 1e-2)
            ends += await (await rigs.probe(actor.ranks)).call(LearnerProbe.weights)
    assert max(abs(ends[0][name] - ends[1][name]).mean() for name in ends[0]) < 1e-4


@pytest.mark.gpu
def test_doctor_finds_the_gpus_and_a_working_nccl():
    done = subprocess.run([sys.executable, "-m", "megarl", "doctor"], capture_output=True, text=True)
    assert "an all-reduce over this node's GPUs works" in done.stdout, done.stdout
