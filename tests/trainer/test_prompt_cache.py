import functools
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarl.data.rows import Row
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError
from megarl.trainer.preflight.prepare import prepare
from megarl.trainer.preflight.prompts import PromptMaker, checked_files
from megarl.weights.files.hub import download

import tiny
from rigs import write_jsonl
from rows import read_rows


@pytest.fixture
def load(recipe, tmp_path, monkeypatch):
    """Gives the table, and how many rows were tokenised for it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("megarl.trainer.preflight.prompts._CACHED_FROM_BYTES", 0)
    monkeypatch.setattr("megarl.trainer.preflight.prompts._BLOCK_ROWS", 2)
    tiny.save_tokenizer(tmp_path / "tokenizer")

    def run(*overrides, notice=print, harmless=0):
        loaded, calls = recipe(*overrides), []
        tokenizer = Tokenizer(tmp_path / "tokenizer", loaded.data.chat_template_args)
        encoded = tokenizer.encoded
        tokenizer.encoded = lambda rows, texts: calls.extend(rows) or encoded(rows, texts)
        maker = PromptMaker(loaded, tokenizer, (), notice, harmless)
        return maker.of_files("data.train", checked_files(loaded, "train")), len(calls)

    return run


def contents(prompts):
    return [(p.tokens.tolist(), p.data_source, p.ground_truth, p.extra_info, p.messages) for p in prompts]


def test_a_second_load_tokenises_nothing_and_gives_the_same(load, tmp_path):
    expected = contents(Tokenizer(tmp_path / "tokenizer", {}).prompts(read_rows([tmp_path / "rows.jsonl"])))
    notices = []
    (first, made), (second, again) = (load("data.max_prompt_tokens=11", notice=notices.append) for _ in range(2))
    assert (made, again) == (7, 0)
    assert contents(first) == contents(second) == expected[:4] and contents([second[-1], *second[1:2]]) == [
        expected[3],
        expected[1],
    ]
    assert notices[0] == notices[1] and notices[0].startswith("Dropped 3 of 7")


def test_the_probe_prompts_have_every_source_and_extreme(load, tmp_path):
    texts = ["aaa", "aaa", "aaa", "aaaaa", "aaa", "a", "aaa", "a~a", "aaa"]
    write_jsonl(tmp_path / "rows.jsonl", [{"prompt": text, "data_source": "ab"[i > 1]} for i, text in enumerate(texts)])
    table = load()[0]
    found = [(prompt.messages[0]["content"], prompt.data_source) for prompt in table.probe_prompts]
    assert found == [("aaa", "a"), ("aaa", "b"), ("a", "b"), ("a~a", "b")] and table.longest == len(table[3].tokens)


def test_late_rows_that_must_fit_are_tokenised_when_drawn_and_nothing_else_changes(load, tmp_path, monkeypatch):
    monkeypatch.setattr("megarl.trainer.preflight.prompts._TOKENISED_ROWS", 3)
    texts = ["a", "b", "c", "d" * 40, "e", "f" * 20, "g" * 5, "é" * 10, "i"]
    write_jsonl(tmp_path / "rows.jsonl", [{"prompt": text} for text in texts])
    (eager, all_rows), (lazy, few_rows) = load(), load(harmless=28)
    assert (all_rows, few_rows) == (9, 6)  # the first three, d, f and é
    assert contents(lazy) == contents(eager) and len(lazy) == 8 and lazy.parts == eager.parts
    assert (lazy.digests, lazy.longest) == (eager.digests, 28)
    assert list(lazy.conversations()) == [prompt.messages for prompt in eager]
    write_jsonl(tmp_path / "rows.jsonl", [{"prompt": text} for text in [*texts[:-1], "j"]])
    assert load(harmless=28)[0].digests != lazy.digests


def test_a_late_row_that_the_model_cannot_read_is_refused_before_the_run(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("megarl.trainer.preflight.prompts._TOKENISED_ROWS", 1)
    write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a" * size} for size in (1, 230, 245)])
    with pytest.raises(InputError, match=r"the longest prompt \(251 tokens\)"):
        prepare(recipe("data.max_prompt_tokens=300"), print)


@given(st.text(min_size=1))
def test_no_text_has_more_tokens_than_its_bound(text):
    tokenizer = real_tokenizer()
    if (bound := tokenizer.token_upper_bound(row := Row("", text, "", None, {}))) is not None:
        assert len(tokenizer.prompts([row])[0].tokens) <= bound


@pytest.mark.parametrize("content", ["m.content * 2", "m.content | tojson", "m.content | e"])
def test_a_template_that_repeats_or_escapes_text_gives_no_bound(tmp_path, content):
    tiny.save_tokenizer(tmp_path, tiny.TEMPLATE.replace("m.content", content))
    assert Tokenizer(tmp_path, {}).token_upper_bound(Row("", "a", "", None, {})) is None


@functools.cache
def real_tokenizer():
    return Tokenizer(download(tiny.SMOLLM, "no tokenizer", allow_patterns=["*.json", "*.txt"]), {})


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
