"""What only a GPU reaches: flash attention, Transformer Engine, NCCL, CUDA IPC and memory release.

Run these in a pytest process of their own (`make test-gpu`): Megatron is adapted to one kind of device per process.
"""

import dataclasses
import importlib.util
import json
import subprocess
import sys

import pytest
import torch

from megarl.algorithms.algorithm import Algorithm
from megarl.algorithms.objectives import LikelihoodObjective, with_equal_token_weights
from megarl.cluster.launch import open_cluster
from megarl.cluster.workers import WorkerGroup
from megarl.config.schema import AlgorithmConfig, ClusterConfig
from megarl.data.packing import context_share, pack
from megarl.training.attention import PackedInputs, packed_attention
from megarl.training.learner import Learner
from megarl.training.offload import Offloader
from megarl.training.state_files import StateFiles
from megarl.weights.files.megatron import write_index
from megarl.weights.sync.buckets import Bucket

import reference
import rigs
import tiny
from probes import LearnerProbe

pytestmark = pytest.mark.slow


def needs(count, *values, sglang=False):
    return pytest.param(*values, marks=[pytest.mark.gpu(count=count), *[pytest.mark.sglang] * sglang])


@pytest.mark.gpu
@pytest.mark.parametrize("shapes", [[(8, 64), (2, 64), (2, 64)], [(4, 192), (4, 192), (4, 128)]], ids=["GQA", "latent"])
@pytest.mark.parametrize("window", [None, 5])
def test_flash_attention_equals_masked_attention_with_shared_prompts(shapes, window):
    packed = pack(tiny.awkward_batch(), 2)
    tensors = [torch.randn(len(packed.tokens), *shape, device="cuda").bfloat16() for shape in shapes]
    results = []
    for dtype in (torch.bfloat16, torch.float32):  # fp32 takes the path that the CPU tests hold against transformers
        inputs = PackedInputs.of(context_share(packed, 0, 1), torch.device("cuda"))
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in tensors]
        output = packed_attention(*leaves, inputs, leaves[0].shape[-1] ** -0.5, window)
        results.append([x.float() for x in (output, *torch.autograd.grad(output.square().sum(), leaves))])
    for flash, exact in zip(*results, strict=True):
        assert (flash - exact).norm() < 0.02 * exact.norm()


async def update(actor, batch, lr=1e-3):
    algorithm = Algorithm(AlgorithmConfig(), rigs.SAMPLING.max_tokens)
    return await actor.train(algorithm.updates(algorithm.with_advantages(batch), 1), algorithm.objective, lr)


LAYOUTS = [(1, 1, {}), (2, 2, {}), (2, 1, {"pp": 2}), (2, 1, {"pp": 2, "vpp": 2}), (2, 1, {"cp": 2}), (2, 1, {})]


