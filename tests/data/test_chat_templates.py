"""Tokenizers and chat templates as model folders really have them: what is read, trained, scored and exported."""

import json

import pytest
import tokenizers
import transformers

from megarl.agents.call_formats import PARSERS
from megarl.agents.parsers import parser_for
from megarl.agents.records import Call
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError
from megarl.trainer.preflight.prepare import prepare
from megarl.trainer.preflight.supervised import prepare_sft
from megarl.weights.files.hugging_face import copy_settings

import chats
import real_templates
import tiny
from real_templates import EOS
from rigs import train, write_jsonl

SENTENCE = "What is the sum of  four and 19? It's caf\u00e9."
CHATML = chats.FAMILIES["plain"].template


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def base_model(folder, template=CHATML, special=()):
    """Its settings list only EOS, which no template here ends a turn with."""
    tiny.save_model("llama", folder, vocab_size=320, eos_token_id=257, max_position_embeddings=1024)
    for file in folder.glob("chat_template.*"):
        file.unlink()
    return real_templates.save_tokenizer(template or "", folder, special, saved_template=template is not None)


def exported(job, folder):
    folder.mkdir()
    copy_settings(job.actor.model, folder)
    return transformers.AutoTokenizer.from_pretrained(folder), transformers.GenerationConfig.from_pretrained(folder)


