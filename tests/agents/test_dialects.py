"""The real `anthropic` and `openai` clients on the endpoint, with and without streaming."""

import asyncio
import json

import anthropic
import numpy as np
import openai
import pytest

from megarl.agents.chat_format import ChatFormat
from megarl.agents.live_turn import LiveTurn
from megarl.agents.records import Message
from megarl.data.chat import probes
from megarl.errors import InputError
from megarl.sample import Sample

import real_templates
from chats import Theatre, call
from programs import PROGRAMS

END = "<|im_end|>"
TURNS = [
    f"<think>\nthe plan\n</think>\n\nAdding the two.\n{call('add', {'a': 2, 'b': 3})}\n{call('add', {'a': 1})}{END}",
    f"<think>\nthen\n</think>\n\nthe sum is 5 < 6 \N{EURO SIGN}{END}",
]
QUESTION = [{"role": "user", "content": "2 + 3"}]
# It hands the episode's address to the test, and waits until the test has played.
LOOP = """
import asyncio

async def lend(chat):
    async with chat.endpoint() as address:
        await chat.prompt.extra_info["play"](address)
"""


@pytest.fixture(scope="module")
async def stage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dialects")
    (folder / "lend.py").write_text(LOOP)
    async with Theatre("qwen3", folder, loop=f"{folder}/lend.py:lend", max_turns=4).running() as stage:
        yield stage


async def played(stage, turns, play):
    """Run `play(openai_client, anthropic_client)` as an episode."""

    async def with_clients(address):
        url, key = address
        async with (
            openai.AsyncOpenAI(base_url=url, api_key=key, max_retries=0) as gpt,
            anthropic.AsyncAnthropic(base_url=url.removesuffix("/v1"), api_key=key, max_retries=0) as claude,
        ):
            await play(gpt, claude)

    trajectory = await stage.play(turns, play=with_clients)
    assert trajectory.failure == ""
    return trajectory


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
async def test_an_unchanged_programs_tool_episode_is_one_sequence_of_the_sampled_tokens(name, tmp_path):
    (tmp_path / "agent.py").write_text(PROGRAMS[name])
    command, client = ["python", f"{tmp_path}/agent.py"], "anthropic" if "anthropic" in name else "openai"
    async with Theatre("qwen3", tmp_path, command=command, client=client).running() as stage:
        trajectory = await stage.play(TURNS)
    assert (trajectory.failure, trajectory.finish, trajectory.restarts) == ("", "stop", ())
    (segment,), last = Sample.of(trajectory).segments(), stage.script.requests[-1]
    sent = np.append(last.prompt, stage.script.completions[-1].tokens)
    assert np.append(segment.prompt, segment.response).tolist() == sent.tolist()
    assert trajectory.response[trajectory.sampled].tolist() == [t for c in stage.script.completions for t in c.tokens]
    assert "Be exact.\n<tools>add;" in stage.text(trajectory.prompt.tokens)
    outputs = "<tool_response>\n5\n</tool_response>\n<tool_response>\n1\n</tool_response>"
    assert outputs in stage.text(trajectory.response[~trajectory.sampled])


async def test_a_program_keeps_its_own_key_for_the_client_that_is_not_trained(tmp_path, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "for the simulated user")
    command = ["sh", "-c", 'echo "$ANTHROPIC_API_KEY, ${ANTHROPIC_BASE_URL:-at home}"; false']
    monkeypatch.delenv("ANTHROPIC_BASE_URL", raising=False)
    async with Theatre("qwen3", tmp_path, command=command).running() as stage:
        assert (await stage.play([])).failure.endswith("for the simulated user, at home")


async def test_each_api_streams_a_turn_in_many_pieces_that_add_up_to_it(stage):
    expected = "then", "the sum is 5 < 6 \N{EURO SIGN}"

    async def play(gpt, claude):
        chunks = [c.choices[0].delta async for c in await gpt.chat.completions.create(**asked, messages=QUESTION)]
        events = [event async for event in await gpt.responses.create(**asked, input="2 + 3")]
        blocks = [e async for e in await claude.messages.create(**asked, messages=QUESTION, max_tokens=99)]
        deltas = [event.delta for event in blocks if event.type == "content_block_delta"]
        found = [
            ([getattr(c, "reasoning_content", "") for c in chunks], [c.content for c in chunks if c.content]),
            tuple([e.delta for e in events if e.type == f"response.{k}_text.delta"] for k in ("reasoning", "output")),
            ([getattr(d, "thinking", "") for d in deltas], [d.text for d in deltas if d.type == "text_delta"]),
        ]
        for thoughts, texts in found:
            assert ("".join(thoughts), "".join(texts)) == expected and len(texts) > 2
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert blocks[0].message.usage.input_tokens == events[-1].response.usage.input_tokens > 0

    asked = {"model": "m", "stream": True}
    await played(stage, TURNS[1:] * 3, play)


