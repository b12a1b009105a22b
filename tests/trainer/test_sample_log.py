"""Which answers of a large batch reach the sample files."""

from collections import Counter

import numpy as np
import pytest

from megarl.data.tokenizer import Tokenizer
from megarl.trainer.logs.run_folder import open_run_folder
from megarl.trajectory import Prompt

import tiny
from rigs import read_jsonl


@pytest.mark.parametrize(
    ("prompts", "expected"),
    [
        ({"a": 300}, {"a": range(64)}),
        ({"a": 300, "b": 10}, {"a": range(54), "b": range(300, 310)}),
        ({"a": 100, "b": 100}, {"a": range(32), "b": range(100, 132)}),
    ],
)
def test_each_data_source_gives_its_first_groups_whole(recipe, model_folder, tmp_path, prompts, expected):
    rows = [Prompt(np.array([1], np.int32), source) for source, count in prompts.items() for _ in range(count)]
    batch = [tiny.trajectory(row, [2], group, n, reward=0.0) for group, row in enumerate(rows) for n in range(4)]
    with open_run_folder(recipe(), Tokenizer(model_folder("qwen3"), {}), print) as folder:
        folder.start_afresh()
        folder.log_samples("val", 0, batch)
    written = Counter((line["data_source"], line["group"]) for line in read_jsonl(tmp_path / "run/samples/val_0.jsonl"))
    assert list(written.items()) == [((source, group), 4) for source, groups in expected.items() for group in groups]
