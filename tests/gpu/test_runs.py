"""Whole runs on GPUs, in bf16 and with offload. They need no engine and no download, and on one GPU no Ray."""

from statistics import fmean

import pytest

import reference
import tiny
import vision
from rigs import column, gpu_case, train, write_jsonl

pytestmark = pytest.mark.slow

ON_GPUS = ("cluster.device=cuda", "rollout.samples_per_prompt=8", "run.save_every=7")
PPO, KL = "algorithm={name: ppo, kl_coef: 0.001}", "algorithm.kl_coef=0.001"
REPLAY = "algorithm.routing_replay=true"


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        gpu_case("grpo", "qwen3"),
        gpu_case("ppo", "qwen3", PPO),
        gpu_case("host-adam", "qwen2", "actor={recompute: full, adam_on_host: true}"),
        gpu_case("fsdp-ppo", "qwen3", "actor.backend=fsdp", PPO),
        gpu_case("fsdp-recompute", "gemma3", "actor={backend: fsdp, recompute: full}"),
        gpu_case("fsdp-lora", "olmo3", "actor={backend: fsdp, lora: {rank: 8}}", KL),
        gpu_case("lora", "qwen2", "actor={recompute: full, lora: {rank: 8}}", KL),
        gpu_case("experts", "qwen3-moe", REPLAY),
        gpu_case("lora-experts", "qwen3-moe", "actor.lora={rank: 4, experts: true}"),
        gpu_case("deepseek-fp8", "deepseek-fp8", REPLAY, "actor.aux_loss_coef=0.001"),
        gpu_case("tp2", "qwen3", "actor.parallel.tp=2", devices=2),
        gpu_case("pp2", "qwen3", "actor.parallel.pp=2", PPO, devices=2),
        gpu_case("dp2", "qwen2", devices=2),
        gpu_case("ep2", "qwen3-moe", "actor.parallel.ep=2", REPLAY, devices=2),
        gpu_case("cp2", "qwen3", "actor.parallel.cp=2", devices=2),
        gpu_case("fsdp-dp2", "qwen3", "actor.backend=fsdp", devices=2),
        gpu_case("split", "qwen3", "cluster.placement=split", devices=2),
        gpu_case("relay", "qwen3", "cluster.placement=split", "rollout.devices=2", devices=3),
    ],
)
async def test_a_tiny_model_learns_across_a_resume(recipe, model_folder, tmp_path, figure, name, keys):
    for steps in (7, 21):
        await train(recipe(*ON_GPUS, f"model.path={model_folder(name)}", *keys, f"run.steps={steps}"))
    rewards = column(tmp_path / "run", "critic/score/mean")
    gap = max(column(tmp_path / "run", "training/rollout_log_probs_diff_mean"))
    figure("largest mean gap to the engine", gap)
    assert len(rewards) == 21 and rewards[0] < 0.3 and fmean(rewards[-3:]) > 0.6, rewards
    assert gap < 0.05
    assert column(tmp_path / "run", "sync/bytes_moved") == column(tmp_path / "run", "sync/bytes_minimum")
    assert reference.load(tmp_path / "run/hf").config.model_type.startswith(name[:5])


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        gpu_case("sampled", "qwen3", "rollout={top_p: 0.9, stop: [ab]}"),
        gpu_case("jsd", "qwen3", "algorithm.divergence=jsd", "rollout.top_k=20"),
        gpu_case("fsdp", "qwen3", "algorithm.divergence=forward_kl", "actor.backend=fsdp"),
        gpu_case(
            "tp2", "qwen3", "algorithm.divergence=reverse_kl", "rollout.top_k=20", "actor.parallel.tp=2", devices=2
        ),
    ],
)
async def test_a_student_nears_its_teacher(recipe, model_folder, tmp_path, name, keys):
    teacher = tiny.save_model("llama", tmp_path / "teacher", hidden_size=64)
    models = f"model.path={model_folder(name)}", f"teacher.path={teacher}", "algorithm.name=distill"
    await train(recipe(*ON_GPUS, *models, *keys, f"data.val={tmp_path}/rows.jsonl", "run.steps=7"))
    first, last = column(tmp_path / "run", "val-core/a/teacher_kl/mean@1")
    assert last < 0.8 * first and max(column(tmp_path / "run", "training/rollout_log_probs_diff_mean")) < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("command", ["dpo", "reward-model"])
async def test_a_tiny_model_learns_a_preference(recipe, tmp_path, command):
    rows = [{"prompt": f"{i} + 1", "chosen": str(i + 1), "rejected": "no idea"} for i in range(8)]
    file = write_jsonl(tmp_path / "pairs.jsonl", rows)
    keys = f"data={{train: {file}, val: {file}}}", "cluster.device=cuda", "actor.optimizer.lr=1e-3", "run.steps=4"
    await train(recipe(*keys, command=command), command=command)
    assert column(tmp_path / "run", "val/accuracy") == pytest.approx([0, 1])


@pytest.mark.gpu
async def test_extra_prompts_carry_over_and_join_a_running_batch(recipe, tmp_path, figure):
    """Stale tokens differ from the trainer's by design, so the probe after each sync shows the engine's weights."""
    model = tiny.save_model("qwen3", tmp_path / "model", eos_token_id=[2, 30, 40, 50, 60])  # so that lengths vary
    carrying = "rollout={extra_prompts: 4, max_response_tokens: 90, samples_per_prompt: 2}"
    await train(recipe(*ON_GPUS, f"model.path={model}", carrying, "actor.optimizer.lr=1e-3", "run.steps=6"))
    figure("largest mean gap to the engine", gap := max(column(tmp_path / "run", "sync/log_prob_gap")))
    assert gap < 0.05 and max(column(tmp_path / "run", "training/paused_ratio")) > 0
    assert sum(column(tmp_path / "run", "training/prompts_drawn")) == 6 * 4


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        gpu_case("images", "see-qwen3", "model.freeze=[]"),
        gpu_case("images-frozen", "see-smolvlm", KL),
        gpu_case("images-fsdp", "see-qwen2.5", "actor.backend=fsdp", "model.freeze=[]"),
        gpu_case("images-whole", "see-gemma3", "actor.backend=fsdp"),
        gpu_case("images-whole-trained", "see-llava-next", "actor.backend=fsdp", "model.freeze=[]", devices=2),
        gpu_case(
            "images-tp2", "see-qwen3.5", "model.freeze=[]", "actor={recompute: full, parallel: {tp: 2}}", devices=2
        ),
    ],
)
async def test_a_run_with_images_agrees_with_its_engine_across_a_resume(recipe, model_folder, tmp_path, name, keys):
    keys = *ON_GPUS, f"model.path={model_folder(name)}", *vision.write_rows(tmp_path), *keys
    for steps in (1, 3):
        await train(recipe(*keys, f"run.steps={steps}"))
    gaps = column(tmp_path / "run", "training/rollout_log_probs_diff_mean")
    assert len(gaps) == 3 and max(gaps) < 0.05 and min(column(tmp_path / "run", "actor/grad_norm")) > 0
