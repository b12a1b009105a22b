"""Whole runs on one GPU, in bf16 and with offload. They need no Ray, no SGLang and no download."""

from statistics import fmean

import pytest

import reference
from rigs import column, train

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

ON_A_GPU = ("cluster.device=cuda", "rollout.samples_per_prompt=8", "run.save_every=7")


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("qwen3", []),
        ("qwen3", ["algorithm={name: ppo, kl_coef: 0.001}"]),
        ("qwen2", ["actor={recompute: full, adam_on_host: true}"]),
        ("qwen3", ["actor.backend=fsdp", "algorithm={name: ppo, kl_coef: 0.001}"]),
        ("gemma3", ["actor={backend: fsdp, recompute: full}"]),
        ("gemma3", ["actor={backend: fsdp, lora: {rank: 8}}", "algorithm.kl_coef=0.001"]),
        ("qwen2", ["actor={recompute: full, lora: {rank: 8}}", "algorithm.kl_coef=0.001"]),
        ("qwen3-moe", ["algorithm.routing_replay=true"]),
        ("deepseek-fp8", ["algorithm.routing_replay=true", "actor.aux_loss_coef=0.001"]),
    ],
)
async def test_a_tiny_model_learns_across_a_resume(recipe, model_folder, tmp_path, figure, name, keys):
    for steps in (7, 21):
        await train(recipe(*ON_A_GPU, f"model.path={model_folder(name)}", *keys, f"run.steps={steps}"))
    rewards = column(tmp_path / "run", "critic/score/mean")
    gap = max(column(tmp_path / "run", "training/rollout_log_probs_diff_mean"))
    figure("largest mean gap to the engine", gap)
    assert len(rewards) == 21 and rewards[0] < 0.3 and fmean(rewards[-3:]) > 0.6, rewards
    assert gap < 0.05
    assert reference.load(tmp_path / "run/hf").config.model_type.startswith(name[:5])
