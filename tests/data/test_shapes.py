"""The shapes in which public data sets hold prompts, conversations and answers."""

import json
import re

import pytest

from megarl.config.loading import load_recipe
from megarl.config.verl.translation import translate
from megarl.data.conversations import read_conversations
from megarl.data.files.columns import Columns
from megarl.data.files.splits import names_in_split
from megarl.data.rows import to_row
from megarl.errors import InputError
from megarl.rewards import score
from megarl.trainer.preflight.prepare import prepare
from megarl.trainer.preflight.prompts import checked_files

from rigs import write_jsonl

NAN = float("nan")


def chat(*texts, roles=("user", "assistant")):
    return [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]


def share_gpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


def system(text):
    return {"role": "system", "content": text}


def conversation(tmp_path, row, **columns):
    (found,) = read_conversations([write_jsonl(tmp_path / "rows.jsonl", [row])], Columns(supervised=True, **columns))
    return found


LETTERED = "Which?\n\nA. red\nB. blue"


@pytest.mark.parametrize(
    ("record", "prompt", "truth"),
    [
        (
            {"instruction": "Translate to French.", "input": "Hello", "output": "Bonjour"},
            "Translate to French.\n\nHello",
            "Bonjour",
        ),
        ({"instruction": "Name one.", "input": "", "output": "Ann"}, "Name one.", "Ann"),
        ({"Instruction": "Add 1.", "Input": 0, "answer": 1}, "Add 1.\n\n0", 1),
        ({"instruction": "Name one.", "input": NAN, "output": "Ann"}, "Name one.", "Ann"),
        ({"instruction": "Who?", "context": "Ann came.", "response": "Ann"}, "Ann came.\n\nWho?", "Ann"),
        ({"question": "Did she?", "passage": "Ann came.", "answer": True}, "Ann came.\n\nDid she?", True),
        (
            {
                "question": "Who?",
                "context": ["Ann came.", "Bo left."],
                "answers": {"text": ["Ann"], "answer_start": [0]},
            },
            "Ann came.\n\nBo left.\n\nWho?",
            ["Ann"],
        ),
        ({"question": "Which?", "choices": ["red", "blue"], "answer": 1}, LETTERED, 1),
        ({"question": "Which?", "choices": "['red', 'blue']", "answer": "B"}, LETTERED, "B"),
        ({"question": "Which?", "options": ["A)red", "B)blue"], "label": "B"}, LETTERED, "B"),
        ({"question": "Which?", "options": {"A": "red", "B": "blue"}, "answer": "blue"}, LETTERED, "blue"),
        (
            {"question": "Which?", "choices": {"text": ["red", "blue"], "label": ["A", "B"]}, "answerKey": "B"},
            LETTERED,
            "B",
        ),
        ({"Question": "Which?", "A": "red", "B": "blue", "C": None, "Answer": "B"}, LETTERED, "B"),
        ({"question": "Which? A. red B. blue", "choices": ["red", "blue"]}, "Which? A. red B. blue", None),
        ({"prompt": "Hi", "system_prompt": "Be kind."}, [system("Be kind."), *chat("Hi")], None),
        (
            {"query": "And?", "history": [["Hi", "Hello"]], "system": "Be kind."},
            [system("Be kind."), *chat("Hi", "Hello", "And?")],
            None,
        ),
        ({"prompt": "And?", "history": json.dumps(chat("Hi", "Hello"))}, chat("Hi", "Hello", "And?"), None),
        ({"prompt": chat("Hi"), "completion": chat("Hello", roles=["assistant"])}, chat("Hi"), "Hello"),
        ({"prompt": "Hi", "messages": chat("Hi", "Hello")}, "Hi", "Hello"),
        ({"question": "Which?", "options": "a ) red , b ) blue"}, "Which?\n\na ) red , b ) blue", None),
        ({"messages": chat("Hi"), "answer": 1}, chat("Hi"), 1),
        (
            {"prompt": [{"role": "Human", "content": [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]}]},
            chat("Hi"),
            None,
        ),
        ({"prompt": str(chat("It's"))}, chat("It's"), None),
        ({"prompt": json.dumps(share_gpt(("human", "Hi")))}, chat("Hi"), None),
    ],
)
def test_a_usual_shape_is_read_with_no_key(record, prompt, truth):
    row = to_row("row", record)
    assert (row.prompt, row.ground_truth, row.unused) == (prompt, truth, ())


