"""Functions and rows that are given from Python."""

import datetime
import os
import random
import subprocess
import sys
import threading
from pathlib import Path

import datasets
import nbclient
import nbformat
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import megarl
from megarl.api.fingerprints import fingerprint
from megarl.api.objects import PythonObjects, with_rows_set_apart
from megarl.config.loading import load_recipe
from megarl.config.plugins import definition_of, load_function
from megarl.data.files.columns import Columns
from megarl.data.rows import rows_of
from megarl.errors import InputError

import commands
from rigs import Notices, read_jsonl

EXAMPLES = Path(__file__).parents[2] / "examples"
ROWS = [
    {"prompt": [{"role": "user", "content": f"{i} + {i}"}], "answer": str(2 * i), "tags": ["a", "b"][: i % 3]}
    for i in range(6)
]


def stored(folder, recipe=None, **keywords):
    tree = {"model": {"path": "m"}, "data": {"train": "x"}, "run": {"dir": folder}} | (recipe or {})
    objects = PythonObjects(keywords)
    with objects.removed_if_refused():
        return load_recipe(with_rows_set_apart(tree), amend=objects.store)


def read(sources):
    return [(row.prompt, row.ground_truth, row.extra_info) for row in rows_of(list(map(Path, sources)), Columns())]


@pytest.mark.parametrize(
    "form",
    [
        list,
        iter,
        pa.Table.from_pylist,
        pd.DataFrame,
        lambda rows: pa.Table.from_pylist(rows).to_pandas(),  # whose lists are NumPy's arrays
        lambda rows: pd.DataFrame(rows).set_index("answer"),
        lambda rows: datasets.Dataset.from_list(rows[::-1] * 2).select(range(5, -1, -1)),
        lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
        lambda rows: datasets.Dataset.from_dict({"n": range(6)}).with_transform(
            lambda batch: {name: [rows[n][name] for n in batch["n"]] for name in rows[0]}
        ),
        lambda rows: [rows[:2], pa.Table.from_pylist(rows[2:])],
    ],
)
def test_every_form_of_table_gives_the_same_rows(form, tmp_path):
    expected = [(row["prompt"], row["answer"], {"tags": row["tags"]}) for row in ROWS]
    assert read(stored(tmp_path, train=form(ROWS)).data.train) == expected
    assert read(stored(tmp_path, {"data": {"train": form(ROWS)}}).data.train) == expected


