"""Data files as people really have them."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megarl.config.loading import load_recipe
from megarl.data.conversations import read_conversations
from megarl.data.files.columns import Columns
from megarl.errors import InputError
from megarl.rewards.scorers import score

from rows import read_rows

PAIRS = [("What is 4 + 9?", "13"), ('Halve 7; say "é",\nthen\tstop', "3.5"), ("12", "-2")]
RECORDS = [{"prompt": prompt, "answer": answer} for prompt, answer in PAIRS]
NUMBERS = [
    {"prompt": PAIRS[0][0], "answer": 13.0},
    {"prompt": PAIRS[1][0], "answer": 3.5},
    {"prompt": 12, "answer": -2},
]
MESSAGES = [{"role": "system", "content": "It's brief."}, {"role": "user", "content": "1 + 1"}]


def table(header=("prompt", "answer"), rows=PAIRS, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


def jsonl(records=RECORDS):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def parquet(columns):
    pq.write_table(pa.table(columns), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


def save(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return file


def pairs(source, *args):
    return [(row.prompt, str(row.ground_truth)) for row in read_rows([source], *args)]


COLUMNS = dict(zip(["Question ", "SOLUTION"], zip(*PAIRS, strict=True), strict=True))
FORMS = {
    "plain.csv": table(),
    "plain.tsv": table(delimiter="\t"),
    "plain.json": json.dumps(RECORDS),
    "other names.parquet": parquet(COLUMNS),
    "packed.parquet.gz": gzip.compress(parquet(COLUMNS)),
    "packed.csv.gz": gzip.compress(table().encode()),
    "packed.TSV.GZ": gzip.compress(table(delimiter="\t").encode()),
    "packed.json.gz": gzip.compress(json.dumps(RECORDS).encode()),
    "packed.jsonl.gz": gzip.compress(jsonl().encode("utf-8-sig")),
    "unpacked by a browser.jsonl.gz": jsonl(),
    "indented.json": json.dumps(RECORDS, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    "wrapped.json": json.dumps({"data": RECORDS}, indent=1),
    "lines.json": jsonl(),
    "numbers.jsonl": jsonl(NUMBERS),
    "problem.jsonl": jsonl({"Problem": prompt, "solution": "long", "answer": answer} for prompt, answer in PAIRS),
    "byte-order mark.csv": table().encode("utf-8-sig"),
    "unicode text.tsv": table(delimiter="\t").encode("utf-16"),
    "crlf.csv": table().replace("\n", "\r\n"),
    "blank lines.csv": "\n\n" + table(rows=[(), PAIRS[0], ("", ""), *PAIRS[1:]]) + "\n \n",
    "semicolons.csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "header.csv": table([" Question", "Final Answer "]),
    "title.csv": "Questions, with answers\nPrompt\n,\n" + table(),
    "hint for Excel.csv": "sep=;\n" + table(delimiter=";"),
    "index column.csv": table(["", "prompt", "answer", ""], [(i, *pair, "") for i, pair in enumerate(PAIRS)]),
    "all quoted.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "joined, in another order.csv": table(rows=PAIRS[:1])
    + table(["Answer", "Prompt"], [pair[::-1] for pair in PAIRS[1:]]),
    "odd types.parquet": parquet(
        {
            "prompt": [prompt.encode() for prompt, _ in PAIRS],
            "answer": pa.array([13, 3.5, -2], pa.float32()),
            "written": pa.array([1, 2, 2**62], pa.timestamp("ns")),
        }
    ),
    "joined.csv": table(rows=PAIRS[:1]) + "\ufeff" + table(rows=PAIRS[1:]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_files_rows(tmp_path, name):
    assert pairs(save(tmp_path / name, FORMS[name])) == PAIRS


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_cell_may_hold_messages_or_an_object_and_dotted_columns_nest(tmp_path, spell):
    header = ["prompt", "reward_model", "extra_info.Level"]
    (row,) = read_rows(
        [save(tmp_path / "a.csv", table(header, [(spell(MESSAGES), spell({"ground_truth": 2}), "easy")]))]
    )
    assert (row.prompt, row.ground_truth, row.extra_info) == (MESSAGES, 2, {"Level": "easy"})
    assert pairs(save(tmp_path / "b.csv", table(rows=[("[1, 2] sorted?", "yes")]))) == [("[1, 2] sorted?", "yes")]


def test_a_system_column_opens_the_prompt_and_a_row_may_spell_known_names(tmp_path):
    (row,) = read_rows(
        [save(tmp_path / "a.csv", table(["system", "query"], [[message["content"] for message in MESSAGES]]))]
    )
    assert row.prompt == MESSAGES
    rows = [*PAIRS, ("question", "answer")]
    assert pairs(save(tmp_path / "b.csv", table(["text", "answer"], rows)), Columns("text")) == rows


def test_numbers_score_as_they_were_typed(tmp_path):
    save(tmp_path / "a.parquet", parquet({"prompt": ["0.1"], "answer": pa.array([0.1], pa.float32())}))
    save(tmp_path / "b.csv", table(rows=[("1000000000000000", "1E+15")]))
    rows = read_rows([tmp_path])
    assert [score(data_source="default", solution_str=row.prompt, ground_truth=row.ground_truth) for row in rows] == [
        1,
        1,
    ]


def test_keys_name_the_columns(tmp_path):
    file = save(tmp_path / "a.csv", table(["prompt", "Task", "answer", "Gold"], [("no", p, "no", a) for p, a in PAIRS]))
    assert pairs(file, Columns("task", "gold")) == PAIRS
    (chat, *_) = read_conversations([file], Columns("task", "gold", supervised=True))
    assert tuple(message["content"] for message in chat.messages) == PAIRS[0]
    with pytest.raises(InputError, match=r"line 2: there is no column 'text', which data.prompt_column names"):
        pairs(file, Columns("text"))


def test_a_json_list_is_the_same_wherever_its_chunks_end(tmp_path):
    records = [{"prompt": 'é"' * (i * 997 % 40_000 + 1), "answer": i * 1000} for i in range(60)]
    assert pairs(save(tmp_path / "a.json", json.dumps(records))) == [(r["prompt"], str(r["answer"])) for r in records]


def test_gsm8k_as_openai_published_it_needs_no_preparation(gsm8k):
    rows = read_rows([gsm8k / "original-test-200.jsonl"])
    for shift, expected in ((0, 200), (1, 0)):
        said = [f"It is {int(row.ground_truth.rpartition('####')[2].replace(',', '')) + shift}." for row in rows]
        scores = (
            score(data_source=r.data_source, solution_str=s, ground_truth=r.ground_truth)
            for r, s in zip(rows, said, strict=True)
        )
        assert sum(scores) == expected


def test_a_worked_solution_is_scored_by_its_boxed_answer():
    truth = r"First 2 + 2 = 4, so $\boxed{8}$."
    assert [score(data_source="default", solution_str=s, ground_truth=truth) for s in ("It is 8", "It is 4")] == [1, 0]


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


LARGE = "x" * (17 << 20)
REFUSALS = {
    "no header.csv": (table(PAIRS[0]), "none of the first 20 lines is a header"),
    "twice.csv": (table(["prompt", "prompt"]), "line 1: two columns are called 'prompt'"),
    "unquoted.csv": ("title\nprompt,answer\nwell, what,1\n", "line 3: the row has 3 cell"),
    "footer.csv": (table() + "Exported today\n", "line 6: the row has 1 cell"),
    "total.csv": (table() + "Total,14.5\n", "line 6: this looks like a spreadsheet's total"),
    "two truths.csv": ("prompt,answer,ground_truth\na,1,2\n", "could each be the answer"),
    "picture.csv": ("prompt,image\na,cat.png\n", "line 2: .*the run takes none"),
    "open quote.tsv": ('prompt\tanswer\na\t1\n"b\t2\nc\t3\n', "line 3: a cell that begins with a double quote"),
    "thousands.csv": ("prompt;answer\na;1,234\n", "line 2: .* could mean 1234 or 1.234"),
    "no prompt.csv": ("prompt,answer\n,1\n", "line 2: there is no `prompt`; the row has answer$"),
    "both.csv": ("prompt,extra_info,extra_info.a\na,{},1\n", "line 2: the column 'extra_info.a' stands beside"),
    "windows.csv": (table().encode("cp1252"), "line 3: this is not UTF-8"),
    "windows.json": (json.dumps(RECORDS, ensure_ascii=False).encode("cp1252"), "line 1: this is not UTF-8"),
    "cut short.json": (json.dumps(RECORDS, indent=1)[:-30], "line 11: "),
    "no comma.json": ('[{"prompt": "a"}\n{"prompt": "b"}]', "line 2: a comma or `]` must follow"),
    "texts.json": ('["a"]', "line 1: each row must be a JSON object"),
    "more.json": ('[{"prompt": "a"}] [{"prompt": "b"}]', "must end after its list"),
    "empty.json": ("[ ]", "has no rows"),
    "only a header.csv": ("prompt\n", "has no rows"),
    "cut short.csv.gz": (gzip.compress(table().encode())[:-9], "ended before"),
    "large.jsonl": (lambda: jsonl([*RECORDS, {"prompt": LARGE}]), "line 4: the row is over the limit of 16 MiB"),
    "large.json": (lambda: json.dumps([{"prompt": LARGE}]), "line 1: the row is over"),
    "large.csv": (lambda: table(rows=[(("x" * 1023 + "\n") * (17 << 10), 1)]), "line 2: the row is over"),
    "large.parquet": (lambda: parquet({"prompt": ["a", LARGE]}), "row 1: the row is over"),
    "bomb.jsonl.gz": (lambda: gzip.compress(b" " * (20 << 20), 1) * 500, "line 1: the row is over"),
    "deep.jsonl": (jsonl([{"prompt": "a", "extra_info": nested(32)}]), "line 1: the row nests over 32 deep"),
    "deep.parquet": (parquet({"prompt": ["a"], "extra_info": [nested(32)]}), "row 0: the row nests over 32 deep"),
    "endless.json": ("[" * 100_000, "line 1: the row nests over"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_what_is_ambiguous_or_past_a_limit_is_refused_with_its_file_row_and_cause(tmp_path, name):
    content, message = REFUSALS[name]
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        pairs(save(tmp_path / name, content() if callable(content) else content))


def test_the_limit_on_nesting_is_exact(tmp_path):
    columns = {"prompt": ["a"], "extra_info": [nested(31)]}
    files = (
        save(tmp_path / "a.parquet", parquet(columns)),
        save(tmp_path / "a.jsonl", jsonl([{k: v[0] for k, v in columns.items()}])),
    )
    assert [row.extra_info for row in read_rows(files)] == [nested(31)] * 2


def lay_out(folder, *names):
    for name in names:
        save(folder / name, table(rows=[(name, 1)]))
    return folder


def names_in(source, split="train"):
    return [row.prompt for row in read_rows([source], split=split)]


def test_folders_patterns_and_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    lay_out(tmp_path / "shards", "p10.csv", "p9.csv", ".hidden.csv", "_meta.csv", "README.md", "old/p1.csv")
    assert names_in("~/shards") == names_in("~/shards/*") == ["p9.csv", "p10.csv"]
    assert names_in("~/shards/**/p1*.csv") == ["old/p1.csv", "p10.csv"]
    splits = lay_out(tmp_path / "splits [new]", "data/train-0.csv", "data/train-1.csv", "data/test-0.csv")
    assert (names_in(splits), names_in(splits, "val")) == (
        ["data/train-0.csv", "data/train-1.csv"],
        ["data/test-0.csv"],
    )
    assert names_in(lay_out(tmp_path / "sets", "TrainSet.csv", "testset.csv", "training_2.csv")) == [
        "TrainSet.csv",
        "training_2.csv",
    ]
    with pytest.raises(InputError, match="does not exist"):
        names_in("~nobody-at-all/" + "x" * 300)
    save(tmp_path / "recipe.yaml", "model: {path: a/b}\ndata: {train: shards/p*.csv}")
    assert load_recipe("~/recipe.yaml").data.train == [f"{tmp_path}/shards/p*.csv"]


@pytest.mark.parametrize(
    ("names", "inside", "message"),
    [
        (["notes.txt"], "", "holds no train file"),
        (["a.csv"], "*.jsonl", "no data file matches"),
        (["test.csv"], "", "other splits only"),
        (["gsm8k.csv", "eval.csv"], "", "named by split, and gsm8k.csv"),
        (["a.csv", "a.tsv.gz"], "", "may hold the same rows"),
        (["main/train.csv", "socratic/train.csv"], "", "has data in main, socratic; name one"),
    ],
)
def test_a_folder_that_leaves_a_doubt_is_refused(tmp_path, names, inside, message):
    with pytest.raises(InputError, match=message):
        names_in(lay_out(tmp_path, *names) / inside)


def test_a_data_set_comes_through_the_hubs_client(tmp_path, monkeypatch):
    """From its cache, since the tests reach no data set."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    save(tmp_path / "datasets--a--b/refs/main", commit := "1" * 40)
    lay_out(tmp_path / "datasets--a--b/snapshots" / commit, "main/train-0.csv", "main/test-0.csv", "other/test-0.csv")
    assert names_in("hf://a/b") == names_in("hf://datasets/a/b@main/main/tr*") == ["main/train-0.csv"]
    assert names_in("hf://a/b/main", "val") == ["main/test-0.csv"]
    for source, message in (
        ("hf://a/c", "the hub did not serve"),
        ("hf://a", "must have the form"),
        ("a/b", "hf://a/b"),
    ):
        with pytest.raises(InputError, match=message):
            names_in(source)
