import json
import re
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megarl.config.schema import DataConfig
from megarl.data.stream import PromptStream
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError

import tiny
from rigs import write_jsonl
from rows import read_rows

RECORDS = [
    {
        "data_source": "sums",
        "prompt": [{"role": "user", "content": "é 1"}, {"role": "assistant", "tool_calls": [{"arguments": {"x": 1}}]}],
        "reward_model": {"ground_truth": "1"},
        "extra_info": {"index": 0, "steps": [[1, 2], [3]]},
    },
    {
        "data_source": "sums",
        "prompt": [{"role": "assistant", "content": "2", "tool_calls": [{"arguments": {"y": "z"}}]}],
        "reward_model": {"ground_truth": "2"},
        "extra_info": {"hint": "none"},
    },
]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
MEANING = [(r["prompt"], "sums", r["reward_model"]["ground_truth"], r["extra_info"]) for r in RECORDS]


def meaning(*files):
    return [(row.prompt, row.data_source, row.ground_truth, row.extra_info) for row in read_rows(files)]


def test_parquet_gives_back_the_rows_that_were_written_without_filler_nulls(tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet", row_group_size=1)
    pq.write_table(pa.table({"prompt": ["3 + 4"], "answer": [7]}), tmp_path / "b.parquet")
    assert meaning(tmp_path / "a.parquet", tmp_path / "b.parquet") == [*MEANING, ("3 + 4", "default", 7, {})]


@pytest.mark.parametrize(
    "content",
    [
        JSONL.encode(),
        JSONL.encode("utf-8-sig"),
        JSONL.encode("utf-16"),
        JSONL.replace("\n", "\r\n").encode(),
        JSONL.replace("\n", "\r").encode(),
        ("\n" + JSONL.replace("\n", "\n \n")).encode(),
        JSONL.rstrip().encode(),
    ],
)
def test_jsonl_as_people_save_it_means_the_same(tmp_path, content):
    (tmp_path / "rows.JSONL").write_bytes(content)
    assert meaning(tmp_path / "rows.JSONL") == MEANING


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a"}', "there is no `prompt`; the row has text. Name it with data.prompt_column"),
        (b'{"question": "a", "Problem": "b"}', "'question' and 'Problem' could each be the prompt"),
        (b'{"prompt": "a", "solution": 1, "target": 2}', "name one with data.answer_column"),
        (b'{"prompt": "a", "Prompt ": "b"}', "have the same name"),
        (b'{"prompt": "a", "prompt": "b"}', "'prompt' is given twice"),
        (b'{"prompt": "a"} {"prompt": "b"}', "Extra data"),
        (b'{"prompt": "[{\\"role\\": \\"user\\""}', "cannot be read as JSON"),
        (b'{"prompt": "a"', "at column 15"),
        (b'["a"]', "this is a list"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt": " "}', "`prompt` is empty"),
        (b'{"prompt": true}', "text or a list of messages"),
        (b'{"prompt": ["a"]}', "message 1 of `prompt` must be an object"),
        (b'{"prompt": [{"role": "user"}]}', "needs text"),
        (b'{"prompt": "a", "reward_model": "3"}', "`reward_model` must be an object"),
        (b'{"prompt": "a", "images": ["cat.png"]}', "the run takes none"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, line, message):
    (tmp_path / "rows.jsonl").write_bytes(JSONL.encode() + line)
    with pytest.raises(InputError, match=rf"rows\.jsonl, line 3: .*{re.escape(message)}"):
        meaning(tmp_path / "rows.jsonl")


def test_a_bad_parquet_row_is_named_by_its_index_across_row_groups(tmp_path):
    pq.write_table(pa.table({"prompt": ["a", "b", "c", None]}), tmp_path / "rows.parquet", row_group_size=2)
    with pytest.raises(InputError, match=r"rows\.parquet, row 3: there is no `prompt`"):
        meaning(tmp_path / "rows.parquet")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.jsonl", None, "does not exist"),
        ("empty.jsonl", "\n", "has no rows"),
        ("fake.parquet", JSONL, "as parquet"),
        ("rows.xlsx", JSONL, "must end in .parquet, .jsonl"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        meaning(tmp_path / name)


def test_the_real_gsm8k_files_load(gsm8k):
    rows = read_rows([gsm8k / "train.parquet", gsm8k / "test.parquet"])
    assert len(rows) == 7473 + 1319
    assert {(row.data_source, row.prompt[0]["role"]) for row in rows} == {("openai/gsm8k", "user")}


def test_the_chat_template_gets_its_arguments_and_the_bos_is_not_doubled(model_folder, tmp_path):
    rows = read_rows([write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "1 + 2"}, RECORDS[1]])])
    tokenizer = Tokenizer(model_folder("llama"), {"think": True})
    texts = [tokenizer.decode(prompt.tokens, special=True) for prompt in tokenizer.prompts(rows)]
    assert texts == ["<s>u:1 + 2\na:hmm", '<s>a:2{"arguments": {"y": "z"}}</s>\na:hmm']