def test_rows_do_not_count_towards_a_recipes_size_and_keep_their_values(tmp_path):
    row = {"prompt": "p" * 1000, "answer": np.int64(3), "day": datetime.date(2026, 1, 2), "gap": None}
    rows = read(stored(tmp_path, {"data": {"train": [row] * 30_000}}).data.train)
    assert len(rows) == 30_000 and rows[0][1:] == (3, {"day": "2026-01-02", "gap": None})
    frame = pd.DataFrame({"prompt": ["a", "b", "c"], "answer": [1, "two", np.nan]})
    assert [truth for _, truth, _ in read(stored(tmp_path, train=frame).data.train)] == [1, "two", None]


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"train": []}, "train has no rows"),
        ({"train": [ROWS[0], 5]}, r"train\[1\]: a row must be a dict"),
        ({"train": {"prompt": ["a"]}}, "For a dict of columns, use pyarrow.table"),
        ({"val": [{"prompt": "a", "check": len}]}, r"val\[0\]: a builtin_function_or_method cannot be in a row"),
        ({"train": [{"prompt": "a", "board": {1: 2}}]}, "keys of a dict must be text, and one is 1"),
        ({"train": datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS))}, r"give one, as in data\['train'\]"),
        ({"reward": lambda completion, lock=threading.Lock(): 0}, "reward.function: lambda refers to .*lock"),  # noqa: B008
        ({"train": ROWS, "reward": 5.5, "tools": [len]}, "max_turns=1"),
    ],
)
def test_an_object_that_cannot_be_used_is_refused_and_leaves_no_file(keywords, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        stored(tmp_path / "runs/one", **keywords)
    assert list(tmp_path.iterdir()) == []


def test_functions_keep_their_names_and_what_they_share_in_a_private_file(tmp_path):
    notes = []

    def write(text: str):
        notes.append(text)

    recipe = stored(tmp_path, {"agent": {"max_turns": 2}}, tools=[write, "calculator", {"use": lambda: notes}])
    first, built_in, second = (entry.use for entry in recipe.agent.tools)
    load_function("", first)("seen")
    assert (first.rpartition(":")[2], built_in, load_function("", second)(), notes) == (
        "write",
        "calculator",
        ["seen"],
        [],
    )
    assert os.stat(first.rpartition(":")[0]).st_mode & 0o777 == 0o600
    several = stored(
        tmp_path, reward=[lambda completion: 1, lambda completion: 2, "trl.rewards:accuracy_reward"]
    ).reward
    assert list(several.terms) == ["lambda", "lambda_2", "accuracy_reward"] and not several.uses_built_in


SCRIPT = """
import dataclasses, enum, functools, re, typing
import numpy as np, pydantic
import helpers
from random import choice
helpers.BONUS = 1
from megarl.api.fingerprints import fingerprint

WORDS, PATTERN, TABLE = {"red", "green", "blue"}, re.compile("a+"), np.arange(3)

class Side(enum.Enum):
    LEFT = 1

class Verdict(pydantic.BaseModel):
    good: bool = True

@dataclasses.dataclass
class Weights:
    hit: float = 1.5
    kinds: list[str] = dataclasses.field(default_factory=list)

    @property
    def double(self):
        return 2 * self.hit

@functools.cache
def depth(n):
    return n and depth(n - 1) + 7

def make(limit):
    def reward(completion: typing.Literal["x"], weights=Weights()):
        import lazy
        return choice, [w in WORDS for w in {"a", "b"}], PATTERN, TABLE, depth(limit), helpers.f(), Side.LEFT, Verdict()
    return functools.partial(reward, weights=Weights(hit=4.0))

print(fingerprint(make(10)))
"""


@pytest.mark.slow
def test_a_fingerprint_changes_with_all_that_a_function_refers_to_and_with_nothing_else(tmp_path):
    def digest(script, number, **files):
        (folder := tmp_path / str(number)).mkdir()
        for name, text in ({"helpers": "import inner\ndef f(): return 1", "inner": "", "lazy": ""} | files).items():
            (folder / f"{name}.py").write_text(text)
        (folder / f"script{number}.py").write_text(script)
        variables = os.environ | {"PYTHONHASHSEED": str(number)}
        return subprocess.check_output([sys.executable, f"script{number}.py"], cwd=folder, env=variables)

    assert digest(SCRIPT, 0) == digest("# moved\nUNUSED = 1\n" + SCRIPT.replace("def make", "\n\ndef make"), 1)
    edits = [("red", "pink"), ("a+", "b+"), ("arange(3)", "arange(4)"), ("2 *", "3 *"), ("+ 7", "+ 8"), ("(10)", "(9)")]
    edits += [("4.0", "5.0"), ("LEFT = 1", "LEFT = 2"), ("= True", "= False"), ("BONUS = 1", "BONUS = 2")]
    modules = ("helpers", "inner", "lazy")
    changed = [digest(SCRIPT.replace(*edit), number) for number, edit in enumerate(edits, 2)]
    changed += [digest(SCRIPT, number, **{name: "def f(): return 2"}) for number, name in enumerate(modules, 30)]
    assert len({digest(SCRIPT, 20), *changed}) == len(edits) + len(modules) + 1


COPIED = """
import functools, pickle, random, subprocess, sys, warnings
from random import choice
import helper, locked
from megarl.api.pickling import pickle_of

helper.BONUS = 100

@functools.cache
def depth(n):
    return n and depth(n - 1) + 1

def reward():
    random.seed(3)
    return helper.score(), locked.score(), depth(5), choice(range(1000))

load = "import pickle, sys; print(pickle.load(sys.stdin.buffer)())"
subprocess.run([sys.executable, "-c", load], input=pickle_of("reward", reward), check=True)
print(reward())
"""


def test_a_function_gives_in_another_process_what_it_gives_in_the_script(tmp_path):
    (tmp_path / "helper.py").write_text("BONUS = 0\ndef score():\n    return BONUS + 1")
    (tmp_path / "locked.py").write_text("import threading\nLOCK = threading.Lock()\ndef score():\n    return 7")
    (tmp_path / "script.py").write_text(COPIED)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines() == [f"(101, 7, 5, {random.Random(3).choice(range(1000))})"] * 2, done.stderr
    assert "locked cannot be copied" in done.stderr


def test_a_default_argument_is_part_of_a_fingerprint():
    first, same, other = ((lambda completion, limit=limit: len(completion) < limit) for limit in (5, 5, 6))
    assert fingerprint(first) == fingerprint(same) != fingerprint(other)


def test_equal_tensors_have_one_fingerprint_and_a_reward_replaces_the_recipes_settings_for_it(tmp_path):
    assert fingerprint(torch.ones(3)) == fingerprint(torch.ones(3)) != fingerprint(torch.zeros(3))
    recipe = {"reward": {"kwargs": {"strict": True}, "rule_weight": 0}}
    reward = stored(tmp_path, recipe, reward=lambda completion: 1).reward
    assert (reward.kwargs, reward.scorer_weight) == ({}, 1)


def test_a_modules_function_is_defined_by_its_file_which_is_not_run_for_that(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/__init__.py").write_text("1 / 0")
    (tmp_path / "mine/rewards.py").write_text("text")
    assert stored(tmp_path, reward="mine:f").reward.function == "mine:f"
    assert definition_of("mine.rewards:f") == b"text"


@pytest.fixture
def keys(model_folder, tmp_path):
    return {
        "model": {"path": model_folder("qwen3")},
        "data": {"max_prompt_tokens": 32},
        "rollout": {"engine": "transformers", "samples_per_prompt": 3, "max_response_tokens": 6},
        "cluster": {"device": "cpu"},
        "run": {"dir": tmp_path / "run", "steps": 1, "prompts_per_step": 2},
    }


@pytest.mark.slow
def test_a_run_trains_on_objects_notices_a_changed_function_and_can_go_on_from_its_config(keys, tmp_path):
    def rewards(bonus):
        def rank(completions):
            return np.argsort(np.argsort(completions, kind="stable"))

        return {"own": lambda completion, answer: int(answer) + bonus, "rank": {"function": rank, "weight": 100}}

    def run(steps, bonus):
        notices = Notices()
        result = megarl.train(keys, f"run.steps={steps}", train=rows, reward=rewards(bonus), progress=notices)
        assert [row["step"] for row in result.metrics] == list(range(1, steps + 1))
        return [notice for notice in notices if "a change in" in notice]

    rows = [{"prompt": f"{i} + 1", "answer": i} for i in range(4)]
    assert run(1, 0.5) == run(2, 0.5) == []
    for group in (0, 1):
        samples = [sample for sample in read_jsonl(tmp_path / "run/samples/train_1.jsonl") if sample["group"] == group]
        own = min(sample["reward"] for sample in samples)
        assert sorted(sample["reward"] - own for sample in samples) == [0, 100, 200]
        assert f"{own - 0.5:g} + 1" in samples[0]["prompt"].replace("+", " + ").replace("  ", " ")
    (notice,) = run(3, 0.25)
    assert "there is a change in reward.terms" in notice
    status, output, errors = commands.run(tmp_path, "train", "run/config.yaml", "run.steps=4")
    assert status == 0 and "step 4/4" in output and "a change in" not in output, errors


@pytest.mark.slow
def test_sft_and_evaluate_take_rows(keys):
    conversations = datasets.Dataset.from_list([{"prompt": "1 + 1", "response": "2"}] * 4)
    keys["data"] = {}
    result = megarl.sft(keys | {"rollout": {}}, "run.steps=30", "actor.optimizer.lr=1e-2", train=conversations)
    notices, val = Notices(), [{"prompt": "1 + 1", "answer": 2}]
    before = megarl.evaluate(keys, val=val, progress=notices)
    after = megarl.evaluate(keys, f"model.path={result.model}", val=val, progress=notices)
    assert [metrics["val-core/default/reward/mean@1"] for metrics in (before, after)] == [0, 1]
    assert "also in data.train" not in str(notices)


@pytest.mark.slow
def test_a_notebook_trains_and_shows_live_progress(tmp_path):
    """The example as it is, with the real model."""
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", as_version=4)
    client, updates = nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}), []
    process_message = client.process_message

    def recording(message, *rest):
        if message["msg_type"] == "update_display_data":
            updates.append(message["content"]["data"]["text/plain"])
        return process_message(message, *rest)

    client.process_message = recording
    client.km = client.create_kernel_manager()
    client.km.transport, client.km.ip = "ipc", str(tmp_path / "kernel")
    client.execute(cleanup_kc=True)
    training, _, evaluation = [cell.outputs for cell in notebook.cells if cell.cell_type == "code"][2:]
    assert {update.partition(":")[0] for update in updates} >= {f"step {step} of 4" for step in range(5)}
    assert training[0].data["text/plain"] == "step 4 of 4: done" and "<polyline" in training[0].data["text/html"]
    assert "step 4/4  reward" in "".join(output.get("text", "") for output in training)
    assert "val-core/default/reward/mean@1" in evaluation[-1].data["text/plain"]
    commands.assert_nothing_is_left(tmp_path)
