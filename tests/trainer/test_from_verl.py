"""verl's command lines, run to the end on a tiny model."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megarl.cli.verl import recipe_to_run

import commands
import tiny
import verl_user
from rigs import column, read_jsonl, saved_steps, train

pytestmark = pytest.mark.slow

SHARED = """
    data.train_files=train.parquet data.val_files=['train.parquet'] data.train_batch_size=4 data.max_prompt_length=900
    data.max_response_length=24 data.filter_overlong_prompts=True data.truncation='error'
    actor_rollout_ref.model.use_remove_padding=True actor_rollout_ref.actor.optim.lr=1e-3
    actor_rollout_ref.actor.ppo_mini_batch_size=2 actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4
    actor_rollout_ref.actor.fsdp_config.param_offload=False actor_rollout_ref.rollout.name=vllm
    actor_rollout_ref.rollout.tensor_model_parallel_size=2 actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=8
    trainer.logger=['console'] trainer.project_name=p trainer.experiment_name=e trainer.n_gpus_per_node=1
    trainer.nnodes=1 trainer.save_freq=1 trainer.test_freq=1 trainer.total_epochs=1 trainer.device=cpu
"""
GRPO = ["algorithm.adv_estimator=grpo", "actor_rollout_ref.rollout.n=3"]
REWARD = ["reward.custom_reward_function.path=reward.py", "reward.num_workers=1"]


@pytest.fixture
def shared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    verl_user.save(tmp_path)
    rows = [
        {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": f"{i} + 1"}],
            "reward_model": {"style": "rule", "ground_truth": str(i + 1)},
            "extra_info": {"index": i, "interaction_kwargs": {"name": "customer", "ground_truth": str(i + 1)}},
        }
        for i in range(8)
    ]
    pq.write_table(pa.Table.from_pylist(rows), "train.parquet")
    model = tiny.save_model("qwen2", tmp_path / "model", max_position_embeddings=1024)
    return [*SHARED.split(), f"actor_rollout_ref.model.path={model}"]


def test_ppo(shared, tmp_path):
    critic = ["critic.optim.lr=1e-4", "critic.model.path=model", "critic.ppo_micro_batch_size_per_gpu=4"]
    kl = ["algorithm.use_kl_in_reward=True", "algorithm.kl_ctrl.kl_coef=0.01", "trainer.critic_warmup=0"]
    status, stdout, stderr = commands.run(
        tmp_path, "verl", *shared, *critic, *kl, "custom_reward_function.path=reward.py"
    )
    assert status == 0, stderr
    assert "critic.ppo_micro_batch_size_per_gpu" in stdout and "Using rollout.tp=1, since" in stdout
    folder = tmp_path / "checkpoints/p/e"
    assert column(folder, "critic/lr") == [1e-4] * 2 and column(folder, "actor/kl_coef") == [0.01] * 2
    assert len(read_jsonl(folder / "samples/train_2.jsonl")) == 4 and saved_steps(folder) == [1, 2]
    assert (folder / "hf/model.safetensors").exists() and "critic/vf_loss" in (folder / "report.html").read_text()


async def test_grpo(shared, tmp_path):
    more = ["actor_rollout_ref.actor.use_kl_loss=True", "++reward.custom_reward_function.reward_kwargs.scale=3"]
    await train(recipe_to_run([*shared, *GRPO, *REWARD, *more, "--config-name", "ppo_megatron_trainer"])[0])
    folder = tmp_path / "checkpoints/p/e"
    assert column(folder, "critic/score/max") == [3, 3] and column(folder, "reward/num_turns/mean") == [2, 2]
    assert len(read_jsonl(folder / "samples/train_2.jsonl")) == 12 and column(folder, "actor/kl_loss")[1] > 0


async def test_multi_turn(shared, tmp_path):
    turns = ["actor_rollout_ref.rollout.multi_turn.max_assistant_turns=2", "megarl.agent.max_turn_tokens=3"]
    await train(recipe_to_run([*shared, *GRPO, *REWARD, *verl_user.MULTI_TURN, *turns])[0])
    folder = tmp_path / "checkpoints/p/e"
    samples = read_jsonl(folder / "samples/train_2.jsonl")
    assert all("price" in sample["prompt"] for sample in samples)
    assert column(folder, "agent/turns/max") == [2, 2] and column(folder, "reward/turn_scores/mean")[0] < -0.5
    roles = [message["role"] for message in max((sample["messages"] for sample in samples), key=len)]
    assert roles == ["user", "assistant", "user", "assistant", "user"] and column(folder, "num_turns/max") == [5, 5]
    assert {sample["reward"] for sample in samples} == {0, 1}  # verl adds no turn's score to it