@pytest.mark.parametrize("named", ["LlamaTokenizerFast", "LlamaTokenizer", "Qwen2Tokenizer", "GemmaTokenizer"])
def test_the_tokens_are_those_of_tokenizer_json_whatever_class_is_named(recipe, tmp_path, named):
    folder = tmp_path / "model"
    base_model(folder)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    learnt = tokenizers.trainers.BpeTrainer(
        vocab_size=300,
        show_progress=False,
        special_tokens=[real_templates.BOS, EOS, "<|im_start|>", "<|im_end|>", "<unk>", "<pad>", "<mask>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
    )
    saved = tokenizers.Tokenizer(tokenizers.models.BPE())
    saved.pre_tokenizer, saved.decoder = backend.pre_tokenizer, backend.decoder
    saved.train_from_iterator([SENTENCE, "12345"], learnt)
    saved.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": named, "bos_token": real_templates.BOS, "eos_token": EOS}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    rows = write_jsonl(tmp_path / "one.jsonl", [{"prompt": SENTENCE}])
    job = prepare(recipe(f"model.path={folder}", f"data.train={rows}", "data.max_prompt_tokens=200"), print)
    text = f"<|im_start|>user\n{SENTENCE}<|im_end|>\n<|im_start|>assistant\n"
    expected = saved.encode(text).ids
    assert transformers.AutoTokenizer.from_pretrained(folder).encode(text) != expected  # else this shows nothing
    assert job.train[0].tokens.tolist() == expected and job.tokenizer.decode(job.train[0].tokens, True) == text
    assert (
        exported(job, tmp_path / "hf")[0].apply_chat_template(chat(SENTENCE), add_generation_prompt=True)["input_ids"]
        == expected
    )


def test_a_folder_that_reads_rightly_is_exported_as_it_is(recipe, model_folder, tmp_path):
    exported(prepare(recipe(), print), tmp_path / "hf")
    assert all(
        file.read_bytes() == (model_folder("qwen3") / file.name).read_bytes() for file in (tmp_path / "hf").iterdir()
    )


PLAIN_TEXT = (
    "{% for m in messages %}### {{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    "{{ '### assistant: ' if add_generation_prompt }}"
)


@pytest.mark.parametrize(
    ("template", "end", "has_settings"),
    [
        (CHATML, "<|im_end|>", True),
        (real_templates.source("gemma"), "<end_of_turn>", False),
        (real_templates.source("glm4moe"), "<|user|>", True),
        (PLAIN_TEXT, EOS, True),
    ],
    ids=["chatml", "gemma", "glm", "no end token"],
)
def test_the_token_that_ends_a_turn_is_trained_stopped_at_and_exported(recipe, tmp_path, template, end, has_settings):
    token = base_model(tmp_path / "model", template).convert_tokens_to_ids(end)
    if not has_settings:
        (tmp_path / "model/generation_config.json").unlink()
    rows = write_jsonl(tmp_path / "one.jsonl", [{"prompt": "4 + 9?", "response": "It is 13."}])
    keys = f"model.path={tmp_path}/model", f"data.train={rows}", "data.max_prompt_tokens=100"
    job = prepare_sft(recipe(*keys, command="sft"), print)
    assert job.train[0][0].response[-1] == token and job.train[0][0].mask[-1]
    assert token in prepare(recipe(*keys), print).actor.sampling.stop_tokens
    listed = exported(job, tmp_path / "hf")[1].eos_token_id
    assert {token, 257} <= set(listed if isinstance(listed, list) else [listed])


@pytest.mark.slow
@pytest.mark.full
async def test_a_base_model_stops_after_sft_when_transformers_serves_it(recipe, tmp_path):
    base_model(tmp_path / "model")
    rows = write_jsonl(tmp_path / "one.jsonl", [{"prompt": "4 + 9?", "response": "It is 13."}])
    keys = f"model.path={tmp_path}/model", f"data.train={rows}", "run={steps: 60, prompts_per_step: 1}"
    await train(recipe(*keys, command="sft"), command="sft")
    served = transformers.pipeline("text-generation", str(tmp_path / "run/hf"))
    (reply,) = served(chat("4 + 9?"), max_new_tokens=30, do_sample=False)
    assert reply["generated_text"][-1]["content"] == "It is 13."


@pytest.mark.parametrize("models_template", [None, PLAIN_TEXT])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chatml.jinja", CHATML.encode()),
        ("chatml.txt", CHATML.replace("\n", "\r\n").encode("utf-16")),
        ("named.json", json.dumps({"chat_template": [{"name": "default", "template": CHATML}]}).encode()),
        ("tokenizer_config.json", json.dumps({"chat_template": CHATML}).encode("utf-8-sig")),
    ],
)
def test_a_chat_template_of_ones_own_is_used_and_exported(recipe, tmp_path, models_template, name, content):
    end = base_model(tmp_path / "model", models_template, ("<|im_start|>", "<|im_end|>")).convert_tokens_to_ids(
        "<|im_end|>"
    )
    (tmp_path / name).write_bytes(content)
    job = prepare(recipe(f"model={{path: {tmp_path}/model, chat_template: {tmp_path / name}}}"), print)
    text = "<|im_start|>user\n0 + 0<|im_end|>\n<|im_start|>assistant\n"
    assert job.tokenizer.decode(job.train[0].tokens, special=True) == text
    tokenizer, generation = exported(job, tmp_path / "hf")
    assert tokenizer.apply_chat_template(chat("0 + 0"), tokenize=False, add_generation_prompt=True) == text
    assert end in generation.eos_token_id


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read model.chat_template"),
        ("User: {prompt}", "holds no chat template"),
        ("{% for m in messages %}", r"own\.jinja: the chat template failed"),
        ("{{ messages | length }}", "leaves out message 1"),
    ],
)
def test_a_file_that_is_no_chat_template_is_refused(previewed, tmp_path, content, message):
    if content is not None:
        (tmp_path / "own.jinja").write_text(content)
    with pytest.raises(InputError, match=message):
        previewed([{"prompt": "a", "answer": 1}], f"model.chat_template={tmp_path}/own.jinja")


def test_a_message_that_the_template_would_skip_is_refused(previewed):
    messages = [*chat("a", "b"), {"role": "system", "content": "Now rhyme."}, *chat("c")]
    with pytest.raises(InputError, match="leaves out message 3, whose role is system"):
        previewed([{"prompt": messages, "answer": 1}], template="gptoss")