@pytest.mark.parametrize(
    ("name", "devices", "tp", "others"),
    [
        *(needs(own[0], name, *own) for name in ("qwen3", "llama-biased", "qwen3-moe", "deepseek") for own in LAYOUTS),
        needs(8, "qwen3", 8, 2, {"pp": 2}),
        needs(2, "mixtral", 2, 1, {"ep": 2}),
        needs(8, "deepseek", 8, 2, {"cp": 2, "ep": 4, "pp": 2}),
    ],
)
async def test_gradient_over_nccl_equals_transformers(model_folder, name, devices, tp, others):
    model, batch = reference.load(model_folder(name)), tiny.awkward_batch()
    reference.grpo_loss(model, batch, rigs.TEMPERATURE, AlgorithmConfig(), rigs.SAMPLING.max_tokens).backward()
    expected = reference.gradients(model)
    options = {"device": "cuda", "max_tokens_per_microbatch": 64, "optimizer": {"max_grad_norm": None}}
    spec = rigs.learner_spec(model_folder(name), tp, others, **options)
    async with (
        open_cluster(ClusterConfig(devices_per_node=devices), "cuda") as cluster,
        rigs.actor_on(cluster, devices, spec) as actor,
    ):
        await update(actor, batch)
        error, tensor = await rigs.gradient_error(actor, expected)
        libraries = await (await rigs.probe(actor.ranks)).call(LearnerProbe.libraries)
    assert error < 1e-4, tensor
    installed = [library for library in ("transformer_engine", "apex") if importlib.util.find_spec(library)]
    assert libraries[0] == {"fused_layers": "transformer_engine" in installed, "adam": [*installed, "torch"][0]}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "backend"), [("qwen3", "megatron"), ("qwen2-yarn", "megatron"), ("qwen3", "fsdp"), ("gemma3", "fsdp")]
)
async def test_the_bf16_gradient_is_as_near_to_the_exact_one_as_transformers_own(model_folder, figure, name, backend):
    def gradients(batch, dtype):
        model = reference.load(model_folder(name)).to(dtype)
        reference.grpo_loss(model, batch, rigs.TEMPERATURE, AlgorithmConfig(), rigs.SAMPLING.max_tokens).backward()
        return reference.gradients(model)

    spec = rigs.learner_spec(
        model_folder(name), dtype="bfloat16", device="cuda", optimizer={"max_grad_norm": None}, backend=backend
    )
    ours = theirs = 0.0
    async with open_cluster(ClusterConfig(), "cuda") as cluster, rigs.actor_on(cluster, 1, spec) as actor:
        for batch in map(tiny.awkward_batch, range(5)):  # by rounding alone, one batch's ratio varies from 0.5 to 1.5
            exact, rounded = gradients(batch, torch.float32), gradients(batch, torch.bfloat16)
            theirs += max(float((rounded[key] - exact[key]).abs().max() / exact[key].abs().max()) for key in exact)
            await update(actor, batch, lr=0.0)
            ours += (await rigs.gradient_error(actor, exact))[0]
    figure("error over transformers' error", ours / theirs)
    assert ours < 1.5 * theirs


@pytest.mark.gpu
async def test_offload_returns_memory_to_the_device(tmp_path):
    folder = tiny.save_model("qwen2", tmp_path, hidden_size=1024, intermediate_size=4096)
    spec = rigs.learner_spec(folder, dtype="bfloat16", device="cuda")
    async with open_cluster(ClusterConfig(), "cuda") as cluster, rigs.actor_on(cluster, 1, spec) as actor:
        await update(actor, tiny.awkward_batch())
        probe = await rigs.probe(actor.ranks)
        [held], [before] = await probe.call(LearnerProbe.storage_bytes), await probe.call(LearnerProbe.weights)
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info()[0]
        for part in ("optimizer", "weights"):
            await actor.ranks.call(Learner.offload, part)
        assert torch.cuda.mem_get_info()[0] - free > 0.9 * sum(held.values())
        await actor.ranks.call(Learner.restore, "weights")
        torch.testing.assert_close((await probe.call(LearnerProbe.weights))[0], before, rtol=0, atol=0)


@pytest.mark.gpu
def test_offload_buffers_are_pinned():
    (offloader := Offloader()).offload([torch.ones(100_001, device="cuda")])
    assert {host.is_pinned() for buffers in offloader._host.values() for host in buffers} == {True}


@pytest.mark.gpu
async def test_adam_on_the_host_gives_the_gpus_weights_and_keeps_no_state_there(model_folder):
    ends, used = [], []
    for on_host in (False, True):
        spec = rigs.learner_spec(model_folder("mixtral"), device="cuda", optimizer={"eps": 1e-4}, adam_on_host=on_host)
        async with open_cluster(ClusterConfig(), "cuda") as cluster, rigs.actor_on(cluster, 1, spec) as actor:
            for seed in range(3):
                await update(actor, tiny.awkward_batch(seed))
            used.append(torch.cuda.memory_allocated())
            ends += await (await rigs.probe(actor.ranks)).call(LearnerProbe.weights)
    assert max(abs(ends[0][name] - ends[1][name]).max() for name in ends[0]) < 2e-5
    assert used[0] - used[1] > 7 * spec.architecture.parameter_count()


