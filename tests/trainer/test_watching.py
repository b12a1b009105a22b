"""A run from Python, with its samples, warnings, Weights & Biases and the profiler."""

import gzip
import json
import signal
import subprocess
import sys
import threading

import pytest

import megarl
from megarl.cli.terminal import step_line

from rigs import Notices, read_jsonl, saved_steps, train

pytestmark = pytest.mark.slow


async def test_train_runs_inside_an_event_loop_saves_on_ctrl_c_and_resumes(recipe, tmp_path):
    class Interrupting(Notices):
        def step(self, step, total, metrics):
            if step == 1 and metrics:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    tree = recipe().model_dump() | {"run": {"dir": tmp_path / "run", "prompts_per_step": 4}}
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # in place of the test's event loop's
    try:
        with pytest.raises(KeyboardInterrupt):
            megarl.train(tree, "run.steps=500", progress=Interrupting())
    finally:
        signal.signal(signal.SIGINT, before)
    (saved,) = saved_steps(tmp_path / "run")
    assert saved < 5 and (tmp_path / "run/report.html").exists()

    result = megarl.train(tmp_path / "recipe.yaml", "run.steps=5", progress=(notices := Notices()))
    assert any(notice.startswith(f"Resuming after step {saved}") for notice in notices)
    assert [row["step"] for row in result.metrics] == [1, 2, 3, 4, 5] and (result.model / "config.json").exists()
    with pytest.raises(megarl.InputError, match=r"unknown key run\.step"):
        megarl.train(tree, "run.step=1")


async def test_wandb_gets_each_step_under_one_id_and_its_absence_is_only_a_warning(recipe, tmp_path, monkeypatch):
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb

    try:
        for steps in (1, 2):
            assert "Weights & Biases: offline" in await train(recipe("run.wandb.project=sums", f"run.steps={steps}"))
    finally:
        wandb.teardown()
    logs = list((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    assert {log.name for log in logs} == {f"run-{(tmp_path / 'run/wandb/id').read_text()}.wandb"}
    written = b"".join(log.read_bytes() for log in logs)
    rows = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert b"sums" in written and all(repr(row["actor/grad_norm"]).encode() in written for row in rows)

    monkeypatch.setitem(sys.modules, "wandb", None)
    notices = await train(recipe("run.wandb.project=sums", "run.steps=3"))
    assert "pip install wandb" in notices and "Done." in notices


async def test_the_chosen_steps_and_ranks_are_traced(recipe, tmp_path, on_the_shared_ray):
    await train(recipe("cluster.devices_per_node=2", "run={profile_steps: 2, profile_ranks: 1}"))
    (file,) = (tmp_path / "run/profiles").rglob("*.gz")
    assert file == tmp_path / "run/profiles/step_2/actor_rank_1.json.gz"
    names = {event["name"] for event in json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]}
    assert all(any(word in name for name in names) for word in ("aten::mm", "Backward", "AdamW", "gloo"))


@pytest.mark.full
@pytest.mark.sglang
def test_a_script_with_no_main_guard_trains_on_sglang(recipe, tmp_path):
    (tmp_path / "script.py").write_text(
        "import megarl\nprint('begun')\n"
        "print(len(megarl.train('recipe.yaml', 'rollout.engine=sglang').metrics), 'steps')"
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.endswith("2 steps\n") and done.stdout.count("begun") == 1, done.stderr


TWO_PARTS = """
def rule(solution_str, **_):
    return len(solution_str) % 2

def style(solution_str, **_):
    return sum(map(ord, solution_str)) % 100
"""


async def test_a_run_shows_its_reward_parts_advantages_and_trouble_as_it_goes(recipe, tmp_path):
    class Reading(Notices):
        def step(self, step, total, metrics):
            lines.append(step_line(step, total, metrics))
            pages.append((tmp_path / "run/report.html").exists() and (tmp_path / "run/report.html").read_text())

    (tmp_path / "faulty.py").write_text(TWO_PARTS)
    rows = [
        {"prompt": f"{i} + 1", "answer": [i, None], "extra_info": {"row": i, "big": "x" * 99_999, "api_key": "Zqrow81"}}
        for i in range(4)
    ]
    terms = f"terms: {{style: {{function: {tmp_path}/faulty.py:style, weight: 0.5}}}}"
    keys = f"reward={{function: {tmp_path}/faulty.py:rule, {terms}}}", "run.steps=5", "algorithm.name=rloo"
    lines, pages, notices = [], [], Reading()
    megarl.train(tmp_path / "recipe.yaml", *keys, train=rows, progress=notices)

    samples = read_jsonl(tmp_path / "run/samples/train_5.jsonl")
    for sample in samples:
        others = [other["reward"] for other in samples if other["group"] == sample["group"] and other is not sample]
        assert sample["advantage"] == pytest.approx(sample["reward"] - sum(others) / 3, abs=1e-4)
        assert sample["reward"] == sample["reward_parts"]["rule"] + 0.5 * sample["reward_parts"]["style"]
        assert sample["prompt"].count(f"{sample['extra_info']['row']} + 1") and sample["turn_rewards"] == []
        assert sample["ground_truth"] == [sample["extra_info"]["row"], None] and len(str(sample)) < 25_000
    assert "Zqrow81" not in str(samples) + pages[-1]
    assert f"style {sum(sample['reward_parts']['style'] for sample in samples) / 16:.3f})" in lines[-1]
    assert sum("One part dominates the reward" in notice and "style" in notice for notice in notices) == 1
    assert '"running_at":1' in pages[-1] and '"running_at":null' in (tmp_path / "run/report.html").read_text()