@pytest.mark.parametrize(
    "text",
    [
        '[{"name": "Ann", "role": "admin"}] How many admins?',
        '[{"name": "Ann", "role": "admin"}]',
        '[{"role": "user", "name": "Ann"}]',
        '[{"role": "user", "content": "Hi"}] Is this valid JSON?',
        "[{'role': 'admin'}, ...] Complete the list [1, 2]",
        '[{"from": "Paris", "to": "Rome"}]',
    ],
)
def test_a_prompt_that_begins_with_json_is_text(text):
    assert to_row("row", {"prompt": text}).prompt == text


@pytest.mark.parametrize(
    ("record", "right", "wrong"),
    [
        ({"question": "1 + 0?", "choices": ["0", "4", "1", "6"], "answer": 2}, "C", "B"),
        ({"question": "Which?", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "1"}, "1", "2"),
        ({"question": "Which?", "A": "red", "B": "blue", "answer": "blue"}, "B", "A"),
    ],
)
def test_the_scorer_knows_which_label_the_prompt_gave_the_right_choice(record, right, wrong):
    row = to_row("row", record)
    told = {"data_source": row.data_source, "ground_truth": row.ground_truth, "extra_info": row.extra_info}
    assert [score(solution_str=f"Answer: {label}", **told) for label in (right, wrong)] == [1, 0]


@pytest.mark.parametrize(
    ("record", "columns", "unused"),
    [
        ({"prompt": "a", "max_words": "5", "tools": [], "gap": NAN}, {}, {"max_words": "5", "tools": [], "gap": None}),
        ({"prompt": "a", "context": "b", "choices": ["c", "d"]}, {}, {"context": "b", "choices": ["c", "d"]}),
        ({"instruction": "a", "input": "b"}, {"prompt": "instruction"}, {"input": "b"}),
        (
            {"question": "a", "history": "No fever.", "context": {"b": 1}},
            {},
            {"history": "No fever.", "context": {"b": 1}},
        ),
        ({"prompt": [system("a"), *chat("b")], "system": "c"}, {}, {"system": "c"}),
        ({"question": "3 - 2?", "a": 3, "b": 2, "answer": 1}, {}, {"a": 3, "b": 2}),
        ({"question": "The larger?", "a": "3", "b": "2", "answer": "3"}, {}, {"a": "3", "b": "2"}),
        ({"question": "a", "options": "fast", "history": [[1, 2]]}, {}, {"options": "fast", "history": [[1, 2]]}),
        ({"question": "a", "options": {"timeout": 5, "tries": 2}}, {}, {"options": {"timeout": 5, "tries": 2}}),
        ({"problem": "a", "answer": 1, "solution": "b"}, {}, {"solution": "b"}),
        ({"prompt": "a", "reward_model": {"ground_truth": 1}, "answer": "b"}, {}, {"answer": "b"}),
    ],
)
def test_a_column_with_no_other_use_is_named_and_reaches_the_reward(record, columns, unused):
    row = to_row("row", record | {"extra_info": {"index": 3}}, Columns(**columns))
    assert (set(row.unused), row.extra_info) == (set(unused), {"index": 3} | unused)


def test_a_reward_reads_a_csv_column_from_extra_info(previewed, tmp_path):
    (tmp_path / "short.py").write_text(
        "def reward(solution_str, extra_info, **_):\n"
        "    return len(solution_str.split()) <= int(extra_info['max_words'])"
    )
    report = previewed("prompt,max_words\nHi,2\nHo,3\n", f"reward.function={tmp_path}/short.py:reward", answer="a b c")
    assert [row["reward"] for row in report["rows"]] == [0, 1]
    assert report["notices"] == ["Unused columns of data.train, which reach the reward in extra_info: max_words"]


@pytest.mark.parametrize(
    ("record", "columns", "truth"),
    [
        ({"messages": chat("2 + 2?", "4")}, {"prompt": "messages"}, "4"),
        ({"messages": chat("2 + 2?", "4"), "answer": "four"}, {}, "four"),
        ({"conversations": share_gpt(("human", "2 + 2?"), ("gpt", "4"))}, {}, "4"),
    ],
)
def test_a_whole_conversation_does_not_leak_its_answer(record, columns, truth):
    row = to_row("row", record, Columns(**columns))
    assert (row.prompt, row.ground_truth, row.extra_info) == (chat("2 + 2?"), truth, {"last_message": "4"})
    assert "left out of the prompt" in row.remark


