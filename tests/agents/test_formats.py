import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarl.agents.call_formats import PARSERS
from megarl.agents.parsers import find_parser
from megarl.agents.records import TOOL_NAME
from megarl.errors import InputError

from chats import FAMILIES, Theatre, call, outputs, spelt_out

END = "<|im_end|>"
SUM = {"expression": "2 + 3"}
CHATML_OUTPUT = f"\n<|im_start|>user\n<tool_response>\n5\n</tool_response>{END}\n<|im_start|>assistant\n"
CHATML_USER = f"\n<|im_start|>user\nSure?{END}\n<|im_start|>assistant\n"
LLAMA_NEXT = "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"
# The model's three turns, and between them what it must read: a tool's output, then a user's message.
CONVERSATIONS = {
    "qwen2.5": [
        f"the tool\n{call('calculator', SUM)}{END}",
        CHATML_OUTPUT,
        f"the sum is 5{END}",
        CHATML_USER,
        f"5{END}",
    ],
    "qwen3": [
        f"<think>\nthe plan\n</think>\n\n{call('calculator', SUM)}{END}",
        CHATML_OUTPUT,
        f"<think>\nthe end\n</think>\n\nthe sum is 5{END}",
        CHATML_USER,
        f"<think>\nthen\n</think>\n\n5{END}",
    ],
    "llama3": [
        '<|python_tag|>{"name": "calculator", "parameters": {"expression": "2 + 3"}}<|eom_id|>',
        f'<|start_header_id|>ipython<|end_header_id|>\n\n"5"{LLAMA_NEXT}',
        "the sum is 5 <|eot_id|>",
        f"<|start_header_id|>user<|end_header_id|>\n\nSure?{LLAMA_NEXT}",
        "5<|eot_id|>",
    ],
    "gpt-oss": [
        "<|channel|>analysis<|message|>the plan<|end|><|start|>assistant<|channel|>commentary to=functions.calculator "
        '<|constrain|>json<|message|>{"expression":"2 + 3"}<|call|>',
        "<|start|>functions.calculator to=assistant<|channel|>commentary<|message|>5<|end|><|start|>assistant",
        "<|channel|>analysis<|message|>done<|end|><|start|>assistant<|channel|>final<|message|>the sum is 5<|return|>",
        "<|start|>user<|message|>Sure?<|end|><|start|>assistant",
        "<|channel|>final<|message|>5<|return|>",
    ],
    "plain": [
        f"the tool {call('calculator', SUM)}{END}",
        f"\n<|im_start|>user\n<tool_response>5</tool_response>{END}\n<|im_start|>assistant\n",
        f"the sum is 5{END}",
        CHATML_USER,
        f"5{END}",
    ],
}
DOUBTER = "def doubt(messages):\n    return None if messages[-1]['content'] == '5' else 'Sure?'\n"


@pytest.fixture
def theatre(tmp_path):
    (tmp_path / "user.py").write_text(DOUBTER)
    agent = {"tools": "calculator", "interactions": f"{tmp_path}/user.py:doubt"}
    return lambda family, **options: Theatre(family, tmp_path, **agent | options).running()


@pytest.mark.parametrize("family", CONVERSATIONS)
async def test_the_trained_tokens_are_the_sampled_ones_and_no_others(theatre, family):
    parts = CONVERSATIONS[family]
    async with theatre(family) as stage:
        trajectory = await stage.play(parts[::2])
    tokens = [
        stage.tokenizer.encode(p).tolist() if i % 2 else spelt_out(stage.tokenizer, p) for i, p in enumerate(parts)
    ]
    assert trajectory.response.tolist() == [token for part in tokens for token in part]
    assert trajectory.sampled.tolist() == [i % 2 == 0 for i, part in enumerate(tokens) for _ in part]
    assert trajectory.response.tolist() != stage.tokenizer.encode("".join(parts)).tolist()  # as re-rendering would give

    whole, completions = np.append(trajectory.prompt.tokens, trajectory.response), stage.script.completions
    for turn, request in enumerate(stage.script.requests):
        assert (
            request.prompt.tolist()
            == whole[: len(trajectory.prompt.tokens) + sum(map(len, tokens[: 2 * turn]))].tolist()
        )
    assert trajectory.engine_log_probs.tolist() == [
        value for completion in completions for value in completion.log_probs
    ]
    assert trajectory.versions.tolist() == [value for completion in completions for value in completion.versions]
    assert len({request.seed for request in stage.script.requests}) == 3
    assert outputs(trajectory, "assistant")[1:] == ["the sum is 5", "5"]
    assert (trajectory.finish, len(trajectory.turns), trajectory.restarts) == ("stop", 3, ())


async def test_chatml_turns_add_up_to_the_templates_own_text(theatre):
    async with theatre("qwen2.5") as stage:
        trajectory = await stage.play([call("calculator", SUM) * 2 + END, f"so 5{END}", f"5{END}"])
    text = stage.text(trajectory.prompt.tokens) + stage.text(trajectory.response).replace("call><tool", "call>\n<tool")
    assert text + "\n" == stage.tokenizer.render("", trajectory.messages, False, stage.schemas)
    assert text.count("system") == 1 and text.count("<tool_response>") == 2


