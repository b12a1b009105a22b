"""The engines on GPUs. These tests need SGLang or vLLM, or download SmolLM2."""

import subprocess
import sys

import pytest
import torch

from megarl.cluster.launch import open_cluster
from megarl.config.cluster import ClusterConfig

import rigs
import tiny

pytestmark = pytest.mark.slow


def needs(count, *values, sglang=False):
    return pytest.param(*values, marks=[pytest.mark.gpu(count=count), *[pytest.mark.sglang] * sglang])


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
