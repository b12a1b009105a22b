"""Whole runs on environments: a class of the user's, an OpenEnv server, verifiers, and agents in a container."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import megarl
from megarl.errors import InputError

import chats
from hosts import require, two_hosts
from rigs import Notices, column, read_jsonl

pytestmark = pytest.mark.slow

GUESS = Path(__file__).parents[2] / "examples/guess.py"
# Whole tokens, so that a very small model has little to learn but the game.
WORDS = ["Guess my number: 1, 2 or 3.", "assistant\n", "user\n", "system\nBe useful."]
WORDS += [f"Off by {gap:+}." for gap in (-2, -1, 1, 2)]
GAP = "training/rollout_log_probs_diff_max"
# One task set with a tool server of its own, in the form that `vf-init` lays out.
TASKSET = """
import verifiers.v1 as vf
from letters.tool import Speller

class Data(vf.TaskData):
    letter: str

class Task(vf.Task[Data]):
    @vf.reward(weight=2.0)
    async def length(self, trace: vf.Trace) -> float:
        if self.data.letter == "!":
            raise RuntimeError("my own bug")
        return sum(map(ord, trace.last_reply)) % 7

class Config(vf.TasksetConfig):
    letters: str = "abcdef"

class Letters(vf.Taskset[Task, Config]):
    def load(self):
        return [Task(Data(prompt=f"Say {letter}", letter=letter), self.config.task) for letter in self.config.letters]

    @classmethod
    def toolsets(cls, config):
        return [Speller(vf.SharedToolsetConfig())]

__all__ = ["Letters"]
"""
TOOL = """
import verifiers.v1 as vf