@pytest.mark.parametrize(
    ("template", "turns"),
    [
        (
            "deepseek_r1_distill",
            [
                "one\n</think>\n\n1<\uff5cend\u2581of\u2581sentence\uff5c>",
                "two</think>2<\uff5cend\u2581of\u2581sentence\uff5c>",
            ],
        ),
        ("qwen3", ["<think>\none\n</think>\n\n1<|im_end|>", "<think>\ntwo\n</think>\n\n2<|im_end|>"]),
        ("mistral_medium_3_5", [f"[THINK]one[/THINK]1{EOS}", f"[THINK]two[/THINK]2{EOS}"]),
    ],
)
def test_each_turns_reasoning_is_trained(previewed, template, turns):
    messages = chat("a", "<think>\none\n</think>\n\n1", "b", "<think>two</think>2")
    assert previewed([{"messages": messages}], sft=True, template=template)["rows"][0]["trained"] == turns


@pytest.mark.parametrize("template", ["gemma4", "deepseek_r1_distill_v2", "laguna_v3"])
def test_reasoning_that_the_answer_repeats_is_still_trained(previewed, template):
    (row,) = previewed([{"messages": chat("2 + 3?", "<think>5</think>5")}], sft=True, template=template)["rows"]
    assert row["trained"][0].count("5") == 2


@pytest.mark.parametrize(("template", "notices"), [("llama3_1", 1), ("qwen3", 0), ("smollm2", 0)])
def test_text_that_a_template_drops_beside_a_call_draws_a_notice(previewed, template, notices):
    calls = [{"type": "function", "function": {"name": "f", "arguments": {}}}]
    messages = [*chat("a"), {"role": "assistant", "content": "One moment.", "tool_calls": calls}]
    report = previewed([{"messages": messages}], sft=True, template=template)
    assert len(report["notices"]) == notices == ("One moment." not in report["rows"][0]["trained"][0])


OWN_MARKS = CHATML.replace(
    "{{ m.content }}", "{% if m.reasoning %}<hm>{{ m.reasoning }}</hm>{% endif %}{{ m.content }}"
)


@pytest.mark.parametrize(
    ("template", "special", "reply", "reward"),
    [
        ("qwen3", ("<think>", "</think>"), r"<think>\boxed{5}</think>I cannot say.", 0),
        ("deepseek_r1_distill", ("<think>", "</think>"), r"Perhaps \boxed{5}", 0),
        ("deepseek_r1_distill", (), r"Perhaps \boxed{7}</think>It is 5", 1),
        ("qwen2_5", ("[THINK]", "[/THINK]"), r"[THINK]\boxed{7}[/THINK]5", 1),
        (
            "gptoss",
            (),
            r"<|channel|>analysis<|message|>\boxed{7}<|end|><|start|>assistant<|channel|>final<|message|>5",
            1,
        ),
        ("gptoss", (), r"<|channel|>analysis<|message|>\boxed{5}", 0),
        (OWN_MARKS, ("<hm>", "</hm>"), r"<hm>\boxed{7}</hm>5", 1),
    ],
    ids=range(7),
)
def test_reasoning_is_left_out_of_scoring(previewed, template, special, reply, reward):
    report = previewed([{"prompt": "2 + 3?", "answer": 5}], answer=reply, template=template, special=special)
    assert report["rows"][0]["reward"] == reward


@pytest.mark.parametrize("template", ["qwen3", "qwen3_coder", "deepseekv3", "smollm2"])
def test_arguments_as_json_text_give_the_same_tokens_as_an_object(previewed, template):
    def row(**fields):
        return {"messages": [*chat("a"), {"role": "assistant", "content": None, **fields}]}

    def calls(arguments):
        return [{"type": "function", "function": {"name": "f", "arguments": arguments}}]

    rows = [
        row(tool_calls=calls({"a": 1})),
        row(tool_calls=calls('{"a":1}')),
        row(tool_calls=json.dumps(calls({"a": 1}))),
    ]
    rows.append(row(function_call={"name": "f", "arguments": '{"a": 1}'}))
    first, *others = previewed(rows, sft=True, template=template)["rows"]
    assert others == [first] * 3 and "1" in first["trained"][0] and "\\" not in first["trained"][0]


