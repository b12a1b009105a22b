"""A real run that is given a fault warns of it."""

import pytest

import megarl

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
