"""With `rollout.extra_prompts`, a step trains on the first groups to finish, and the others carry over."""

from statistics import fmean

import numpy as np
import pytest

from megarl.trainer.checkpoints.manifest import read_manifest

import chats
import tiny
from rigs import column, rollouts, stop_after, train

pytestmark = pytest.mark.slow

# Answers end at a random token, so their lengths are spread widely.
UNEVEN = "rollout={max_response_tokens: 90, samples_per_prompt: 2}", "run.save_rollouts=true"


def groups_of(folder):
    return sorted(group for batch in rollouts(folder).values() for group in {t.group for t in batch})


def engine(name):
    marks = [getattr(pytest.mark, name), pytest.mark.full] if name != "transformers" else []
    return pytest.param(f"rollout.engine={name}", marks=marks, id=name)


@pytest.fixture
def uneven_model(tmp_path):
    return f"model.path={tiny.save_model('qwen3', tmp_path / 'model', eos_token_id=[2, 30, 40, 50, 60])}"


@pytest.mark.parametrize("name", [engine("transformers"), engine("sglang"), engine("vllm")])
async def test_long_answers_are_delayed_within_the_bound_and_none_is_dropped(recipe, tmp_path, uneven_model, name):
    keys = "rollout.extra_prompts=4", "run={steps: 12, max_staleness: 2}", "actor.optimizer.lr=0"
    await train(recipe(uneven_model, name, *UNEVEN, *keys))
    batches = rollouts(tmp_path / "run")
    assert groups_of(tmp_path / "run") == list(range(48)) and {len(batch) for batch in batches.values()} == {8}
    assert max(step - 1 - t.versions.min() for step, batch in batches.items() for t in batch) in (1, 2)
    assert any(len(set(t.versions)) > 1 for batch in batches.values() for t in batch)
    # The weights do not move, so an answer that went on after a pause must have the trainer's log-probs too.
    assert max(column(tmp_path / "run", "training/rollout_log_probs_diff_max")) < 1e-4
    assert max(column(tmp_path / "run", "sync/log_prob_gap")) < 1e-4


async def test_the_mean_trained_length_is_that_of_a_run_without_extra_prompts(recipe, tmp_path, uneven_model, figure):
    shared = uneven_model, *UNEVEN, "run={steps: 20, prompts_per_step: 8}", "actor.optimizer.lr=0"
    await train(recipe(*shared, f"run.dir={tmp_path}/plain"))
    await train(recipe(*shared, "rollout.extra_prompts=8"))
    plain, extra = (
        np.array([len(t.response) for batch in rollouts(tmp_path / name).values() for t in batch])
        for name in ("plain", "run")
    )
    figure("mean length with extra prompts / without", extra.mean() / plain.mean())
    error = plain.std() * (2 / len(plain)) ** 0.5
    assert abs(extra.mean() - plain.mean()) < 3 * error
    # Keeping only the first half to finish would be far outside that.
    pairs = plain.reshape(-1, 2)
    assert plain.mean() - pairs[pairs.max(1).argsort()[: len(pairs) // 2]].mean() > 4 * error


async def test_a_tiny_model_learns(recipe, tmp_path, uneven_model, figure):
    keys = "rollout={extra_prompts: 2, samples_per_prompt: 8, max_response_tokens: 24}", "actor.optimizer.lr=4e-3"
    await train(recipe(uneven_model, *keys, f"reward.function={tmp_path}/rewards.py:early_digits", "run.steps=40"))
    rewards = column(tmp_path / "run", "critic/score/mean")
    figure("reward over the last three steps", fmean(rewards[-3:]))
    assert rewards[0] < 0.3 and fmean(rewards[-3:]) > 0.8
    assert max(column(tmp_path / "run", "training/staleness/max")) > 0


@pytest.mark.usefixtures("on_the_shared_ray")
@pytest.mark.parametrize("kind", ["plain", "dynamic", "reward model", pytest.param("split", marks=pytest.mark.full)])
async def test_no_prompt_is_lost_or_doubled_across_a_resume(recipe, tmp_path, uneven_model, kind):
    keys = {
        "plain": [f"data.val={tmp_path}/rows.jsonl", "run.eval_every=2"],
        "dynamic": ["algorithm.max_sampling_rounds=3", f"reward.function={tmp_path}/rewards.py:coin"],
        "reward model": [f"reward.model={tiny.save_model('qwen2', tmp_path / 'reward', classifier=True)}"],
        "split": ["cluster={placement: split, devices_per_node: 2}"],
    }
    carrying = recipe(
        uneven_model, *UNEVEN, *keys[kind], "rollout.extra_prompts=3", "run.steps=8", "actor.optimizer.lr=1e-4"
    )

    for step in (2, 5):
        assert len((await stop_after(step, carrying)).untrained) == (7 if kind == "split" else 3)
    await train(carrying)

    groups, end = groups_of(tmp_path / "run"), read_manifest(tmp_path / "run/checkpoints/step_8").state
    assert len(groups) == len(set(groups)) == 32
    assert (end.untrained, end.prompts_drawn) == ([], sum(column(tmp_path / "run", "training/prompts_drawn")))
    assert end.prompts_drawn > 32 if kind == "dynamic" else groups == list(range(32))


LOOP = """
async def two_turns(chat):
    await chat.generate()
    chat.add("user", "more")
    await chat.generate()
"""


async def test_episodes_carry_over_in_the_middle_of_a_turn_and_between_turns(recipe, tmp_path):
    model = tiny.save_model(
        "qwen3", tmp_path / "model", vocab_size=270, eos_token_id=[0, *range(30, 40)], max_position_embeddings=1024
    )
    chats.save_tokenizer("plain", model)
    (tmp_path / "loop.py").write_text(LOOP)
    agent = f"agent={{loop: '{tmp_path}/loop.py:two_turns', max_turns: 2, max_turn_tokens: 60}}"
    keys = "data.max_prompt_tokens=100", "rollout={max_response_tokens: 200, extra_prompts: 4}", "run.steps=5"
    await train(recipe(f"model.path={model}", agent, *UNEVEN, *keys, "actor.optimizer.lr=0"))
    episodes = [t for batch in rollouts(tmp_path / "run").values() for t in batch]
    assert groups_of(tmp_path / "run") == list(range(20)) and {len(t.turns) for t in episodes} == {2}
    assert any(len(set(t.versions)) > 1 for t in episodes)
    assert max(column(tmp_path / "run", "training/rollout_log_probs_diff_max")) < 1e-4