@pytest.mark.parametrize(
    ("template", "prefill", "ending"),
    [
        ("qwen2_5", "First I add", "assistant\nFirst I add"),
        ("llama3_1", "It is ", "<|end_header_id|>\n\nIt is "),
        ("qwen2_5", "", "<|im_start|>assistant\n"),
        ("qwen3", "<think>\nLet me", "assistant\n<think>\nLet me"),
        ("deepseek_r1_distill", "<think>\nLet me", "Assistant\uff5c><think>\nLet me"),
        ("deepseek_r1_distill", "<think>\nEasy.</think>It is", "Assistant\uff5c><think>\nEasy.</think>It is"),
        ("gptoss", "<think>Let me", "assistant<|channel|>analysis<|message|>Let me"),
    ],
)
def test_a_prefilled_answer_is_continued(previewed, template, prefill, ending):
    (row,) = previewed([{"prompt": chat("2 + 3?", prefill), "answer": 5}], template=template)["rows"]
    assert row["prompt"].endswith(ending) and row["prompt"].count("<think>") <= 1


def test_a_prefilled_answer_is_scored_whole_and_only_its_rest_is_trained(previewed):
    rows = [
        {"prompt": chat("2 + 3?", r"It is \boxed{"), "answer": 5},
        {"prompt": chat("2 + 3?", "<think>So"), "answer": 5},
    ]
    assert [row["reward"] for row in previewed(rows, answer="5}, not 6")["rows"]] == [1, 0]
    (row,) = previewed([{"prompt": chat("2 + 3?", "It is"), "response": " 5."}], sft=True)["rows"]
    assert row["prompt"].endswith("assistant\nIt is") and row["trained"] == [" 5.<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "prefill", "rest", "trained"),
    [
        ("qwen3", "<think>Let me", " go</think>4", " go\n</think>\n\n4<|im_end|>"),
        ("olmo3_think", "So", " 4", f" 4{EOS}"),
    ],
)
def test_sft_goes_on_from_a_prefill_as_generation_would(previewed, template, prefill, rest, trained):
    rows = [{"prompt": chat("2 + 2?", prefill), "response": rest}]
    (taught,), (asked,) = (previewed(rows, sft=sft, template=template)["rows"] for sft in (True, False))
    assert (taught["prompt"], taught["trained"]) == (asked["prompt"], [trained])


def test_a_second_call_that_the_template_would_drop_is_refused(previewed):
    calls = [{"type": "function", "function": {"name": "weather", "arguments": {"at": at}}} for at in ("Paris", "Rome")]
    messages = [*chat("a"), {"role": "assistant", "content": "", "tool_calls": calls}]
    with pytest.raises(InputError, match="leaves out a call to weather"):
        previewed([{"messages": messages}], sft=True, template="gptoss")


def test_a_misspelt_template_argument_and_an_answer_inside_reasoning_draw_notices(previewed):
    keys = "data.chat_template_args={enable_thinkng: false}"
    misspelt, unread = previewed([{"prompt": "a", "answer": 4}], keys, answer="4", template="qwen3_5_think")["notices"]
    assert misspelt.endswith("enable_thinkng; did you mean enable_thinking?") and "write </think> before" in unread


SKIPS_SYSTEM = CHATML.replace("in messages", "in messages if m.role != 'system'")


@pytest.mark.parametrize("template", [SKIPS_SYSTEM, "gemma", "mistral_v3", "{# tools #}" + CHATML], ids=range(4))
def test_tools_and_a_system_message_reach_the_prompt(previewed, template):
    rows = [{"system": "Be brief.", "prompt": "2 + 3?", "answer": 5}]
    (row,) = previewed(rows, "agent={tools: calculator, max_turns: 2}", template=template)["rows"]
    assert all(text in row["prompt"] for text in ("Be brief.", '"name": "calculator"', "2 + 3?"))