def test_a_model_without_a_template_takes_text_and_refuses_messages(model_folder, tmp_path):
    shutil.copy(model_folder("llama") / "config.json", tmp_path)
    with pytest.raises(InputError, match="has no tokenizer"):
        Tokenizer(tmp_path, {})
    tiny.save_tokenizer(tmp_path, template=None)
    tokenizer = Tokenizer(tmp_path, {})
    rows = read_rows([write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "1 + 2"}, RECORDS[1]])])
    assert tokenizer.decode(tokenizer.prompts(rows[:1])[0].tokens, special=True) == "<s>1 + 2"
    with pytest.raises(InputError, match="line 2: the model has no chat template"):
        tokenizer.prompts(rows)


def test_half_of_an_emoji_is_named_by_its_row(model_folder, tmp_path):
    rows = read_rows([write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a"}, {"prompt": "a \ud83d"}])])
    with pytest.raises(InputError, match=r"line 2: .* half of a character"):
        Tokenizer(model_folder("llama"), {}).prompts(rows)


def test_an_id_beyond_the_tokenizer_decodes_to_nothing(model_folder):
    assert Tokenizer(model_folder("llama"), {}).decode(np.array([6, tiny.VOCAB - 1, 7, tiny.EOS])) == "12"


def test_each_epoch_visits_every_prompt_once_in_an_order_that_the_seed_fixes():
    def order(seed, sizes, drawn=0, shuffle=True):
        stream = PromptStream(list("abcdefg"), [7], DataConfig(train="a", shuffle=shuffle), seed)
        stream.resume(drawn, (), {})
        return "".join(prompt for size in sizes for prompt in stream.draw(size).values())

    drawn = order(0, [4, 4, 13])  # the last draw is larger than the whole set
    assert [sorted(drawn[i : i + 7]) for i in (0, 7, 14)] == [list("abcdefg")] * 3
    assert len({drawn[:7], drawn[7:14], order(1, [7])}) == 3
    assert order(0, [21]) == drawn
    assert order(0, [12], drawn=9) == drawn[9:]
    assert order(0, [9], shuffle=False) == "abcdefgab"


@pytest.mark.parametrize("strips", [False, True])
def test_prompts_that_share_an_opening_get_the_tokens_that_each_gets_alone(tmp_path, strips):
    import transformers

    tiny.save_tokenizer(tmp_path, "<s>be brief </s>{{ messages[0].content }}</s>a:")
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path)
    saved.add_special_tokens({"eos_token": transformers.AddedToken("</s>", lstrip=strips, special=True)})
    saved.backend_tokenizer.enable_truncation(5)
    saved.save_pretrained(tmp_path)
    rows = read_rows([write_jsonl(tmp_path / "rows.jsonl", [{"prompt": text} for text in ("ab", "a </s>", "ac<s")])])
    expected = [saved.apply_chat_template([{"role": "user", "content": row.prompt}])["input_ids"] for row in rows]
    assert (3 in expected[0][9:]) != strips  # the space
    assert [prompt.tokens.tolist() for prompt in Tokenizer(tmp_path, {}).prompts(rows)] == expected
