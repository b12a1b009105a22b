"""Each reader returns what was written, says where a file is ambiguous, and can go on after a bad row."""

import csv
import datetime
import decimal
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megarl.data.files.readers import read_records
from megarl.data.files.sources import find_files
from megarl.errors import InputError

ROWS = [{"prompt": "a", "answer": 1}, {"prompt": "b", "answer": 2}]


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        if isinstance(content, dict):
            pq.write_table(pa.table(content), tmp_path / name)
        else:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [record for _, record in read_records(tmp_path / name, **options)]

    return read


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    "prompts",
    [
        ["Say hello", "Count to 3", "Rhyme with these; problem; solution", "Stop"],
        ["Say hello", "Count to 3", "Rhyme with these; problem; solution"],
        ["Pick one|question|answer", "Say hello"],
        ["Say hello", "Rhyme with these, problem, solution", "Sort these\tinput\toutput", "Stop"],
        ["Fill in this table:\nquestion;answer\n1;2", "Stop"],
        ["problem", "Total"],
    ],
)
def test_a_prompt_that_looks_like_a_header_is_a_row_of_a_one_column_file(read, prompts):
    assert read("a.csv", table([["prompt"], *zip(prompts)])) == [{"prompt": prompt} for prompt in prompts]


@pytest.mark.parametrize("title", ["Question\n", "Prompt,\n\n", "Problem set, week 3\nExported,today\n", "Label\n\n"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_title_may_be_the_name_of_a_column(read, title, delimiter):
    assert read("a.csv", title + f"prompt{delimiter}answer\na{delimiter}1\n") == [{"prompt": "a", "answer": "1"}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt\nSay hello\nproblem;solution\nup;down\n", "line 1 and line 3 could each be the header"),
        ("prompt\nRhyme; problem; solution\nRhyme; cat; hat\n", "line 1 and line 2 could each be the header"),
        ("prompt\na\nprompt,answer\nb,1\n", "line 1 and line 3 could each be the header"),
        ("Problem, set 3\nprompt,answer\na,1\n", "line 1 and line 2 could each be the header"),
        ("2 + 2,4\nAnother word for task,problem\n3 + 3,6\n", "line 2 could be the header, or one more row"),
        ("```csv\nprompt\na\n```\n", "inside a Markdown code fence"),
    ],
)
def test_a_header_that_may_be_a_row_is_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read("a.csv", text)


@pytest.mark.parametrize("answer", ["2,3", "1.234,5", "-0,25", "1,2,3", "007", "1E+15", "1 234,5"])
def test_an_answer_between_semicolons_arrives_as_written(read, answer):
    assert read("a.csv", f"prompt;answer\n2,5;{answer}\n") == [{"prompt": "2,5", "answer": answer}]


@pytest.mark.parametrize("row", [("Total", "Summe"), ("TOTAL", "GESAMT"), ("Grand Total", "Total général")])
def test_total_is_a_word_unless_figures_follow_it(read, row):
    assert read("a.csv", table([("prompt", "answer"), row])) == [{"prompt": row[0], "answer": row[1]}]
    for figure in ("14.5", "$1200", "=SUM(B2:B9)", ""):
        with pytest.raises(InputError, match="line 3: this looks like a spreadsheet's total"):
            read("a.csv", f"prompt,answer\na,1\n{row[0]},{figure}\n")


@pytest.mark.parametrize("code", ["    x = 1\n    return x", '\tprint("a")', "\ndef f():\n    ", "  - item"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_quoted_cell_keeps_its_white_space_and_another_is_trimmed(read, code, delimiter):
    quoted = code.replace('"', '""')
    text = f'prompt{delimiter}answer\n "{quoted}"{delimiter}  13 \n'
    assert read("a.csv", text) == [{"prompt": code, "answer": "13"}]


def test_a_column_with_no_name_or_a_repeated_one_is_kept(read):
    assert read("a.csv", ",prompt,note,note,\n0,a,x,y,z\n1,b,,,\n") == [
        {"prompt": "a", "note": "x", "note (column 4)": "y", "column 5": "z"},
        {"prompt": "b", "note": None, "note (column 4)": None},
    ]


@pytest.mark.parametrize(
    "document",
    [
        {"version": 1, "data": ROWS},
        {"data": ROWS, "version": 1, "tags": [], "authors": [{"name": "Ann"}]},
        {"meta": {"data": [1]}, "authors": [{"name": "Ann"}], "questions": ROWS},
        {"schema": {"fields": [{"name": "prompt", "type": "string"}]}, "data": ROWS},  # pandas' orient="table"
    ],
)
@pytest.mark.parametrize("indent", [None, 2])
def test_rows_are_found_inside_an_object(read, document, indent):
    assert read("a.json", json.dumps(document, indent=indent)) == ROWS


def test_an_object_around_the_rows_may_be_larger_than_a_row(read, monkeypatch):
    monkeypatch.setattr("megarl.data.files.json_events.MAX_ROW_CHARS", 1 << 18)
    rows = [{"prompt": "x" * 10_000}] * 100
    assert read("a.json", json.dumps({"version": 1, "data": rows, "count": 100})) == rows
    with pytest.raises(InputError, match="both 'train' and 'test' hold rows"):
        read("a.json", json.dumps({"train": rows, "test": ROWS}))


def test_a_row_with_a_list_of_examples_is_still_a_row(read):
    row = {"examples": ROWS, "prompt": "c"}
    assert read("a.json", json.dumps(row) * 2) == read("a.json", json.dumps([row] * 2)) == [row] * 2
    with pytest.raises(InputError, match="could be one row or many"):
        read("a.json", json.dumps(row))
    with pytest.raises(InputError, match="both 'train' and 'test' hold rows"):
        read("a.json", json.dumps({"train": ROWS, "test": ROWS}))


TEXT = st.lists(st.sampled_from(["NaN", "-Infinity", "\ud83d", "😀", "\\ud83d", "\ufeff", *'"\\\n é,]'])).map("".join)
VALUE = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(10**40) | st.floats() | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
    max_leaves=6,
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.dictionaries(TEXT, VALUE, max_size=3), max_size=3), st.sampled_from([None, 1]), st.integers(1, 40))
def test_json_is_read_as_python_reads_it_wherever_a_chunk_ends(tmp_path_factory, rows, indent, chunk):
    file = tmp_path_factory.getbasetemp() / "any.json"
    file.write_text(text := json.dumps(rows, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("megarl.data.files.text.CHUNK_BYTES", chunk)
        assert repr([record for _, record in read_records(file)]) == repr(json.loads(text))


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_nan_and_big_integers_are_read_from_joined_files(read, name):
    row = {"prompt": "Is NaN a number?", "answer": 3**90, "gap": float("nan"), "least": float("-inf")}
    assert repr(read(name, f"\ufeff{json.dumps(row)}\n" * 2)) == repr([row] * 2)


def test_parquet_returns_unused_columns_as_json_data_and_reads_no_images(read):
    columns = {
        "prompt": ["a", "b"],
        "max_words": [5, None],
        "weight": pa.array([0.1, 2], pa.float32()),
        "price": [decimal.Decimal("1.50"), None],
        "day": pa.array([0, 2**31 - 1], pa.int32()).cast(pa.date32()),
        "about": [{"at": datetime.date(2024, 5, 6)}, {"by": "Ann"}],
        "thumbnail": [{"bytes": b"\x89PNG", "path": "a.png"}, None],
    }
    first = {"max_words": 5, "weight": 0.1, "price": "1.50", "day": "1970-01-01", "about": {"at": "2024-05-06"}}
    second = {"max_words": None, "weight": 2.0, "price": None, "day": None, "about": {"by": "Ann"}}
    assert read("a.parquet", columns) == [
        {"prompt": "a", "thumbnail": None, **first},
        {"prompt": "b", "thumbnail": None, **second},
    ]


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("name", "content", "faults"),
    [
        (
            "a.jsonl",
            '[1]\n{"prompt": "a"}\n{"prompt": "x\n{"k": 1, "k": 2}\n{"prompt": "b"}',
            ["line 1: each line must be", "line 3: Unterminated string", "line 4: 'k' is given twice"],
        ),
        (
            "a.json",
            '[{"prompt": "a"}, null,\n{"k": {"j": 1, "j": 2}}, {"prompt": "b"}]',
            ["line 1, item 2: each row must be", "line 2: 'j' is given twice"],
        ),
        (
            "a.csv",
            "prompt;answer\na;1\nx;y;z\nx;1,234\nb;2\nTotal;3\nExported today\n",
            ["line 3: the row has 3", "line 4: between semicolons", "line 6: this looks like", "line 7: the row has 1"],
        ),
        ("a.parquet", {"prompt": ["a", "x", "b"], "extra_info": [None, nested(32), None]}, ["row 1: the row nests"]),
    ],
    ids=["jsonl", "json", "csv", "parquet"],
)
def test_reading_goes_on_after_a_bad_row_only_if_asked(read, name, content, faults):
    errors = []
    assert [record["prompt"] for record in read(name, content, on_bad_row=errors.append)] == ["a", "b"]
    assert all(f"{name}, {fault}" in str(error) for fault, error in zip(faults, errors, strict=True))
    with pytest.raises(InputError, match=faults[0]):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "é"}'.encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.jsonl", '{"prompt": "a"}'.encode("utf-16-le"), "line 1: this is not UTF-8"),
        ("a.jsonl", json.dumps(ROWS, indent=1), "end its name in .json"),
        ("a.jsonl.gz", gzip.compress(b'{"prompt": "a"}\n')[:-9], "ended before"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "b"},\n]', "line 3: .*a comma has nothing after it"),
        ("a.json", '[{"prompt": "a"}, {"prompt": "b', "cut short"),
        ("a.json", '[{"prompt": "Is NaN a', "cut short"),
        ("a.json", '{"prompt": "a"} "b', "cut short"),
        ("a.json", '[{"answer": ' + "9" * 5000 + "}]", "line 1: .*digits"),
        ("a.json", '[{"answer": 1e99999999999999999999}]', "line 1: "),
        ("a.csv", 'prompt,answer\n"a,1\nb,2\n', "line 2: a cell that begins with a double quote"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_fault_of_the_whole_file_is_never_skipped(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content, on_bad_row=lambda error: None)


def files_in(folder, names, split):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    return [str(file.relative_to(folder)) for file in find_files(folder, split)]


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("post_training_train.jsonl", "post_training_test.jsonl"),
        ("train_post_training.jsonl", "test_post_training.jsonl"),
        ("post_training.jsonl", "post_training_eval.jsonl"),
        ("test_writing_train.csv", "test_writing_val.csv"),
        ("dev_tools_train.csv", "test.csv"),
        ("training_data/train.csv", "training_data/test.csv"),
        ("train.parquet", "train_holdout.parquet"),
        ("mathTrain.json", "mathTest.json"),
        ("gsm8ktrain.csv", "gsm8ktest.csv"),
    ],
)
def test_only_the_training_file_of_a_folder_is_trained_on(tmp_path, train, val):
    assert [files_in(tmp_path, (train, val), split) for split in ("train", "val")] == [[train], [val]]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["post_training_test.jsonl"], "named for more than one split"),
        (["math_train.jsonl", "post_training_test.jsonl", "test.jsonl"], "named for more than one split"),
        (["rl_training_train.csv", "rl_training_test.csv", "rl_training_notes.csv"], "and rl_training_notes.csv"),
    ],
)
def test_a_name_that_leaves_its_split_in_doubt_is_refused(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        files_in(tmp_path, names, "train")
