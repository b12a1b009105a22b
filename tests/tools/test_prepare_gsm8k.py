import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from megarl.data.conversations import read_conversations

from rigs import write_jsonl
from rows import read_rows

TOOL = Path(__file__).parents[2] / "tools" / "prepare_gsm8k.py"
ORIGINAL = [{"question": "How many ants?", "answer": "Ten hills of 120.\n#### 1,200"}]


def prepare(folder, *args, **environment):
    command = [sys.executable, TOOL, "--output", folder / "out", *args]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, check=False)


def test_the_original_files_become_verls(gsm8k, tmp_path):
    assert prepare(tmp_path, "--test", gsm8k / "original-test-200.jsonl").returncode == 0
    assert (
        pq.read_table(tmp_path / "out/test.parquet").to_pylist()
        == pq.read_table(gsm8k / "test.parquet").to_pylist()[:200]
    )


def test_with_no_files_given_both_splits_come_through_the_hubs_client(tmp_path):
    offline = {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    failed = prepare(tmp_path, **offline)
    assert (failed.returncode, "--train and --test" in failed.stderr) == (2, True)

    repository = tmp_path / "cache" / "datasets--openai--gsm8k"
    (files := repository / "snapshots" / ("0" * 40) / "main").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    for split in ("train", "test"):
        pq.write_table(pa.Table.from_pylist(ORIGINAL), files / f"{split}-00000-of-00001.parquet")
    assert prepare(tmp_path, **offline).returncode == 0
    rows = read_rows([tmp_path / "out/train.parquet", tmp_path / "out/test.parquet"])
    assert [(row.ground_truth, row.extra_info["split"]) for row in rows] == [("1200", "train"), ("1200", "test")]


def test_the_sft_files_hold_the_solution_without_calculator_notes(tmp_path):
    file = write_jsonl(tmp_path / "train.jsonl", [{"question": "Twice 2?", "answer": "2*2 = <<2*2=4>>4\n#### 4"}])
    assert prepare(tmp_path, "--train", file, "--sft").returncode == 0
    [conversation] = read_conversations([tmp_path / "out/train_sft.parquet"])
    assert conversation.messages[-1] == {"role": "assistant", "content": "2*2 = 4\n#### 4"}


def test_a_row_without_a_final_answer_is_named_and_nothing_is_written(tmp_path):
    file = write_jsonl(tmp_path / "train.jsonl", [*ORIGINAL, {"question": "Why?", "answer": "Because."}])
    result = prepare(tmp_path, "--train", file)
    assert (result.returncode, result.stderr) == (2, f"error: {file}, line 2: `answer` must end in #### and a number\n")
    assert not (tmp_path / "out").exists()