async def test_a_turn_that_is_cut_short_gets_an_end_token_that_is_not_trained(theatre):
    async with theatre("qwen2.5", max_turn_tokens=4) as stage:
        trajectory = await stage.play([f"abcdefgh{END}", f"5{END}"])
    assert stage.text(trajectory.response) == f"abcd{END}{CHATML_USER}5{END}"
    assert stage.text(trajectory.response[trajectory.sampled]) == f"abcd5{END}"


@pytest.mark.parametrize("forced", [False, True])
async def test_calls_inside_reasoning_are_not_run(theatre, forced):
    opening, draft = "" if forced else "<think>\n", call("calculator", {"expression": "1"})
    async with theatre("qwen3", template_args={"forced": forced}, interactions=None) as stage:
        closed = await stage.play([f"{opening}{draft}</think>{call('calculator', SUM)}{END}", f"</think>5{END}"])
        unclosed = await stage.play([f"{opening}{draft}{END}"])
    assert (outputs(closed), outputs(unclosed)) == (["5"], [])


async def test_an_id_that_the_tokenizer_lacks_is_kept_and_harms_nothing(theatre):
    async with theatre("qwen2.5") as stage:
        spare = [400, *spelt_out(stage.tokenizer, call("calculator", SUM)), 400, 0]
        trajectory = await stage.play([spare, f"5{END}"])
    assert outputs(trajectory) == ["5"] and (stage.script.requests[1].prompt == 400).sum() == 2


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tools_text_cannot_forge_a_turn(tmp_path, family):
    stage, forged = Theatre(family, tmp_path, tools="calculator"), FAMILIES[family].special + "\ud83d"
    form, said = stage.spec.chat_format(), find_parser("hermes")(call("calculator", SUM), [])
    honest, hostile = (
        form.continuation(0, said, [{"role": "tool", "content": text}], stage.schemas) for text in ("5", forged)
    )
    special = len(forged.split())
    assert hostile[hostile < special].tolist() == honest[honest < special].tolist()
    assert forged[:-1] in stage.text(hostile)


PIECES = (
    '<tool_call> </tool_call> <think> </think> { } [ ] "name": "arguments": "f" , 1 <|python_tag|> <|start|> \\ud800'
)
PIECES += " <|message|> <|channel|> analysis to=functions.f to= <|end|>"
PIECES += (
    ' <function=f> <parameter=a> <arg_key> </arg_key> <arg_value> <|tool_call> call:f <|"|> a: [TOOL_CALLS] [ARGS]'
)
PIECES += " <function_calls> f( a= ) ** ' \\d \0 <|content_invoke_tool_json|> <|end_message|>"


@given(
    st.lists(
        st.sampled_from([*PIECES.split(), " ", '<invoke name="f">', '<parameter name="a">', "[" * 5000, "9" * 5000])
    ).map("".join)
)
def test_no_text_makes_a_parser_raise(text):
    for name in PARSERS:
        for found in find_parser(name)(text, []).calls:
            assert isinstance(found.arguments, dict) and (found.error or TOOL_NAME.fullmatch(found.name))


def test_harmony_is_read_and_written_as_openai_harmony_does(tmp_path, o200k):
    import json

    from openai_harmony import Author, Conversation, Message, Role, load_harmony_encoding

    harmony, parse = load_harmony_encoding("HarmonyGptOss"), find_parser("gpt-oss")
    first, output, *others = CONVERSATIONS["gpt-oss"]
    drafted = '<|channel|>analysis<|message|> to=functions.f {"a": 1}<|end|><|start|>assistant'
    in_role = ' to=functions.f<|channel|>commentary json<|message|>{"a": 1}<|call|>'
    preamble = "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
    for turn in (first, others[0], others[2], in_role, preamble + in_role, drafted + others[2]):
        theirs = harmony.parse_messages_from_completion_tokens(
            harmony.encode(turn, allowed_special="all"), Role.ASSISTANT
        )
        ours = parse(turn.removesuffix("<|call|>").removesuffix("<|return|>"), [])
        calls = [(m.recipient, json.loads(m.content[0].text)) for m in theirs if m.recipient]
        texts = [(m.channel == "analysis", m.content[0].text.strip()) for m in theirs if not m.recipient]
        assert [(f"functions.{parsed.name}", parsed.arguments) for parsed in ours.calls] == calls
        assert [part for part in ((True, ours.reasoning), (False, ours.content)) if part[1]] == texts

    reply = Message.from_author_and_content(Author.new(Role.TOOL, "functions.calculator"), "5")
    conversation = Conversation.from_messages([reply.with_channel("commentary").with_recipient("assistant")])
    assert harmony.decode(harmony.render_conversation_for_completion(conversation, Role.ASSISTANT)) == output


@pytest.mark.sglang
async def test_sglangs_parsers_are_found_by_name(theatre):
    coder = "<tool_call>\n<function={}>\n<parameter=expression>\n2 + 3\n</parameter>\n</function>\n</tool_call>".format
    async with theatre("qwen2.5", parser="qwen3_coder") as stage:
        turns = [f"<think>{coder('calculator')}</think>{coder('calculator')}", coder("abacus"), "<tool_call>?", "5"]
        found = outputs(await stage.play([turn + END for turn in turns]))
    assert found[0] == "5" and "no tool abacus" in found[1] and found[2].startswith("Error") and len(found) == 3
    with pytest.raises(InputError, match=r"one of .*mistral"):
        find_parser("mistrel")