def test_a_whole_conversation_under_another_name_is_continued_with_a_notice(previewed):
    report = previewed([{"dialog": chat("2 + 2?", "4"), "answer": 4}], "data.prompt_column=dialog")
    assert report["notices"] == [
        "In 1 row(s) of data.train, the prompt ends with a message of the assistant's, which the model continues"
    ]


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        (r"{Passage}\n\n{question}", "Ann came.\n\nWho?"),
        (r'"{passage}\n{question}"', "Ann came.\nWho?"),
        (r"[{year}] {question} a \neq b, in \boxed{} or {{x}}", r"[2020] Who? a \neq b, in \boxed{} or {x}"),
        (r"{question}\n{choices}", "Who?\nA. Ann\nB. Bo"),
        ("{choices[1]}: {meta[lang]}{gap}", "Bo: en"),
    ],
)
def test_a_prompt_template_from_the_command_line(template, prompt):
    record = {"passage": "Ann came.", "question": "Who?", "choices": ["Ann", "Bo"], "year": 2020.0, "gap": None}
    given = load_recipe("quickstart", [f"data.prompt_template={template}"]).data.prompt_template
    assert to_row("row", record | {"meta": {"lang": "en"}}, Columns(template=given)).prompt == prompt


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (r"{question} \frac{1}{2}", "no column '1', which data.prompt_template names.*write it twice"),
        ("{question", "cannot read data.prompt_template"),
        ("{question.__class__}", "no column 'question.__class__'"),
        ("{question:>999999999}", "has a `:` or `!`"),
        ("question", "names no column"),
        ("{chat}", r"holds messages; write \{chat\[0\]\[content\]\}"),
        ("{question[5]}", r"asks for \[5\]"),
    ],
)
def test_a_wrong_prompt_template_is_explained(template, message):
    with pytest.raises(InputError, match=message):
        to_row("row", {"question": "Who?", "chat": chat("Hi")}, Columns(template=template))


@pytest.mark.parametrize("sft", [False, True])
def test_a_prompt_template_that_writes_the_answer_draws_a_notice(previewed, sft):
    report = previewed(
        [{"question": "Who?", "answer": "Ann"}], r"data.prompt_template={question} \boxed{answer}", sft=sft
    )
    assert "writes the answer into the prompt" in report["notices"][0]


@pytest.mark.parametrize("template", ["{ctx}\n{endings}", "{ctx} A) {endings[0]} B) {endings[1]}"])
def test_choices_in_a_prompt_template_are_scored_by_their_labels(template):
    row = to_row("row", {"ctx": "She", "endings": ["ran.", "sat."], "label": "1"}, Columns(template=template))
    told = {"data_source": row.data_source, "ground_truth": row.ground_truth, "extra_info": row.extra_info}
    assert [score(solution_str=f"Answer: {label}", **told) for label in "AB"] == [0, 1]


@pytest.mark.parametrize("sft", [False, True])
def test_choices_that_are_counted_from_one_are_refused_even_when_dropping(previewed, sft):
    rows = [{"question": "Which?", "choices": ["red", "blue"], "answer": answer} for answer in (1, 2)]
    with pytest.raises(InputError, match=r"line 2: .*count them from 1"):
        previewed(rows, "data.bad_rows=drop", sft=sft)


def test_an_empty_response_draws_a_notice(tmp_path):
    assert "is empty" in conversation(tmp_path, {"prompt": "a", "response": ""}).remark


def test_a_markdown_table_has_no_row_of_dashes(previewed):
    report = previewed("| question | answer |\n|---|:-:|\n| 2 + 2? | 4 |\n")
    assert [row["ground_truth"] for row in report["rows"]] == ["4"]


def test_joined_and_plural_names_of_test_files_are_not_trained_on():
    assert names_in_split("folder", ["mathtest500.jsonl", "mathtrain.jsonl"], "train") == ["mathtrain.jsonl"]
    assert names_in_split("folder", ["unit_tests.jsonl"], "train") == ["unit_tests.jsonl"]
    with pytest.raises(InputError, match="list those to read"):
        names_in_split("folder", ["data.jsonl", "evals.jsonl"], "train")


