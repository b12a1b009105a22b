"""The planner's bytes against those that torch counts on the devices, in each phase of real steps."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from rigs import gpu_case

pytestmark = pytest.mark.slow

BENCHMARK = Path(__file__).parents[2] / "benchmarks/gpu_step.py"
# In each of these, a pass's activations are about as large as the weights, gradients and optimizer together.
DENSE = {"model_type": "qwen3", "num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 768}
DENSE |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 32, "vocab_size": 1024}
EXPERTS = DENSE | {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
LATENT = DENSE | {"model_type": "deepseek_v3", "num_key_value_heads": 8, "q_lora_rank": 128, "kv_lora_rank": 64}
LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32, "head_dim": 16, "first_k_dense_replace": 1}
LATENT |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 128}
# 16 prompts of 8 tokens, with 4 answers of 31, are two full micro-batches.
SMALL = (
    "--shape",
    "16",
    "4",
    "8",
    "31",
    "--steps",
    "1",
    "actor.max_tokens_per_microbatch=1024",
    "cluster.bucket_mib=1",
)
KL = "algorithm.kl_coef=0.001"


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        gpu_case("ppo", DENSE, "algorithm.name=ppo", KL),
        gpu_case("large-head", DENSE | {"vocab_size": 48000, "tie_word_embeddings": True}, KL),
        gpu_case("host-adam", DENSE | {"model_type": "qwen2"}, "actor={recompute: full, adam_on_host: true}"),
        gpu_case("no-offload", DENSE | {"model_type": "llama"}, "actor={recompute: selective, offload: false}"),
        gpu_case("lora", DENSE, "actor.lora.rank=8"),
        gpu_case("experts", EXPERTS, KL),
        gpu_case("latent", LATENT),
        gpu_case("fsdp", DENSE, "actor.backend=fsdp", KL),
        gpu_case("fsdp-recompute", DENSE, "actor={backend: fsdp, recompute: full}"),
        gpu_case("tp2", DENSE, "actor.parallel.tp=2", KL, devices=2),
        gpu_case("pp2", DENSE, "actor.parallel.pp=2", devices=2),
        gpu_case("dp2", DENSE, devices=2),
        gpu_case("cp2", DENSE, "actor.parallel.cp=2", devices=2),
        gpu_case("ep2", EXPERTS, "actor.parallel.ep=2", devices=2),
        gpu_case("split", DENSE, "cluster.placement=split", devices=2),
    ],
)
def test_the_plan_is_within_a_tenth_of_each_phases_peak(tmp_path, figure, model, keys):
    (tmp_path / "config.json").write_text(json.dumps(model))
    command = [sys.executable, BENCHMARK, "config.json", *SMALL, *keys, "--output", "figures.json"]
    subprocess.run(command, cwd=tmp_path, check=True)
    peaks = json.loads((tmp_path / "figures.json").read_text())["peak_bytes"]
    unplanned = {phase: peaks.pop(phase)["counted"] for phase in list(peaks) if peaks[phase]["planned"] is None}
    ratios = {phase: peak["planned"] / peak["counted"] for phase, peak in peaks.items()}
    for phase, ratio in ratios.items():
        figure(f"{phase}: plan as % of the peak", round(100 * ratio))
    assert {"generate", "actor"} <= ratios.keys()
    assert all(0.9 <= ratio <= 1.1 for ratio in ratios.values()), ratios
    assert unplanned.keys() == {"between phases", *(["sync"] if "cluster.placement=split" in keys else [])}
    assert max(unplanned.values()) <= max(peak["counted"] for peak in peaks.values())