@pytest.mark.parametrize(
    ("name", "devices", "engine"),
    [
        needs(1, "qwen3-moe", 1, "tp: 1", sglang=True),
        needs(2, "mixtral", 2, "tp: 2", sglang=True),
        needs(2, "deepseek", 2, "tp: 2, ep: 2, dp: 2", sglang=True),
    ],
)
def test_sglang_on_gpus_follows_a_model_with_experts(tmp_path, tiny_run, name, devices, engine):
    sizes = {"hidden_size": 512, "intermediate_size": 512, "moe_intermediate_size": 256, "head_dim": 64}
    if name == "deepseek":  # the real model's, which SGLang's kernels assume
        sizes |= {"kv_lora_rank": 512, "q_lora_rank": 256, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
        sizes |= {"v_head_dim": 128, "n_routed_experts": 16}
    folder = tiny.save_model(name, tmp_path / "model", spread=0.03, **sizes)
    layout = [f"cluster={{device: cuda, devices_per_node: {devices}}}", f"actor.parallel.ep={devices}"]
    settings = [f"model.path={folder}", f"rollout={{engine: sglang, {engine}}}", "algorithm.routing_replay=true"]
    subprocess.run([sys.executable, "-m", "megarl", *tiny_run, *layout, *settings], cwd=tmp_path, check=True)
    assert max(rigs.column(tmp_path / "a run", "training/rollout_log_probs_diff_mean")) < 0.05
    assert max(rigs.column(tmp_path / "a run", "actor/overruled_route_ratio")) < 0.1


@pytest.mark.parametrize("device", ["cpu", needs(1, "cuda")])
def test_another_process_maps_the_same_bucket(device):
    bucket = Bucket.allocate(1000, torch.bfloat16, torch.device(device), shared=True)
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
@pytest.mark.sglang
async def test_sleeping_sglang_gives_its_memory_back():
    spec = rigs.learner_spec(tiny.SMOLLM, dtype="bfloat16", device="cuda")
    async with open_cluster(ClusterConfig(), "cuda") as cluster, rigs.parts_on(cluster, 1, spec, "sglang") as rig:
        await rig.hybrid_engine.publish()
        awake, total = torch.cuda.mem_get_info()
        await rig.hybrid_engine.reclaim("weights")
        assert torch.cuda.mem_get_info()[0] - awake > 0.2 * total  # it was given 0.3


@pytest.mark.parametrize(
    "overrides",
    [
        needs(1, "rollout.engine=transformers"),
        needs(1, "rollout.engine=sglang", sglang=True),
        pytest.param("rollout.engine=vllm", marks=[pytest.mark.gpu, pytest.mark.vllm]),
        needs(2, "rollout.engine=transformers cluster.devices_per_node=2 actor.backend=fsdp"),
        needs(2, "rollout.engine=sglang cluster.devices_per_node=2 actor.parallel.pp=2", sglang=True),
        needs(3, "rollout.engine=sglang cluster.devices_per_node=3 rollout.tp=3", sglang=True),
        needs(2, "rollout.engine=transformers cluster.devices_per_node=2 cluster.placement=split"),
        needs(
            2,
            "rollout.engine=sglang cluster.devices_per_node=2 cluster.placement=split run.max_staleness=1",
            sglang=True,
        ),
    ],
)
def test_the_quick_start_learns_on_gpus(tmp_path, overrides):
    command = [sys.executable, "-m", "megarl", "train", "quickstart", "cluster.device=cuda", *overrides.split()]
    subprocess.run(command, cwd=tmp_path, check=True)
    steps = rigs.read_jsonl(tmp_path / "runs/quickstart/metrics.jsonl")[1:]
    assert sum(row["critic/score/mean"] for row in steps[-4:]) / 4 > 0.6
    assert all(row.get("sync/log_prob_gap", row["training/rollout_log_probs_diff_mean"]) < 0.1 for row in steps)
    assert all(row["sync/bytes_moved"] == row["sync/bytes_minimum"] for row in steps)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
async def test_a_checkpoint_restores_the_gpus_adam(model_folder, tmp_path, dtype):
    """Transformer Engine's or Apex's, where installed. Lost state would change the update by a tenth or more."""
    spec = rigs.learner_spec(model_folder("qwen3"), dtype=dtype, device="cuda", optimizer={"eps": 1e-4})
    batches, ends = [with_equal_token_weights(tiny.awkward_batch(seed)) for seed in range(3)], []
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