class Speller(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "word"

    @vf.tool
    def spell(self, text: str) -> str:
        "Spell a word."
        return "-".join(text)

if __name__ == "__main__":
    Speller.run()
"""
# It streams one turn, and says in how many pieces that came.
STREAMING = """
import anthropic

async def loop(chat):
    async with chat.endpoint() as (url, key), anthropic.AsyncAnthropic(base_url=url[:-3], api_key=key) as client:
        async with client.messages.stream(model="m", max_tokens=300, messages=chat.messages) as stream:
            pieces = [text async for text in stream.text_stream]
    assert "".join(pieces) == chat.histories[-1].messages[-1]["content"]
    chat.metrics["pieces"] = len(pieces)
    chat.reward(len(pieces[0]))
"""
# It asks from the other host, as from a container.
FROM_AFAR = """
import os, subprocess, sys
ask = "import anthropic; anthropic.Anthropic().messages.create(model='m', max_tokens=4, messages=[MESSAGE])"
ask = ask.replace("MESSAGE", repr({"role": "user", "content": "hello"}))
sys.exit(subprocess.run(["nsenter", f"--target={sys.argv[1]}", "--net", sys.executable, "-c", ask]).returncode)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat_model")
    tokenizer = chats.save_tokenizer("qwen2.5", folder, WORDS)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes["initializer_range"] = 0.15
    config = transformers.AutoConfig.for_model("llama", vocab_size=len(tokenizer), eos_token_id=0, **sizes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.fixture
def keys(model, tmp_path):
    return {
        "model": {"path": str(model)},
        "data": {"max_prompt_tokens": 256},
        "rollout": {"engine": "transformers", "samples_per_prompt": 2, "max_response_tokens": 200},
        "cluster": {"device": "cpu"},
        "run": {"dir": str(tmp_path / "run"), "steps": 2, "prompts_per_step": 2, "save_every": 0, "eval_every": 0},
    }


@pytest.fixture(scope="module")
def hosts():
    with two_hosts() as hosts:
        yield hosts


def train_offline(folder, keys, *overrides, first="", variables=None):
    """Run `megarl train` in a network namespace that has only loopback, after the shell command `first`."""
    require("unshare", "ip")
    (folder / "recipe.json").write_text(json.dumps(keys))
    script = f'ip link set lo up && test "$(ip -o link | grep -c "state UP")" = 0 && {{ {first}\n"$@"; }}'
    isolated = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c", script, "sh"]
    command = [*isolated, sys.executable, "-m", "megarl", "train", "recipe.json", *overrides]
    done = subprocess.run(command, cwd=folder, env=os.environ | (variables or {}), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_tiny_model_learns_a_game_with_hidden_state_from_no_data_file(keys, figure):
    """Without reading the hint, two guesses find one of three numbers at most two times in three."""
    keys["rollout"] |= {"samples_per_prompt": 8, "max_response_tokens": 24}
    result = megarl.train(
        keys,
        "agent.max_turn_tokens=1",
        "actor.optimizer.lr=2e-3",
        "algorithm.entropy_coef=0.08",
        "run={steps: 60, prompts_per_step: 12}",
        env=f"{GUESS}:Guess",
        val="seeds://60",
        progress=Notices(),
    )
    before, after = column(result.folder, "val-core/default/reward/mean@1")
    figure("games won before, in %", round(100 * before))
    figure("games won after, in %", round(100 * after))
    assert before < 0.2 and after > 0.9


def test_openenvs_own_echo_server_takes_training_steps_offline(keys, tmp_path):
    """The server is the one that `openenv init` lays out. It admits one session at a time."""
    template = Path(shutil.which("openenv", path=Path(sys.executable).parent))
    server = f"{template} init echo >init.log && cd echo && {{ {sys.executable} -m uvicorn server.app:app --port 8000"
    wait = (
        f"until {sys.executable} -c 'import socket; socket.create_connection((\"127.0.0.1\", 8000))'; do sleep 1; done"
    )
    keys["agent"] = {"env": "openenv", "max_turns": 2, "max_turn_tokens": 8}
    keys["agent"]["env_args"] = {"url": "http://127.0.0.1:8000", "observation": "echoed_message"}
    first = f"{server} >../server.log 2>&1 & }} && cd .. && {wait} 2>/dev/null"
    train_offline(tmp_path, keys, first=first, variables={"GRADIO_ANALYTICS_ENABLED": "False"})

    samples = read_jsonl(tmp_path / "run/samples/train_2.jsonl")
    assert len(samples) == 4 and column(tmp_path / "run", "reward/failed") == [0, 0]
    for sample in samples:
        opening, *turns = (message["content"] for message in sample["messages"])
        assert opening == "Echo environment ready!" and turns[::2] == turns[1::2]
        assert sample["reward"] == pytest.approx(0.1 * len("".join(turns[::2])))
    assert max(column(tmp_path / "run", GAP)) < 1e-4 and min(column(tmp_path / "run", "actor/grad_norm")) > 0


@pytest.fixture
def verifiers(keys, tmp_path, monkeypatch):
    if not os.environ.get("MEGARL_VERIFIERS_PYTHON"):
        give_up = pytest.fail if os.environ.get("MEGARL_NO_SKIP") else pytest.skip
        give_up("set MEGARL_VERIFIERS_PYTHON to an interpreter that has verifiers")
    (tmp_path / "letters").mkdir()
    (tmp_path / "letters/__init__.py").write_text(TASKSET)
    (tmp_path / "letters/tool.py").write_text(TOOL)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    keys["agent"] = {"verifiers": {"python": os.environ["MEGARL_VERIFIERS_PYTHON"]}, "max_turn_tokens": 6}
    return keys


def test_a_verifiers_environment_takes_training_steps_offline(verifiers, tmp_path):
    verifiers["data"] |= {"train": "verifiers://letters?letters=abc!&size=4", "val": "verifiers://letters?start=5"}
    output = train_offline(tmp_path, verifiers, "data.shuffle=false")
    assert "Scoring failed for 2 of 4 answers" in output and "my own bug" in output
    for sample in read_jsonl(tmp_path / "run/samples/train_1.jsonl"):
        assert sample["reward"] == 2 * (sum(map(ord, sample["messages"][-1]["content"])) % 7)
    (first, *_), (validated,) = (read_jsonl(tmp_path / f"run/samples/{name}.jsonl") for name in ("train_1", "val_2"))
    assert "<tools>word_spell;" in first["prompt"] and "Say a" in first["prompt"] and "Say f" in validated["prompt"]
    assert column(tmp_path / "run", GAP)[0] < 1e-4 and column(tmp_path / "run", "actor/grad_norm")[0] > 0


@pytest.mark.parametrize(
    ("source", "env", "cause"),
    [
        pytest.param("letters?start=9", {}, "it has only 6 tasks", marks=pytest.mark.full),
        ("letters", {"agent": {"harness": {"id": "bash"}}}, "runs the model's code, here with your rights"),
        ("letters", {"id": "user-sim"}, "exactly one of its roles"),
        ("letters", {"taskset": {"task": {"judges": [{"id": "reference"}]}}}, "would call Prime Intellect's service"),
        pytest.param("leters", {}, "leters", marks=pytest.mark.full),
    ],
)
def test_a_verifiers_environment_that_cannot_be_trained_safely_is_refused(verifiers, source, env, cause):
    verifiers["agent"]["verifiers"]["env"] = env
    with pytest.raises(InputError, match=cause):
        megarl.train(verifiers, train=f"verifiers://{source}")


def test_an_interpreter_without_verifiers_is_named_with_the_command_that_installs_it(keys):
    with pytest.raises(InputError, match=f"{sys.executable} -m pip install 'verifiers"):
        megarl.train(keys, f"agent.verifiers.python={sys.executable}", train="verifiers://letters")


@pytest.mark.parametrize(
    "engine",
    [
        "transformers",
        pytest.param("sglang", marks=[pytest.mark.sglang, pytest.mark.full]),
        pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.full]),
    ],
)
def test_a_turn_is_streamed_while_a_real_engine_samples_it(keys, tmp_path, engine, on_the_shared_ray, figure):
    (tmp_path / "streaming.py").write_text(STREAMING)
    rollout = f"rollout={{engine: {engine}, ignore_eos: true, max_response_tokens: 300}}"
    loop, rows = f"agent.loop={tmp_path}/streaming.py:loop", [{"prompt": "Talk."}]
    megarl.train(keys, rollout, loop, "reward.rule_weight=0", "run.steps=1", train=rows, progress=Notices())
    assert column(tmp_path / "run", "reward/failed") == [0] and column(tmp_path / "run", GAP)[0] < 1e-4
    assert column(tmp_path / "run", "agent/pieces/mean")[0] > 1


def test_a_program_on_another_host_reaches_the_endpoint_only_if_a_key_opens_it(keys, hosts, tmp_path):
    (tmp_path / "afar.py").write_text(FROM_AFAR)
    (tmp_path / "rows.csv").write_text("prompt,answer\nhello,1\n")
    keys["agent"] = {"command": ["python", "afar.py", hosts.pid_of(1)], "client": "anthropic"}
    keys["run"] |= {"steps": 1, "prompts_per_step": 1}
    (tmp_path / "recipe.json").write_text(json.dumps(keys))
    train = [sys.executable, "-m", "megarl", "train", "recipe.json", "data.train=rows.csv"]
    closed = hosts.run(0, *train, f"agent.endpoint_host={hosts.addresses[0]}", cwd=tmp_path, status=1)
    assert "APIConnectionError" in closed
    hosts.run(0, *train, f"agent.endpoint_address={hosts.addresses[0]}", cwd=tmp_path)
    assert column(tmp_path / "run", "reward/failed") == [0]
