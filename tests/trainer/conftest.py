import contextlib
import json

import pytest

from megarl.config.loading import load_recipe

from rigs import cleared, write_jsonl

REWARDS = """
def digits(solution_str, extra_info, **_):
    return {"score": sum(c.isdigit() for c in solution_str) / 6, "row": extra_info["row"]}

def coin(solution_str, extra_info, **_):
    side = sum(map(ord, solution_str)) % 2 if extra_info["row"] % 2 else 1
    return {"score": side, "pred": side}

def length(solution_str, **_):
    return 1 + sum(map(ord, solution_str)) / 100

def flaky(solution_str, extra_info, **_):
    return len(solution_str) / extra_info["row"] if solution_str != "0" else 0  # which is the trial's answer

def fragile(solution_str, **_):
    return {"0": 0}[solution_str]

def sleepy(solution_str, **_):
    __import__("time").sleep(60 * (solution_str == "0"))
    return len(solution_str)

def broken(**_):
    raise KeyError("a bug in the scorer")
"""


@pytest.fixture
def on_the_shared_ray(ray_cluster, monkeypatch):
    @contextlib.asynccontextmanager
    async def shared(config, kind):
        known = len(ray_cluster._beside)
        async with cleared(processes := list(ray_cluster.processes[: config.devices])):
            try:
                yield ray_cluster
            finally:
                processes += ray_cluster._beside[known:]

    monkeypatch.setattr("megarl.trainer.courses.rl.open_cluster", shared)


@pytest.fixture
def recipe(model_folder, tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    rows = [{"prompt": f"{i} + {i * i}", "data_source": "ab"[i % 2], "extra_info": {"row": i}} for i in range(7)]
    base = {
        "model": {"path": str(model_folder("qwen3"))},
        "data": {"train": str(write_jsonl(tmp_path / "rows.jsonl", rows)), "max_prompt_tokens": 32},
        "rollout": {"engine": "transformers", "samples_per_prompt": 4, "max_response_tokens": 6},
        "actor": {"optimizer": {"lr": 1e-2}},
        "reward": {"function": "rewards.py:digits", "workers": 1},
        "cluster": {"device": "cpu"},
        "run": {"dir": str(tmp_path / "run"), "steps": 2, "prompts_per_step": 4},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(base))
    return lambda *overrides, command="train": load_recipe(str(tmp_path / "recipe.yaml"), overrides, command)
