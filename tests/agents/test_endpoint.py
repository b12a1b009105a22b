import asyncio

import numpy as np
import psutil
import pytest

from megarl.sample import Sample

from chats import Theatre, call

END = "<|im_end|>"
TURNS = [
    f"<think>\nthe plan\n</think>\n\n{call('add', {'a': 2, 'b': 3})}{END}",
    f"<think>\nthen\n</think>\n\nthe sum is 5{END}",
]
# It knows nothing of megarl.
PROGRAM = """
import json, os, sys, time
from openai import OpenAI

question, client = sys.stdin.read(), OpenAI()
assert sys.argv[1] == question == json.load(open(os.environ["MEGARL_ROW_FILE"]))["messages"][0]["content"]
if question == "crash":
    raise RuntimeError("my own bug")
tools = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
messages = [{"role": "system", "content": "Be exact."}, {"role": "user", "content": question}]
while True:
    message = client.chat.completions.create(model="gpt", messages=messages, tools=tools).choices[0].message
    if not message.tool_calls:
        break
    messages.append(message)
    for call in message.tool_calls:
        total = sum(json.loads(call.function.arguments).values())
        messages.append({"role": "tool", "tool_call_id": call.id, "content": str(total)})
time.sleep(600 * (question == "hang"))
"""
LOOPS = """
import asyncio, openai, pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

def user(text):
    return {"role": "user", "content": text}

async def ask(client, messages, **options):
    return (await client.chat.completions.create(model="m", messages=messages, **options)).choices[0]

def with_client(loop):
    async def wrapped(chat):
        async with chat.endpoint() as (url, key), openai.AsyncOpenAI(base_url=url, api_key=key) as client:
            assert url.startswith("http://127.0.0.1:")
            await loop(client, chat.messages)
        async with openai.AsyncOpenAI(base_url=url, api_key=key) as late:
            with pytest.raises(openai.AuthenticationError):
                await ask(late, chat.messages)
    return wrapped

@with_client
async def rewriting(client, opening):
    said = {"role": "assistant", "content": (await ask(client, opening)).message.content + "\\n"}
    await ask(client, [*opening, said, user([{"type": "text", "text": "Sure?"}])])
    await ask(client, [*opening, {"role": "assistant", "content": "edited"}, user("Sure?")])
    await ask(client, [user("Summary")])

@with_client
async def features(client, opening):
    assert [model.id async for model in client.models.list()] == ["policy"]
    with pytest.raises(openai.BadRequestError, match="context_length_exceeded"):
        await ask(client, [user("x" * 6000)])
    tools = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
    options, stream = {"stream": True, "stream_options": {"include_usage": True}}, ChatCompletionStreamState()
    async for chunk in await client.chat.completions.create(model="m", messages=opening, tools=tools, **options):
        stream.handle_chunk(chunk)
    final = stream.get_final_completion()
    assert final.choices[0].message.tool_calls[0].function.arguments == '{"a": 2, "b": 3}' and final.usage.total_tokens
    stopped = await ask(client, opening, stop="Seen:")
    assert (stopped.message.content, stopped.finish_reason) == ("Do it. ", "stop")
    cut = await ask(client, [*opening, stopped.message, user("Seen: 5")], max_tokens=2)
    assert (cut.message.content, cut.finish_reason) == ("ab", "length")
    image = user([{"type": "image_url", "image_url": {"url": ""}}])
    for messages, options in (([], {}), (opening, {"n": 2}), ([image], {})):
        with pytest.raises(openai.BadRequestError):
            await ask(client, messages, **options)
    with pytest.raises(openai.AuthenticationError):
        await ask(client.with_options(api_key="guess"), opening)
"""


@pytest.fixture(scope="module")
async def stage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    (folder / "agent.py").write_text(PROGRAM)
    (folder / "clients.py").write_text(LOOPS)
    loops = {name: f"{folder}/clients.py:{name}" for name in ("rewriting", "features")}
    theatre = Theatre("qwen3", folder, command=["python", f"{folder}/agent.py", "{prompt}"], loops=loops, max_turns=4)
    async with theatre.running() as stage:
        stage.folder = folder
        yield stage


def assert_segments_end_as_requests_did(stage, trajectory, last_requests):
    for segment, index in zip(Sample.of(trajectory).segments(), last_requests, strict=True):
        sent = np.append(stage.script.requests[index].prompt, stage.script.completions[index].tokens)
        assert np.append(segment.prompt, segment.response).tolist() == sent.tolist()
    assert trajectory.response[trajectory.sampled].tolist() == [t for c in stage.script.completions for t in c.tokens]


@pytest.mark.slow
async def test_an_unchanged_program_becomes_one_sequence_of_exact_tokens(stage):
    trajectory = await stage.play(TURNS, question="2 + 3; $(rm it) `x`")
    assert (trajectory.failure, trajectory.finish, trajectory.last_words) == ("", "stop", "the sum is 5")
    assert_segments_end_as_requests_did(stage, trajectory, [1])
    assert "Be exact.\n<tools>add;" in stage.text(trajectory.prompt.tokens) and trajectory.prompt.ground_truth == "5"
    assert "<tool_response>\n5\n" in stage.text(trajectory.response[~trajectory.sampled])


@pytest.mark.slow
async def test_a_program_that_crashes_fails_unless_a_limit_made_it(stage):
    crashed, endless = await stage.play([], question="crash"), await stage.play(TURNS[:1] * 9)
    assert crashed.finish == "error" and "status 1" in crashed.failure and "my own bug" in crashed.failure
    assert (endless.finish, endless.failure, len(endless.turns)) == ("turns", "", 4)


@pytest.mark.slow
async def test_a_models_mistakes_reach_a_program_as_they_would_from_a_server(stage):
    unreadable = await stage.play([call("add", "{") + END])
    assert (unreadable.failure, unreadable.last_words) == ("", call("add", "{"))
    command = ["python", f"{stage.folder}/agent.py", "{prompt}"]
    async with Theatre("qwen3", stage.folder, command=command, score_crashes=True).running() as lenient:
        crashed = await lenient.play([call("add", {"a": "text"}) + END])
    assert (crashed.failure, crashed.finish) == ("", "error")


@pytest.mark.slow
async def test_a_program_that_hangs_is_killed_at_the_episodes_deadline(stage):
    command = ["python", f"{stage.folder}/agent.py", "{prompt}"]
    async with Theatre("qwen3", stage.folder, command=command, timeout_s=12).running() as hasty:
        trajectory = await hasty.play(TURNS[1:], question="hang")
        await asyncio.sleep(0.5)
        assert not [p for p in psutil.process_iter(["cmdline"]) if command[1] in str(p.info["cmdline"])]
    assert (trajectory.finish, trajectory.failure, len(trajectory.turns)) == ("error", "", 1)


async def test_a_rewritten_history_becomes_a_further_segment(stage):
    trajectory = await stage.play([TURNS[1]] * 4, loop="rewriting")
    assert trajectory.failure == ""
    assert_segments_end_as_requests_did(stage, trajectory, [1, 2, 3])
    shares_prompt = [segment.prompt is trajectory.prompt.tokens for segment in Sample.of(trajectory).segments()]
    assert shares_prompt == [True, True, False]


async def test_streams_stop_texts_limits_and_keys_work_as_the_client_expects(stage):
    trajectory = await stage.play([TURNS[0], f"Do it. Seen: made up{END}", f"abcd{END}"], loop="features")
    assert (trajectory.failure, trajectory.finish) == ("", "length")
    second = Sample.of(trajectory).segments()[1]
    assert stage.text(second.response[second.mask]) == "Do it. Seen:ab"
