"""A real run that is given a fault warns of it."""

import time

import pytest

import megarl

import tiny
from rigs import Notices

pytestmark = [pytest.mark.slow, pytest.mark.full]


def run(recipe, reward, *keys, **data):
    keys = ["run={steps: 25, save_every: 0, eval_every: 4}", "rollout.samples_per_prompt=8", *keys]
    megarl.train(recipe, *keys, reward=reward, progress=(notices := Notices()), **data)
    return [notice.split(".")[0].removeprefix("Warning: ") for notice in notices if notice.startswith("Warning")]


def test_a_reward_that_validation_contradicts(recipe, tmp_path):
    def reward(solution_str, data_source, **_):
        digits = sum(map(str.isdigit, solution_str)) / max(len(solution_str), 1)
        return 1 - digits if data_source == "held out" else digits

    val = [{"prompt": f"{i} - 1", "data_source": "held out"} for i in range(16)]
    assert "Validation falls while the reward rises" in run(tmp_path / "recipe.yaml", reward, val=val)


def test_a_reward_for_saying_nothing(recipe, tmp_path):
    def reward(trajectory, **_):
        return -len(trajectory.response) / 64

    assert "The length has collapsed" in run(tmp_path / "recipe.yaml", reward, "rollout.max_response_tokens=64")


def test_a_reward_for_saying_more(recipe, tmp_path):
    def reward(trajectory, **_):
        return len(trajectory.response) / 96

    keys = "rollout={max_response_tokens: 96, stop: [a, b, c, d, e, f, g, h]}"
    assert "The length has exploded" in run(tmp_path / "recipe.yaml", reward, keys)


def test_a_run_that_is_resumed_with_a_learning_rate_far_too_large(recipe, tmp_path):
    def reward(solution_str, **_):
        return len(set(filter(str.isdigit, solution_str))) / 6

    faults = {"The reward has collapsed", "Entropy has collapsed"}
    assert not faults & {*run(tmp_path / "recipe.yaml", reward, "run.save_every=25")}
    assert faults <= {*run(tmp_path / "recipe.yaml", reward, "run.steps=50", "actor.optimizer.lr=1")}


def test_a_reward_that_a_loop_satisfies(recipe, tmp_path):
    def reward(solution_str, **_):
        return solution_str.count("7") / 64

    warned = run(tmp_path / "recipe.yaml", reward, "rollout.max_response_tokens=64")
    assert {"Answers repeat themselves", "Answers are cut off"} <= {*warned}


def test_a_task_that_is_never_solved(recipe, tmp_path):
    def reward(solution_str, **_):
        return solution_str == "an answer that is too long to be sampled"

    assert "Most groups teach nothing" in run(tmp_path / "recipe.yaml", reward, "run.steps=8")


def test_a_scorer_that_is_slow_for_one_answer_and_fails_for_another(recipe, tmp_path):
    def reward(trajectory, **_):
        time.sleep(2 if trajectory.group % 4 == 3 and trajectory.sample == 7 else 0)
        return len(trajectory.response) / (trajectory.sample - 3)

    warned = run(tmp_path / "recipe.yaml", reward, "run.steps=6", "reward.workers=2")
    assert {"Time is lost to the slowest answers", "Scoring failed"} <= {*warned}


def test_a_loss_whose_gradient_is_not_finite(recipe, tmp_path):
    (tmp_path / "loss.py").write_text("def root(tokens, config):\n    return tokens.log_probs.sqrt()\n")
    keys = "run.steps=2", f"algorithm.loss={tmp_path}/loss.py:root"
    assert "Updates were skipped" in run(tmp_path / "recipe.yaml", lambda solution_str: len(solution_str), *keys)


@pytest.mark.sglang
def test_an_engine_whose_weights_are_rounded_too_far(recipe, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "head_dim": 64}
    folder = tiny.save_model("qwen3", tmp_path / "model", spread=0.3, **sizes)  # large weights magnify FP8's rounding
    keys = f"model.path={folder}", "rollout={engine: sglang, quantization: fp8}", "run.steps=1"
    assert "Engine and trainer disagree" in run(tmp_path / "recipe.yaml", lambda solution_str: len(solution_str), *keys)
