"""The metric names and files that later releases keep, from runs that between them have every one."""

import re
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import megarl
from megarl.cli.report import report_on

import chats
import tiny
import vision
from promises import assert_as_promised, promised
from rigs import read_jsonl, train, write_jsonl

pytestmark = pytest.mark.slow

EVERYTHING = (
    "algorithm={name: ppo, kl_coef: 0.01, routing_replay: true}",
    "actor.aux_loss_coef=0.01",
    "critic.aux_loss_coef=0.01",
    "agent={interactions: user.py:user, max_turns: 2, max_turn_tokens: 4}",
    "reward.function=user.py:reward",
    "rollout={max_response_tokens: 64, val: {temperature: 1, samples_per_prompt: 2}}",
    "cluster={devices_per_node: 2, placement: split}",
    "run={steps: 1, max_staleness: 1, save_rollouts: true, save_hf: true, profile_steps: 1, prometheus: true}",
)
USER = """
def user(messages): return "more"
def term(solution_str, **_): return sum(map(ord, solution_str))
def reward(solution_str, **_): return {"score": len(solution_str), "pred": "x", "NAME": 1}
"""


async def test_a_runs_metrics_and_files_have_the_promised_names(recipe, tmp_path, on_the_shared_ray):
    tiny.save_model("qwen3-moe", tmp_path / "model", vocab_size=260, eos_token_id=0, max_position_embeddings=2048)
    chats.save_tokenizer("plain", tmp_path / "model")
    (tmp_path / "user.py").write_text(USER)
    rows = write_jsonl(tmp_path / "both.jsonl", [{"prompt": "1+1", "response": "2", "data_source": "SOURCE"}] * 2)
    shared = [f"model.path={tmp_path}/model", f"data={{train: {rows}, val: {rows}, max_prompt_tokens: 128}}"]
    await train(recipe(*shared, *(key.replace("user.py", f"{tmp_path}/user.py") for key in EVERYTHING)))
    await train(recipe(*shared, f"run={{steps: 1, dir: {tmp_path}/sft}}", command="sft"), command="sft")
    await train(
        recipe(
            f"run={{steps: 1, dir: {tmp_path}/kl}}",
            "algorithm.kl_coef=0.01",
            f"reward.function={tmp_path}/user.py:reward",
            f"reward.terms.NAME.function={tmp_path}/user.py:term",
        )
    )

    await train(
        recipe(
            *shared,
            f"run={{steps: 1, dir: {tmp_path}/distill}}",
            f"teacher.path={tmp_path}/model",
            "algorithm.name=distill",
            f"reward.function={tmp_path}/user.py:reward",
        )
    )
    pairs = write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "1+1", "chosen": "2", "rejected": "3"}])
    on_pairs = f"data={{train: {pairs}, val: {pairs}}}", f"run={{steps: 1, dir: {tmp_path}/dpo}}"
    await train(recipe(*on_pairs, command="dpo"), command="dpo")

    runs = ("run", "sft", "kl", "distill", "dpo")
    names = {name for run in runs for row in read_jsonl(tmp_path / run / "metrics.jsonl") for name in row}
    assert_as_promised("metrics", names)

    folder = tmp_path / "run"
    paths = (str(path.relative_to(folder)) for path in folder.rglob("*"))
    found = [path for path in paths if not re.search(r"(^|/)\.|^tensorboard/|^checkpoints/.*/.*/", path)]
    found += [f"samples: {field}" for field in read_jsonl(folder / "samples/train_1.jsonl")[0]]
    found += [f"rollouts: {column}" for column in pq.read_schema(folder / "rollouts/step_1.parquet").names]
    assert_as_promised("run_folder", found)


def test_what_only_some_runs_and_commands_write_has_the_promised_names(recipe, model_folder, tmp_path, monkeypatch):
    def reward(solution_str, ground_truth, **_):
        return len(solution_str) / (2 - int(ground_truth))  # it fails on the last row

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("SWANLAB_MODE", "offline")
    monkeypatch.setenv("SWANLAB_ROOT", str(tmp_path / "home"))
    given = {
        "model": {"path": str(model_folder("see-smolvlm"))},
        "data": {"image_store": "store"},
        "rollout": {"engine": "transformers", "max_response_tokens": 4},
        "reward": {"max_failure_rate": 0.9},
        "cluster": {"device": "cpu"},
        "run": {"dir": "run", "steps": 1, "prompts_per_step": 3},
    }
    rows = [{"prompt": "what?", "image": vision.picture(number), "answer": str(number)} for number in range(3)]
    megarl.train(given, "run.mlflow.project=a", "run.swanlab.project=a", train=rows, reward=reward)
    megarl.evaluate(given, val=rows[:1], reward=reward)
    report_on([Path("run"), Path("run/eval")], None)

    patterns = ("*.html", "run/mlflow/*", "run/swanlab/id", "run/eval/metrics.jsonl", "run/eval/samples/*.jsonl")
    found = [str(path) for pattern in patterns for path in Path().glob(pattern)]
    fields = {f"samples: {field}" for sample in read_jsonl(Path("run/samples/train_1.jsonl")) for field in sample}
    assert_as_promised("optional_outputs", [*found, *fields.difference(promised("run_folder"))])
