"""Kimi's tokenizer is published as a tiktoken vocabulary, and megarl must split text as tiktoken does with it."""

import base64
from pathlib import Path

import published
import pytest
import tiktoken
import transformers

from megarl.data.tokenizer_files import load_tokenizer
from megarl.errors import InputError
from megarl.weights.files.kimi_tokenizer import SPLIT_PATTERN, write_kimi_tokenizer

TEXTS = [
    "HelloWorld, it's 1234567 o'CLOCK/now!\n\n  \t x  ",
    "汉字and한국어、かな 和 naïve Ünïcode \N{FAMILY}\r\n",
    "<|im_user|>user<|im_middle|>1+1?<|im_end|><think> a</think>[EOS]",
]
NAMED = ("[BOS]", "[EOS]", "<|im_user|>", "<|im_middle|>", "<|im_end|>", "<think>", "</think>")


@pytest.fixture
def ranks(o200k):
    """The start of OpenAI's o200k, which is a vocabulary by itself."""
    lines = o200k.read_bytes().splitlines()[:20_000]
    return {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, lines)}


def test_text_is_split_as_by_tiktoken_and_an_export_needs_no_code(ranks, tmp_path):
    ids = {text: len(ranks) + 2 * number for number, text in enumerate(NAMED)}  # with reserved ids between them
    published.save_kimi_tokenizer(tmp_path / "kimi", ranks, {i: (text, "think" not in text) for text, i in ids.items()})
    (tmp_path / "export").mkdir()
    write_kimi_tokenizer(tmp_path / "kimi", tmp_path / "export")
    theirs = tiktoken.Encoding("kimi", pat_str=SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens=ids)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    for ours in (load_tokenizer(tmp_path / "kimi")[0], exported):
        assert (ours.eos_token_id, len(ours)) == (ids["[EOS]"], len(ranks) + 256)
        for text in [*TEXTS, Path(__file__).parents[2].joinpath("README.md").read_text()]:
            tokens = ours.encode(text, add_special_tokens=False)
            assert tokens == theirs.encode(text, allowed_special="all") and ours.decode(tokens) == text


def test_a_damaged_vocabulary_is_named(tmp_path):
    published.save_kimi_tokenizer(tmp_path, {b"a": 0}, {})
    (tmp_path / "tiktoken.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="cannot read the tokenizer in"):
        load_tokenizer(tmp_path)