GLM_CALL = "<tool_call>calculator<arg_key>expression</arg_key><arg_value>2 + 3</arg_value></tool_call>"


@pytest.mark.parametrize(
    ("template", "first", "read", "last"),
    [
        (
            "glm5",
            f"Hm.</think>{GLM_CALL}<|observation|>",
            "<tool_response>5</tool_response><|assistant|><think>",
            "</think>5<|user|>",
        ),
        (
            "glm5",
            f"Hm.</think>{GLM_CALL}<|user|>",
            "<|observation|><tool_response>5</tool_response><|assistant|><think>",
            "</think>5<|user|>",
        ),
        (
            "gemma4",
            '<|tool_call>call:calculator{expression:<|"|>2 + 3<|"|>}<tool_call|><|tool_response>',
            'response:calculator{value:<|"|>5<|"|>}<tool_response|>',
            "5<turn|>",
        ),
    ],
)
async def test_an_episode_runs_with_a_real_template(tmp_path, template, first, read, last):
    real_templates.save_tokenizer(real_templates.source(template), tmp_path)
    async with chats.Theatre(None, tmp_path, tools="calculator").running() as stage:
        trajectory = await stage.play([stage.tokenizer.encode(turn).tolist() for turn in (first, last)])
    assert stage.text(trajectory.response[~trajectory.sampled]) == read
    assert (chats.outputs(trajectory), trajectory.last_words, trajectory.finish) == (["5"], "5", "stop")


async def test_an_episode_continues_a_prefilled_call(tmp_path):
    async with chats.Theatre("qwen2.5", tmp_path, tools="calculator").running() as stage:
        begun, rest = (
            '<tool_call>{"name": "calculator",',
            ' "arguments": {"expression": "2 + 3"}}</tool_call><|im_end|>',
        )
        trajectory = await stage.play([rest, "5<|im_end|>"], question=chat("2 + 3?", begun))
    assert [message["role"] for message in trajectory.messages] == ["user", "assistant", "tool", "assistant"]
    assert stage.text(trajectory.prompt.tokens).endswith(begun) and chats.outputs(trajectory) == ["5"]


def test_a_template_whose_calls_no_parser_reads_is_refused(tmp_path):
    real_templates.save_tokenizer(
        "{{ tools }}" + CHATML.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls }}"), tmp_path
    )
    with pytest.raises(InputError, match=r"set agent\.parser"):
        parser_for(Tokenizer(tmp_path, {}).turns)


AWKWARD = {"code": 'print("a: {b}, \\n")\n  x = [1]', "count": 3, "nested": {"on": True, "items": [1.5, None, "x"]}}
KINDS = {"code": "string", "count": "integer", "nested": "object"}


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_coder",
        "glm5",
        "deepseekv4_1_flash",
        "gemma4_v5",
        "olmo3_instruct",
        "mistral_medium_3_5",
        "inkling",
        "muse_spark",
    ],
)
def test_two_calls_with_awkward_arguments_are_read_back(name):
    tokenizer, theirs = real_templates.tokenizers_for(name)
    properties = {key: {"type": kind, "description": "?"} for key, kind in KINDS.items()}
    tools = [
        {
            "type": "function",
            "function": {"name": "run", "description": "?", "parameters": {"type": "object", "properties": properties}},
        }
    ]
    calls = [
        {"id": f"c0000000{n}", "type": "function", "function": {"name": "run", "arguments": AWKWARD}} for n in (0, 1)
    ]
    messages = [*chat("QUESTION"), {"role": "assistant", "content": "", "tool_calls": calls}]
    turn = theirs.apply_chat_template(messages, tools=tools, tokenize=False).rpartition("QUESTION")[2].removesuffix(EOS)
    assert PARSERS[parser_for(tokenizer.turns)](turn, tools).calls == (Call("run", AWKWARD),) * 2
