"""A key is planted by each route. It reaches the code that needs it, and no file but `config.yaml`, and no output."""

import json
import re
import stat
import traceback

import pytest

import megarl
from megarl.config import secrets
from megarl.report.page import write_report
from megarl.trainer.checkpoints.manifest import read_manifest, write_manifest

import commands
from rigs import Notices

pytestmark = pytest.mark.slow

# Every planted key is `Zq`, a route's name and `81`. The scorer fails with all that it was given in its message.
PLANTED = re.compile(rb"Zq[a-z]+81")
SCORER = """
import json, os, pathlib

def leaky(solution_str, extra_info, data_source, ground_truth, **given):
    given["environment"] = os.environ.get("SERVICE_API_KEY")
    with pathlib.Path(__file__).with_name("received").open("a") as file:
        print(json.dumps(given), file=file)
    if given.get("broken") or extra_info["row"] == 3:
        raise ValueError(f"refused: {given}")
    return {"score": len(solution_str) % 3, "pred": str(given)}

def t(token: str) -> str:
    "A."
    return token
"""


@pytest.fixture
def planted(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(secrets, "_masks", {})
    monkeypatch.setenv("PLAIN_NAME", "Zqreference81")
    monkeypatch.setenv("SERVICE_API_KEY", "Zqenvironment81")
    (tmp_path / "scorer.py").write_text(SCORER)
    tree = json.loads((tmp_path / "recipe.yaml").read_text())
    tree["reward"] |= {"function": f"{tmp_path}/scorer.py:leaky", "max_failure_rate": 0.9}
    tree["run"] |= {"prompts_per_step": 7, "steps": 1, "save_rollouts": True}
    return tree


def keys_in(folder):
    """By file."""
    files = (file for file in folder.rglob("*") if file.is_file())
    found = {str(file.relative_to(folder)): set(PLANTED.findall(file.read_bytes())) for file in files}
    return {name: keys for name, keys in found.items() if keys}


def is_private(file):
    return stat.S_IMODE(file.stat().st_mode) == 0o600


def test_no_route_of_the_command_leaves_a_key_outside_config_yaml(planted, tmp_path, monkeypatch):
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "wandb"))
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    (tmp_path / "wandb").mkdir()
    function = planted["reward"]["function"]
    planted["reward"]["kwargs"] = {"password": "Zqfile81", "url": "https://ann:Zquserinfo81@host/?token=Zqquery81"}
    planted["reward"]["terms"] = {"more": {"function": function, "kwargs": {"headers": {"X-Api-Key": "Zqterm81"}}}}
    planted["agent"] = {"max_turns": 2, "tools": [{"use": "scorer.py:t", "config": {"token": "Zqtool81"}}]}
    planted["data"] |= {"chat_template_args": {"hf_token": "Zqtemplate81"}, "max_prompt_tokens": 500}
    (tmp_path / "recipe.yaml").write_text(json.dumps(planted))
    overrides = ["reward.kwargs={api_key: Zqoverride81, word: ${env:PLAIN_NAME}}", "run.wandb.project=sums"]

    status, stdout, stderr = commands.run(tmp_path, "train", "recipe.yaml", *overrides)
    assert status == 0 and "Weights & Biases: offline" in stdout, stderr
    assert not PLANTED.search((stdout + stderr).encode())
    spelt = {f"Zq{route}81".encode() for route in ("file", "userinfo", "query", "term", "override")}
    assert keys_in(tmp_path)["received"] == spelt | {b"Zqreference81", b"Zqenvironment81"}
    assert keys_in(tmp_path / "run") == {"config.yaml": spelt | {b"Zqtool81", b"Zqtemplate81"}}
    assert is_private(tmp_path / "run/config.yaml") and not keys_in(tmp_path / "wandb")
    samples = (tmp_path / "run/samples/train_1.jsonl").read_text()
    assert "'api_key': '***'" in samples and "'word': '${env:PLAIN_NAME}'" in samples

    write_report(tmp_path / "run")  # in a process that has not loaded the recipe
    assert (
        keys_in(tmp_path / "run").keys() == {"config.yaml"} and "api_key" in (tmp_path / "run/report.html").read_text()
    )


@pytest.mark.full
def test_a_run_from_python_hides_keys_and_a_new_key_is_no_change_even_for_an_old_manifest(planted, tmp_path):
    def train(*overrides):
        megarl.train(planted, *overrides, progress=(notices := Notices()))
        assert not PLANTED.search("\n".join(notices).encode())
        return [notice for notice in notices if "alters the experiment" in notice]

    planted["reward"]["kwargs"] = {"api_key": "Zqfirst81", "word": "${env:PLAIN_NAME}", "level": 1}
    train()
    assert keys_in(tmp_path / "run") == {"config.yaml": {b"Zqfirst81"}}

    def as_an_earlier_release_left_it(step):
        manifest = read_manifest(folder := tmp_path / f"run/checkpoints/step_{step}")
        manifest.experiment.recipe["reward"]["kwargs"] |= {"api_key": "Zqold81", "word": "Zqolder81"}
        (folder / "manifest.json").unlink()
        write_manifest(folder, manifest)
        (tmp_path / "run/config.yaml").chmod(0o644)

    as_an_earlier_release_left_it(1)
    assert train("run.steps=2", "reward.kwargs.api_key=Zqsecond81") == []
    as_an_earlier_release_left_it(2)
    (warning,) = train("run.steps=3", "run.keep_checkpoints=1", "reward.kwargs.level=2")
    assert '"level": 1' in warning and '"level": 2' in warning
    configs = ["config.yaml", "earlier/1/config.yaml", "earlier/3/config.yaml"]
    found = {name for name in keys_in(tmp_path / "run") if not name.startswith("checkpoints/step_2")}
    assert found >= set(configs) and all(name.endswith("config.yaml") for name in found)
    assert all(is_private(tmp_path / "run" / name) for name in found)

    with pytest.raises((megarl.InputError, megarl.RunError), match="refused") as failure:
        train(f"run.dir={tmp_path}/broken", "reward.kwargs.broken=true")
    assert not PLANTED.search("".join(traceback.format_exception(failure.value)).encode())


@pytest.mark.full
@pytest.mark.parametrize(
    "words",
    [
        ["preview", "--answer=1", "--json", "recipe.yaml", "reward.kwargs={api_key: Zqpreview81, broken: true}"],
        ["plan", "recipe.yaml", "model.path=${env:PLAIN_NAME}/a/b"],
        ["doctor", "recipe.yaml", "rollout.engine_args=[{api_key: Zqdoctor81}]"],
        ["train", "reward.kwargs={api_key: Zqmisplaced81}"],
        ["verl", "+actor_rollout_ref.rollout.engine_kwargs.sglang={api_key:Zqverl81"],
    ],
    ids=lambda words: words[0],
)
def test_other_commands_show_a_mask_where_they_would_show_a_key(planted, tmp_path, words):
    (tmp_path / "recipe.yaml").write_text(json.dumps(planted))
    output = "".join(commands.run(tmp_path, *words)[1:])
    assert not PLANTED.search(output.encode()) and ("***" in output or "${env:PLAIN_NAME}" in output)