async def test_anthropics_stop_reasons_counts_and_errors(stage):
    async def play(_, claude):
        def ask(messages=QUESTION, **options):
            return claude.messages.create(**{"model": "m", "messages": messages, "max_tokens": 99} | options)

        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
        for options, cause in [
            ({"messages": [{"role": "user", "content": [image]}]}, "the run takes none"),
            ({"messages": [*QUESTION, {"role": "assistant", "content": "It is"}]}, "prefill"),
            ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0.type"),
            ({"messages": [{"role": "user", "content": "x" * 6000}]}, "prompt is too long"),
        ]:
            with pytest.raises(anthropic.BadRequestError, match=cause):
                await ask(**options)
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            await claude.with_options(api_key="guess").messages.create(model="m", messages=QUESTION, max_tokens=9)
        async with claude.messages.stream(model="m", messages=QUESTION, max_tokens=99, stop_sequences=["Seen:"]) as s:
            stopped = await s.get_final_message()
        assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
            "Do. ",
            "stop_sequence",
            "Seen:",
        )
        cut, empty = await ask(max_tokens=2), await ask()
        assert (cut.content[0].text, cut.stop_reason, cut.usage.output_tokens) == ("ab", "max_tokens", 2)
        assert (empty.content[0].text, empty.stop_reason) == ("", "end_turn")
        assert (await claude.messages.count_tokens(model="m", messages=QUESTION)).input_tokens == cut.usage.input_tokens

    await played(stage, [f"Do. Seen: 4{END}", f"abcd{END}", END], play)


async def test_a_stream_has_nothing_from_after_a_stop_string_in_the_reasoning(stage):
    async def play(gpt, _):
        stream = await gpt.chat.completions.create(model="m", messages=QUESTION, stream=True, stop="Seen:")
        assert [chunk async for chunk in stream if chunk.choices[0].delta.content] == []

    trajectory = await played(stage, [f"<think>\nwait for Seen: hm\n</think>\n\nThe answer is 5.{END}"], play)
    assert (trajectory.last_words, stage.text(trajectory.response)) == ("", "<think>\nwait for Seen:")


async def test_responses_refuses_what_only_openai_stores_and_reports_a_cut_turn(stage):
    async def play(gpt, _):
        for options, cause in [
            ({"previous_response_id": "resp_1"}, "previous_response_not_found"),
            ({"conversation": "conv_1"}, "conversation"),
            ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
            ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": ""}]}]}, "takes none"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                await gpt.responses.create(**{"model": "m", "input": "2 + 3"} | options)
        cut = await gpt.responses.create(model="m", input="2 + 3", max_output_tokens=2)
        assert (cut.output_text, cut.status, cut.incomplete_details.reason) == ("ab", "incomplete", "max_output_tokens")

    await played(stage, [f"abcd{END}"], play)


@pytest.mark.parametrize(
    "turn",
    [f"Trying. {call('add', '{')} Done.", "a thought</think>an answer", "one <think>two</think> three", '{"x": 1}'],
)
async def test_a_streamed_turn_that_changes_its_meaning_is_still_continued_exactly(stage, turn):
    async def play(gpt, _):
        options = {"model": "m", "tools": [{"type": "function", "function": {"name": "add", "parameters": {}}}]}
        stream = await gpt.chat.completions.create(messages=QUESTION, stream=True, **options)
        said = "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
        assert said.endswith(turn[-5:])
        await gpt.chat.completions.create(
            messages=[*QUESTION, {"role": "assistant", "content": said}, *QUESTION], **options
        )

    trajectory = await played(stage, [turn + END, f"ok{END}"], play)
    assert len(trajectory.turns) == 2 and trajectory.restarts == ()


async def test_a_stream_fails_if_its_turn_is_sampled_again_with_other_tokens_and_a_retry_gets_that_turn(stage):
    generate = stage.script.generate

    async def after_a_loss(request, on_tokens):
        on_tokens(stage.tokenizer.encode("lost text").tolist())
        await asyncio.sleep(0.05)
        return await generate(request)

    async def play(gpt, _):
        async def said():
            stream = await gpt.chat.completions.create(model="m", messages=QUESTION, stream=True)
            return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

        with pytest.raises(openai.APIError, match="an engine was lost"):
            await said()
        assert await said() == "new text"

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stage.script, "generate", after_a_loss, raising=False)
        assert len((await played(stage, [f"new text{END}"], play)).turns) == 1


@pytest.mark.parametrize("name", real_templates.NAMES)
async def test_no_real_templates_markup_is_streamed_as_text(name):
    tokenizer, _ = real_templates.tokenizers_for(name)
    ends = tokenizer.end_tokens(with_calls=True)
    chat_format = ChatFormat(tokenizer, "auto", ends)
    context = chat_format.opening([probes.USER_MESSAGE], probes.TOOLS)
    answer = {"role": "assistant", "content": "So 1 < 2, in [brackets].", "reasoning_content": "Let me think."}
    for message in (answer, probes.TOOL_CALL_MESSAGE):
        tokens = tokenizer.encode(tokenizer.turns.written([probes.USER_MESSAGE], message, probes.TOOLS).text).tolist()
        tokens = np.array(tokens[: next((i + 1 for i, t in enumerate(tokens) if t in ends), None)], np.int32)
        whole, live = chat_format.parse_turn(context, tokens, probes.TOOLS, errors_as_text=True), LiveTurn()
        for count in range(1, len(tokens)):
            part = chat_format.settled_part(context, probes.TOOLS, (), None, tokens[:count])
            assert whole.content.startswith(part.content) and whole.reasoning.startswith(part.reasoning), json.dumps(
                [part.content, part.reasoning, whole.content]
            )
            live.see(lambda _, part=part: part, tokens[:count].tolist())
        assert live.finished(tokens, whole) == whole
        assert message is not answer or live.shown != Message("")


async def test_an_address_that_the_machine_lacks_is_refused(tmp_path):
    theatre = Theatre("qwen3", tmp_path, command=["true"], endpoint_address="192.0.2.1")
    with pytest.raises(InputError, match=r"cannot listen on agent\.endpoint_address=192\.0\.2\.1"):
        async with theatre.running():
            pass
