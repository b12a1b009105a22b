"""Which values are secrets, `${env:NAME}`, and the messages and commands that must not show one."""

import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from megarl.cli.verl import print_recipe
from megarl.config import secrets, yaml_text
from megarl.config.credentials import is_credential
from megarl.config.loading import load_recipe
from megarl.errors import InputError

KEY = "sk-Zq81plantedX"
BASE = {
    "model": {"path": "Qwen/Qwen2.5-7B-Instruct"},
    "data": {"train": "rows.jsonl"},
    "reward": {"function": "f.py:f"},
}


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(secrets, "_masks", {})


def test_names_of_credentials_are_told_from_names_of_settings():
    credentials = """api_key apiKey OPENAI_API_KEY X-Api-Key API_KEY_2 token hf_token GITHUB_TOKEN password DB_PASS
        passwd client_secret AWS_SECRET_ACCESS_KEY Authorization auth credentials Cookie private_key judge_key key
        api_key_env"""
    settings = """max_tokens eos_token stop_token pad_token_id tokenizer api_key_env password_file prompt_key answer_key
        reward_fn_key token_budget monkeys keyword author passes_per_step secretary max_total_tokens"""
    assert [name for name in credentials.split() if not is_credential(name, KEY)] == []
    assert [name for name in settings.split() if is_credential(name, "SOME_NAME_1")] == []
    assert not is_credential("judge_key", "final_answer") and not is_credential("think_token", "<|think_start|>")
    assert not is_credential("use_auth_token", True)


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ({"password": "pw"}, {"password": "***"}),
        ({"password": 1234}, {"password": "***"}),
        ({"auth": ["ann", KEY]}, {"auth": ["***", "***"]}),
        ({"headers": {"Authorization": f"Bearer {KEY}"}}, {"headers": {"Authorization": "***"}}),
        ("postgres://ann:p%40ss@db:5432/x", "postgres://ann:***@db:5432/x"),
        (f"https://{KEY}@host/repo.git", "https://***@host/repo.git"),
        (f"https://host/mcp?q=1&access_token={KEY}&n=2", "https://host/mcp?q=1&access_token=***&n=2"),
        ("https://host/v1?key=abcdefghij", "https://host/v1?key=***"),
        (["run", "--api-key", KEY, "--max-tokens", "5"], ["run", "--api-key", "***", "--max-tokens", "5"]),
        (["-H", f"Authorization: Bearer {KEY}"], ["-H", "Authorization: Bearer ***"]),
        (f"HF_TOKEN={KEY} python a.py --password 'two words'", "HF_TOKEN=*** python a.py --password '***'"),
        (f'{{"user": "ann", "api_key": "{KEY}"}}', '{"user": "ann", "api_key": "***"}'),
        ({"prod": KEY, "keys": {"a": "hf_" + "aB" * 17}}, {"prod": "***", "keys": {"a": "***"}}),
        ({"auth_header": "Abc123defGH"}, {"auth_header": "***"}),
        ([["Authorization", "Basic YW5u"], ["Accept", "json"]], [["Authorization", "***"], ["Accept", "json"]]),
        ({"secret_word": "apple", "secret_number": 1000, "folder": "sk-learn-experiments"}, None),
        ("hf://openai/gsm8k@main/train*", None),
        ("Guess the secret: it is a word. {answer}", None),
        ({"max_tokens": 5, "eos_token": "<|im_end|>", "api_key": None}, None),
        ({"tool_schema": {"properties": {"password": {"type": "string"}}}}, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_credential_is_masked_and_the_rest_is_kept(value, shown):
    recipe = load_recipe(BASE | {"rollout": {"engine_args": {"x": value}}})
    assert recipe.rollout.engine_args["x"] == recipe.as_written()["rollout"]["engine_args"]["x"] == value
    assert recipe.without_secrets()["rollout"]["engine_args"]["x"] == (shown or value)


def test_a_secret_is_hidden_in_any_later_text_also_where_it_is_escaped():
    load_recipe(BASE, ['reward.kwargs={password: "a\\\\b/c d+ef", token: "Bearer tok3n-xyz", pin_secret: 4711}'])
    assert secrets.hide(r"'a\\b/c d+ef' a%5Cb%2Fc%20d%2Bef tok3n-xyz 4711 147112") == "'***' *** *** *** 147112"


def test_a_variable_that_holds_an_ordinary_word_renames_no_key_or_metric(monkeypatch):
    monkeypatch.setenv("PART", "actor")
    recipe = load_recipe(BASE, ["run.dir=runs/${env:PART}"])
    assert recipe.without_secrets().keys() == recipe.model_dump().keys()
    assert secrets.hide_in_name("actor/grad_norm") == "actor/grad_norm"


@pytest.mark.parametrize(
    "kwargs", [{"headers": [["Authorization", "${env:K}"], ["Accept", "json"]]}, {"url": "https://${env:K}@host"}]
)
def test_a_reference_is_written_back_in_its_own_place_alone(monkeypatch, kwargs):
    monkeypatch.setenv("K", KEY)
    recipe = load_recipe(BASE | {"reward": {"function": "f.py:f", "kwargs": kwargs | {"shards": {1: "${env:K}"}}}})
    written = kwargs | {"shards": {"1": "${env:K}"}}
    assert recipe.as_written()["reward"]["kwargs"] == written and not secrets.literal_credentials(recipe.as_written())


def test_a_variable_reaches_the_recipe_and_stays_a_reference_in_its_file(tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/rows.jsonl").touch()
    monkeypatch.chdir(tmp_path)
    for name, value in {"K": KEY, "STEPS": "7", "DATA": "mine", "TOOL": "calculator"}.items():
        monkeypatch.setenv(name, value)
    recipe = load_recipe(
        BASE,
        [
            "reward.kwargs={word: ${env:K}, both: [a-${env:K}, '${env:STEPS}']}",
            *(
                "run.steps=${env:STEPS}",
                "data.train=${env:DATA}/rows.jsonl",
                "agent={tools: ${env:TOOL}, max_turns: 2}",
            ),
            *("algorithm.name=ppo", "actor.megatron_args.x=${env:K}"),
        ],
    )
    assert recipe.reward.kwargs == {"word": KEY, "both": [f"a-{KEY}", "7"]} and recipe.run.steps == 7
    assert recipe.data.train == [str(tmp_path / "mine/rows.jsonl")] and recipe.critic.megatron_args == {"x": KEY}
    text = yaml_text.dump(recipe.as_written())
    assert KEY not in text and "calculator" not in text and "steps: ${env:STEPS}" in text
    assert f"{tmp_path}/${{env:DATA}}/rows.jsonl" in text and not secrets.literal_credentials(recipe.as_written())
    (tmp_path / "config.yaml").write_text(text)
    assert load_recipe("config.yaml").as_written() == recipe.as_written()
    assert load_recipe("config.yaml").model_dump() == recipe.model_dump()
    assert recipe.without_secrets()["run"]["steps"] == 7 and KEY not in str(recipe.without_secrets())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (f"reward.kwargs={{api_key: {KEY}", "cannot read the value in `reward.kwargs={api_key: ***`"),
        (f"reward.kwargs.password=[{KEY}", "cannot read the value in `reward.kwargs.password=***`"),
        (f"reward.kwargs.password=!{KEY}", "quote"),
        (f"reward.kwargs=[{{api_key: {KEY}}}]", "must be a valid dictionary"),
        (f"reward={{api_key:{KEY}}}", "unknown key reward.api_key:***"),
        (f"agent.tools={{mcp: server --token {KEY}}}", "a command as a list"),
        (f"reward.judge=https://ann:{KEY}@host/v1", "is a section of keys"),
        (f"--api-key {KEY}", "is not an override"),
        ("run.steps=${env:WORD}", "run.steps='${env:WORD}': must be a valid integer"),
        ("algorithm.name=${env:WORD}", "there is no preset `${env:WORD}`"),
        (
            "reward.kwargs.a=${env:NOT_SET_ANYWHERE}",
            "reward.kwargs.a refers to ${env:NOT_SET_ANYWHERE}, which is not set",
        ),
        ("reward.kwargs.a=${env:WORD,default}", "not of the form ${env:NAME}"),
    ],
    ids=range(12),
)
def test_a_refusal_does_not_repeat_a_secret(monkeypatch, override, message):
    if "WORD" in override:
        monkeypatch.setenv("WORD", KEY)
    with pytest.raises(InputError) as refusal:
        load_recipe(BASE, [override])
    assert message in str(refusal.value) and KEY not in "".join(traceback.format_exception(refusal.value))