CALL = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
CALLED = [
    *chat("Hi"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    *chat("2", "Two.", roles=("tool", "assistant")),
]


@pytest.mark.parametrize(
    ("row", "messages", "trained"),
    [
        (
            {"conversations": share_gpt(("system", "Be kind."), ("human", "Hi"), ("gpt", "Ho"))},
            [system("Be kind."), *chat("Hi", "Ho")],
            (2,),
        ),
        (
            {
                "conversations": share_gpt(
                    ("human", "Hi"),
                    ("function_call", json.dumps(CALL["function"])),
                    ("observation", "2"),
                    ("gpt", "Two."),
                ),
                "tools": "",
            },
            CALLED,
            (1, 3),
        ),
        ({"conversation": chat("Hi", "Ho", roles=("human", "Assistant"))}, chat("Hi", "Ho"), (1,)),
        ({"messages": chat("Hi", [{"type": "text", "text": "Ho"}], roles=("USER", "model"))}, chat("Hi", "Ho"), (1,)),
        (
            {"prompt": chat("a", "b", "c"), "completion": chat("d", "e", "f", roles=("assistant", "user"))},
            chat(*"abcdef"),
            (3, 5),
        ),
        ({"prompt": "Hi", "completion": json.dumps(chat("Ho", roles=["assistant"]))}, chat("Hi", "Ho"), (1,)),
        (
            {"instruction": "Translate.", "input": "Hello", "output": "Bonjour", "history": [["a", "b"]]},
            chat("a", "b", "Translate.\n\nHello", "Bonjour"),
            (3,),
        ),
        ({"prompt": "Hi", "response": chat("Hi", "Ho")}, chat("Hi", "Ho"), (1,)),
        (
            {"input": "Write a chat.", "target": json.dumps(chat("a", "b"))},
            chat("Write a chat.", json.dumps(chat("a", "b"))),
            (1,),
        ),
        ({"question": "Which?", "choices": ["red", "blue"], "answer": 1}, chat(LETTERED, "B"), (1,)),
        (
            {"question": "Who?", "context": "Ann came.", "answers": {"text": ["Ann"]}},
            chat("Ann came.\n\nWho?", "Ann"),
            (1,),
        ),
    ],
)
def test_a_usual_shape_of_conversation_is_read_with_no_key(tmp_path, row, messages, trained):
    found = conversation(tmp_path, row)
    assert (found.messages, found.trained, found.unused) == (messages, trained, ())


@pytest.mark.parametrize("mask", [{"loss_mask": 0}, {"weight": 0.0}, {"train": False}, {"step_loss_mask": 0}])
def test_a_masked_message_is_context_only(previewed, mask):
    messages = chat("a", "wrong", "b", "right")
    messages[1], messages[3] = messages[1] | mask, messages[3] | dict.fromkeys(mask, 1)
    (row,) = previewed([{"messages": messages}], sft=True)["rows"]
    assert "wrong<|im_end|>" in row["prompt"] and row["trained"] == ["right<|im_end|>"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "response": NAN}, "needs `messages`, or `prompt` and `response`; this one has prompt"),
        ({"prompt": "a", "response": float("inf")}, "`response` must be text"),
        ({"messages": chat("a", NAN)}, "message 2 of `messages` needs text"),
        ({"messages": chat("a", "b", roles=("user", "narrator"))}, "has the role 'narrator'"),
        ({"messages": [*chat("a"), {"role": "assistant", "content": "b", "weight": 0.5}]}, "`weight` must be 0 or 1"),
        ({"messages": [*chat("a"), {"role": "assistant", "content": "b", "weight": 0}]}, "nothing to train"),
        ({"messages": chat([{"type": "image_url", "image_url": {"url": "a.png"}}], "b")}, "the run takes none"),
        ({"messages": chat("a", "b"), "images": ["a.png"]}, "the run takes none"),
        ({"messages": chat([{"type": "input_audio"}], "b")}, "audio, which is not supported"),
        ({"question": "Which?", "choices": "['red' 'blue']", "answer": "A"}, "an array as NumPy prints it"),
        (
            {"messages": "[{'role': 'user', 'content': 'a'}\n {'role': 'assistant', 'content': 'b'}]"},
            "as NumPy prints it",
        ),
        ({"prompt": "a", "response": chat("b", "c")}, "must begin with the assistant's"),
        ({"prompt": "a", "reply": "b"}, "Name other columns with data.prompt_column and data.answer_column"),
    ],
)
def test_a_bad_conversation_is_named(tmp_path, row, message):
    with pytest.raises(InputError, match=f"line 1: .*{re.escape(message)}"):
        conversation(tmp_path, row)


