import pytest


@pytest.fixture
def tiny_run(model_folder, tmp_path):
    (tmp_path / "length.py").write_text("def reward(solution_str, **_):\n    return sum(map(ord, solution_str)) % 7\n")
    return [
        *("train", "quickstart", f"model.path={model_folder('qwen2')}", "reward.function=length.py:reward"),
        *("run.dir=a run", "run.steps=3", "actor.optimizer.lr=1e-3", "rollout.temperature=0.7", "cluster.device=cpu"),
    ]