def test_verl_prints_a_recipe_that_takes_its_secrets_from_the_environment(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("JUDGE_TOKEN", "from-the-environment")
    monkeypatch.setenv("OTHER", "also-from-there")
    monkeypatch.setenv("STEPS", "3")
    kwargs = "+custom_reward_function.reward_kwargs"
    words = ["actor_rollout_ref.model.path=a/b", "data.train_files=rows.jsonl", "custom_reward_function.path=f.py"]
    words += [
        "algorithm.adv_estimator=grpo",
        "actor_rollout_ref.rollout.n=4",
        "trainer.total_training_steps=${env:STEPS}",
    ]
    print_recipe(
        [*words, f"{kwargs}.api_key={KEY}", f"{kwargs}.a=${{oc.env:JUDGE_TOKEN}}", f"{kwargs}.b=${{env:OTHER}}"]
    )
    printed = capsys.readouterr().out
    assert KEY not in printed and "from-the" not in printed and "Export REWARD_KWARGS_API_KEY" in printed
    monkeypatch.setenv("REWARD_KWARGS_API_KEY", KEY)
    (tmp_path / "recipe.yaml").write_text(printed)
    kwargs = load_recipe(str(tmp_path / "recipe.yaml"), command="plan").reward.kwargs
    assert kwargs == {"api_key": KEY, "a": "from-the-environment", "b": "also-from-there"}


@pytest.mark.slow
def test_a_slurm_job_gets_an_override_with_a_secret_through_its_environment(tmp_path, monkeypatch):
    from megarl.cli.slurm import _from_environment

    (tmp_path / "sbatch").write_text('#!/bin/sh\necho "$@"; printf %s "$MEGARL_OVERRIDE_2" > variable\n')
    (tmp_path / "sbatch").chmod(0o755)
    override = f"reward.kwargs={{api_key: {KEY}}}"
    script = Path(__file__).parents[2] / "launch/slurm_submit.sh"
    done = subprocess.run(
        [script, "--force", "--", "quickstart", "reward.function=f.py:f", override, "reward.kwargs.n=1"],
        env=os.environ | {"MEGARL_PYTHON": sys.executable, "PATH": f"{tmp_path}:{os.environ['PATH']}"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.stdout.endswith("reward.function=f.py:f MEGARL_OVERRIDE_2 reward.kwargs.n=1\n"), done.stderr
    assert "--nodes=1 " in done.stdout and KEY not in done.stdout + done.stderr
    monkeypatch.setenv("MEGARL_OVERRIDE_2", (tmp_path / "variable").read_text())
    assert _from_environment("MEGARL_OVERRIDE_2") == override