def math_rows(count, without_truth):
    return [
        {
            "data_source": "DigitalLearningGmbH/MATH-lighteval",
            "prompt": chat(f"{number} + 0?"),
            "reward_model": {"ground_truth": "" if number in without_truth else str(number)},
        }
        for number in range(count)
    ]


def test_a_refusal_counts_all_bad_rows_and_says_how_to_go_on(tmp_path):
    keys = [f"data.train={write_jsonl(tmp_path / 'math.jsonl', math_rows(300, {3, 299}))}"]
    with pytest.raises(InputError, match=r"(?s)line 4: there is no .*line 300: .*2 of 300 rows are bad.*bad_rows=drop"):
        checked_files(load_recipe("quickstart", keys), "train", most=10)
    assert checked_files(load_recipe("quickstart", [*keys, "data.bad_rows=drop"]), "train")


def test_a_verl_command_goes_on_past_bad_rows():
    words = ["algorithm.adv_estimator=grpo", "actor_rollout_ref.rollout.n=2"]
    assert translate(words).recipe["data"]["bad_rows"] == "drop"


@pytest.mark.parametrize("sft", [False, True])
def test_bad_rows_of_every_kind_are_dropped_and_counted(previewed, sft):
    rows = [
        {"prompt": "a", "answer": "1"},
        ["no object"],
        {"prompt": " ", "answer": "2"},
        {"prompt": "b", "answer": NAN},
    ]
    rows += [
        {"prompt": "half \ud83d", "answer": "3"},
        {"prompt": chat("c", "d", roles=("user", "user")), "answer": "4"},
    ]
    rows += [{"prompt": "e", "answer": "5"}]
    report = previewed(rows, "data.bad_rows=drop", sft=sft, template="gemma")
    assert (len(report["rows"]), report["dropped"], report["rows_read"]) == (2, {"bad": 5}, 7)
    assert re.match(r"Dropped 5 of 7 rows of data.train: data.bad_rows=drop. The first: .*line 2", report["notices"][0])
    with pytest.raises(InputError, match="rows are bad"):
        previewed(rows, sft=sft, template="gemma")


def test_a_file_with_no_good_row_is_refused_even_when_dropping(previewed):
    with pytest.raises(InputError, match=r"(?s)there is no `prompt`.*All 2 rows are bad"):
        previewed([{"text": "a"}] * 2, "data.bad_rows=drop")


@pytest.mark.parametrize("sft", [False, True])
def test_validation_prompts_that_are_trained_on_draw_a_warning(previewed, tmp_path, sft):
    train = [{"prompt": text, "answer": "1"} for text in ("a", "b", "c")]
    val = [
        {"question": "a \n", "answer": "2"},
        {"prompt": chat("b"), "system": "Hm.", "answer": "1"},
        {"prompt": "d", "answer": "1"},
    ]
    keys = [f"data.val={write_jsonl(tmp_path / 'val.jsonl', val)}"]
    (warning,) = previewed(train, *keys, sft=sft)["notices"]
    assert warning.startswith("Warning: 2 of the 3 prompts of data.val are also in data.train")
    assert previewed(train[2:], *keys, sft=sft)["notices"] == []


def test_further_columns_leave_the_digest_that_released_checkpoints_hold(recipe, tmp_path):
    """The digest was computed by commit c667ac8, which read none of `output`, `level` and `context`."""

    def digests(level):
        rows = [{"prompt": "1 + 2", "output": "3", "level": level, "context": "sums", "extra_info": {"row": 0}}]
        return prepare(recipe(f"data.train={write_jsonl(tmp_path / 'more.jsonl', rows)}"), print).train.digests

    first, second = digests(1), digests(2)
    assert first["data.train"] == second["data.train"] == "38759c4af17ce377d1d329c9808b8594"
    assert first["the other columns of data.train"] != second["the other columns of data.train"]
