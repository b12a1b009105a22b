import shutil

import pytest

from megarl.data.rows import read_rows
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError
from megarl.trainer.prompts import PromptMaker, checked_files

import tiny
from rigs import write_jsonl


@pytest.fixture
def load(recipe, tmp_path, monkeypatch):
    """Gives the table, and whether any row was tokenised for it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("megarl.trainer.prompts._CACHED_FROM_BYTES", 0)
    monkeypatch.setattr("megarl.trainer.prompts._BLOCK_ROWS", 2)
    tiny.save_tokenizer(tmp_path / "tokenizer")

    def run(*overrides, notice=print):
        loaded, calls = recipe(*overrides), []
        tokenizer = Tokenizer(tmp_path / "tokenizer", loaded.data.chat_template_args)
        encoded = tokenizer.encoded
        tokenizer.encoded = lambda *args: calls.append(1) or encoded(*args)
        return PromptMaker(loaded, tokenizer, (), notice).of_files("data.train", checked_files(loaded, "train")), bool(
            calls
        )

    return run


def contents(prompts):
    return [(p.tokens.tolist(), p.data_source, p.ground_truth, p.extra_info, p.messages) for p in prompts]


def test_a_second_load_tokenises_nothing_and_gives_the_same(load, tmp_path):
    expected = contents(Tokenizer(tmp_path / "tokenizer", {}).prompts(read_rows([tmp_path / "rows.jsonl"])))
    notices = []
    (first, made), (second, again) = (load("data.max_prompt_tokens=11", notice=notices.append) for _ in range(2))
    assert (made, again) == (True, False)
    assert contents(first) == contents(second) == expected[:4] and contents([second[-1], *second[1:2]]) == [
        expected[3],
        expected[1],
    ]
    assert notices[0] == notices[1] and notices[0].startswith("Dropped 3 of 7")


def test_the_landmarks_have_every_source_and_extreme(load, tmp_path):
    texts = ["aaa", "aaa", "aaa", "aaaaa", "aaa", "a", "aaa", "a~a", "aaa"]
    write_jsonl(tmp_path / "rows.jsonl", [{"prompt": text, "data_source": "ab"[i > 1]} for i, text in enumerate(texts)])
    found = [(own.messages[0]["content"], own.data_source) for own in load()[0].landmarks]
    assert found == [("aaa", "a"), ("aaa", "b"), ("aaaaa", "b"), ("a", "b"), ("a~a", "b")]


def test_whatever_would_change_the_prompts_is_noticed(load, tmp_path):
    assert load()[1] and not load("run.seed=1")[1]
    assert load("data.chat_template_args.think=true")[1] and load("data.max_prompt_tokens=14")[1]
    rows = tmp_path / "rows.jsonl"
    shutil.copy2(rows, tmp_path / "before")
    rows.write_text(rows.read_text().replace("6 + 36", "6 + 37"))
    shutil.copystat(tmp_path / "before", rows)  # the same size and time
    assert load()[0][6].messages[0]["content"] == "6 + 37"
    tiny.save_tokenizer(tmp_path / "tokenizer", tiny.TEMPLATE + "!")
    assert load()[1]
    with pytest.raises(InputError, match="no scorer is built in"):
        load("reward.function=null")


def test_a_damaged_or_unwritable_cache_costs_only_time(load, tmp_path):
    expected = contents(load()[0])
    (file,) = (tmp_path / "cache/megarl/prompts").iterdir()
    file.write_bytes(file.read_bytes()[:-20])
    assert contents(load()[0]) == expected
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").write_text("")
    assert contents(load(notice=(notices := []).append)[0]) == expected and "cannot be cached" in notices[0]
