import asyncio
import socket
import subprocess
import sys
import time

import psutil
import pytest

from megarl.agents.chat_format import ChatFormat
from megarl.agents.tools.built_in import calculator
from megarl.agents.tools.toolbox import Toolbox, describe_tools
from megarl.cluster.network import accepts_connections
from megarl.config.agent import AgentConfig, SandboxConfig
from megarl.errors import InputError
from megarl.sample import Sample
from megarl.trajectory import ROW_FIELDS

from chats import Theatre, call, outputs

pytestmark = pytest.mark.slow

END = "<|im_end|>"
TOOLS = '''
import asyncio, os, sqlite3, sys, threading, time
from typing import Literal
from megarl.agents import Reply

def weather(city: str, days: int = 1, unit: Literal["c", "f"] = "c", *, station: str, ground_truth) -> dict:
    """The forecast.

    Args:
        city: Where.
    """
    return {"city": city, "days": days + 1, "station": station, "truth": ground_truth}

def trouble(kind: str) -> str:
    if kind == "raise": raise KeyError("x" * 10**6)
    if kind == "sleep": time.sleep(600)
    if kind == "nap": time.sleep(0.7)
    while kind == "spin": pass
    if kind == "hold": 9**9**9  # never lets go of the interpreter
    if kind == "crash": os._exit(1)
    if kind == "greed": [0] * 10**17
    if kind == "exit": sys.exit(3)
    return "x" * 5_000_000 if kind == "flood" else kind

def stuck(forever: bool) -> str:
    if forever: time.sleep(600)
    return str(threading.active_count())

async def wait(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return f"{seconds:g}"

class Till:
    """Adds to a total."""
    def __init__(self, ground_truth, log, start=0):
        self.goal, self.log, self.db = int(ground_truth), log, sqlite3.connect(":memory:")
        self.total = 10 // (start + 1) * 0 + start
    def __call__(self, amount: int) -> Reply:
        if amount == 666: os._exit(1)
        self.total = self.db.execute("select ? + ?", (self.total, amount)).fetchone()[0]
        return Reply(str(self.total), reward=-0.25, done=self.total == self.goal, metrics={"added": amount})
    def reward(self):
        return 2.0 * (self.total == self.goal)
    async def close(self):
        print(self.total, file=open(self.log, "a"), flush=True)

class Guess:
    def __init__(self, secret):
        self.secret = secret
    async def __call__(self, messages):
        guess = int(messages[-1]["content"])
        return Reply(reward=1, done=True) if guess == self.secret else Reply("higher", reward=-0.5)

def verls(messages):
    return True, "well done", 1.0, {}

def untyped(x): ...
class Mute: ...
'''
LOOPS = """
import asyncio

async def summarise(chat):
    first = await chat.generate()
    chat.reward(0.5)
    chat.restart([{"role": "user", "content": f"You said {first.content}. Again?"}])
    await chat.generate()

async def broken(chat):
    await chat.generate()
    {}["oops"]

async def leaving(chat):
    await chat.generate()
    raise SystemExit(0)

async def flooding(chat):
    await chat.generate()
    chat.restart([{"role": "user", "content": "a b " * 4_000_000}])
    await chat.generate()

async def slow(chat):
    await chat.generate()
    await asyncio.sleep(600)

async def stubborn(chat):
    try:
        await chat.generate()
    except Exception:
        pass

async def careless(chat):
    try:
        while True:
            await chat.generate()
    except Exception:
        chat.reward(misspelt)

def plain(chat): ...
"""
SERVER = '''
import os, sys
from mcp.server.mcpserver import MCPServer

server = MCPServer("test", log_level="CRITICAL")

@server.tool()
def divide(a: int, b: int) -> str:
    """Divide."""
    return f"{a // b}{os.environ.get('UNIT', '')}"

@server.tool()
def crash() -> str:
    os._exit(1)

@server.tool()
async def freeze() -> str:
    __import__("time").sleep(600)

@server.tool()
def hidden() -> str:
    return ""

server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
'''


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    for name, source in {"tools": TOOLS, "loops": LOOPS, "server": SERVER}.items():
        (folder / f"{name}.py").write_text(source)
    return folder


@pytest.fixture(scope="module")
async def stage(folder):
    tools = [{"use": f"{folder}/tools.py:weather", "config": {"station": "north"}}, "calculator"]
    tools += [f"{folder}/tools.py:trouble", f"{folder}/tools.py:wait"]
    loops = {
        name: f"{folder}/loops.py:{name}"
        for name in ("summarise", "broken", "leaving", "flooding", "stubborn", "careless")
    }
    limits = {"max_turns": 3, "max_parallel_calls": 2, "tool_timeout_s": 2, "max_tool_output_chars": 200}
    before = set(psutil.Process().children(recursive=True))
    async with Theatre("qwen2.5", folder, tools=tools, loops=loops, **limits).running() as stage:
        yield stage
    assert not [p for p in set(psutil.Process().children()) - before if "megarl.cluster.child" in str(p.cmdline())]


async def one_call_each(stage, *calls):
    """Concurrent episodes, each of which makes one of these calls and then answers."""
    stage.script.turns = lambda seen: f"5{END}" if "tool_response" in seen else calls[int(seen.split("#")[1])] + END
    return await asyncio.gather(*(stage.run(stage.episode(f"#{i}#", i)) for i in range(len(calls))))


async def test_a_functions_signature_is_its_schema(stage):
    properties = {
        "city": {"type": "string", "description": "Where."},
        "days": {"type": "integer", "default": 1},
        "unit": {"type": "string", "enum": ["c", "f"], "default": "c"},
    }
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    assert stage.schemas[0]["function"] == {"name": "weather", "description": "The forecast.", "parameters": parameters}
    (trajectory,) = await one_call_each(stage, call("weather", {"city": "Oslo", "days": "2"}))
    assert outputs(trajectory) == ['{"city": "Oslo", "days": 3, "station": "north", "truth": "5"}']


async def test_whatever_a_call_does_becomes_a_bounded_error_and_the_episode_goes_on(stage):
    cases = {
        call("weather", '{"city": '): "not valid JSON",
        "<tool_call>[1]": "must be a JSON object",
        call("weather", ["Oslo"]): "must be a JSON object",
        call("weather", '{"a":' * 100 + "1" + "}" * 100): "at most 32 deep",
        call("weather", {"city": "Oslo", "ground_truth": 1}): "ground_truth: Extra inputs",
        call("weather", {"days": "soon"}): "city: Field required; days:",
        call("abacus", {}): "no tool abacus; there is weather, calculator",
        call(END[:-1], {}): "not the name of a tool",
        call("calculator", {"expression": "1/0"}): "ZeroDivisionError",
        call("trouble", {"kind": "raise"}): "KeyError",
        call("trouble", {"kind": "exit"}): "SystemExit",
        call("trouble", {"kind": "flood"}): "4999800 characters left out",
        call("trouble", {"kind": "sleep"}): "still running after 2 s",
        call("trouble", {"kind": "spin"}): "still running after 2 s",
        call("wait", {"seconds": 600}): "still running after 2 s",
    }
    for trajectory, expected in zip(await one_call_each(stage, *cases), cases.values(), strict=True):
        (output,) = outputs(trajectory)
        assert expected in output and len(output) < 240
        assert (trajectory.finish, trajectory.failure, trajectory.last_words) == ("stop", "", "5")
        assert trajectory.episode_metrics == {"tool_calls": 1, "tool_errors": 1, "timed_out": 0}


@pytest.mark.parametrize(
    ("kind", "expected"), [("crash", "process died"), pytest.param("hold", "still running", marks=pytest.mark.full)]
)
async def test_a_call_that_takes_its_process_down_harms_no_other(stage, kind, expected):
    found = await one_call_each(stage, *(call("trouble", {"kind": behaviour}) for behaviour in ("nap", kind, "nap")))
    first, guilty, last = (outputs(trajectory)[0] for trajectory in found)
    assert (first, last) == ("nap", "nap") and expected in guilty
    assert [trajectory.failure for trajectory in found] == [""] * 3


async def test_a_call_that_asks_for_absurd_memory_costs_no_process(stage):
    (trajectory,) = await one_call_each(stage, call("trouble", {"kind": "greed"}))
    assert outputs(trajectory)[0].startswith("Error: MemoryError")


async def test_calls_that_never_return_leave_a_bounded_number_of_threads(folder):
    config = AgentConfig(tools=[f"{folder}/tools.py:stuck"], tool_timeout_s=0.3)
    tools, threads = Toolbox(config, SandboxConfig(), describe_tools(config, SandboxConfig())), []

    def called(forever):
        return tools.call_function(0, dict.fromkeys(ROW_FIELDS), "stuck", {"forever": forever})

    try:
        for count in (128, 128, 4):
            assert all(reply.error for reply in await asyncio.gather(*(called(True) for _ in range(count))))
            threads.append(int((await called(False)).text))
    finally:
        tools.stop()
    assert threads[0] > 128 and threads[1] > 256 and threads[2] < 10


async def test_parallel_calls_keep_their_order_and_their_limit(stage):
    (trajectory,) = await one_call_each(stage, "".join(call("wait", {"seconds": s}) for s in (0.2, 0, 0.1)))
    assert outputs(trajectory) == ["0.2", "0", "Error: only 2 call(s) are run in a turn"]


async def test_an_episode_ends_at_its_limits_and_never_on_an_observation(stage):
    again = call("calculator", {"expression": "1"}) + END
    by_turns = await stage.play([again] * 9)
    assert (by_turns.finish, len(by_turns.turns)) == ("turns", 3)
    for budget, turns in ((len(again) + 10, 1), (len(again) + 80, 2)):
        by_tokens = await stage.play([again] * 9, max_tokens=budget)
        assert (by_tokens.finish, len(by_tokens.turns), len(outputs(by_tokens))) == ("length", turns, 1)
        assert len(by_tokens.response) <= budget and by_tokens.sampled[-1]
    assert by_turns.sampled[-1]


async def test_a_row_picks_a_loop_of_ones_own_which_may_start_a_new_history(stage):
    trajectory = await stage.play([f"four{END}", f"five{END}"], loop="summarise")
    first, second = Sample.of(trajectory).segments()
    for segment, request, said in zip((first, second), stage.script.requests, ("four", "five"), strict=True):
        assert segment.prompt.tolist() == request.prompt.tolist() and stage.text(segment.response) == said + END
    assert "You said four" in stage.text(second.prompt)
    assert trajectory.turns == ((5, 0.5), (10, 0)) and trajectory.last_words == "five"


async def test_a_huge_message_ends_its_episode_without_being_tokenised_whole(stage, monkeypatch):
    monkeypatch.setattr(ChatFormat, "opening", None)
    trajectory = await stage.play([f"4{END}"], loop="flooding")
    assert (trajectory.finish, trajectory.failure) == ("length", "")


async def test_a_loop_that_raises_spoils_its_episode_alone_but_an_engines_error_is_the_runs(stage):
    trajectory = await stage.play([f"4{END}"], loop="broken")
    assert trajectory.finish == "error" and "KeyError: 'oops'" in trajectory.failure and not trajectory.blameless
    assert "SystemExit: 0" in (await stage.play([f"4{END}"], loop="leaving")).failure
    assert "NameError" in (await stage.play([f"4{END}"] * 3, loop="careless")).failure
    with pytest.raises(IndexError):
        await stage.play([], loop="stubborn")


async def test_an_episode_that_runs_out_of_time_is_scored_as_it_stands(folder):
    async with Theatre("qwen2.5", folder, loop=f"{folder}/loops.py:slow", timeout_s=0.5).running() as stage:
        trajectory = await stage.play([f"4{END}"])
    assert (trajectory.finish, trajectory.failure, trajectory.episode_metrics["timed_out"]) == ("error", "", 1)


async def test_a_class_is_set_up_for_each_episode_and_gives_rewards(folder, tmp_path):
    till = {"use": f"{folder}/tools.py:Till", "name": "add", "config": {"log": str(tmp_path / "log")}}
    async with Theatre("qwen2.5", folder, tools=till).running() as stage:
        add = [call("add", {"amount": amount}) + END for amount in (2, 3, 666)]
        reached = await stage.play(add[:2])
        missed = await stage.play([add[0], f"no{END}"], tools_kwargs={"add": {"create_kwargs": {"start": 1}}})
        unbuilt = await stage.play(add, tools_kwargs={"add": {"start": -1}})
        lost = await stage.play([add[0], add[2]])
        after = await stage.play(add[:2])
    assert (outputs(reached), [turn.reward for turn in reached.turns]) == (["2", "5"], [-0.25, 1.75])
    assert (outputs(missed), [turn.reward for turn in missed.turns]) == (["3"], [-0.25, 0])
    assert reached.finish == "stop" and reached.episode_metrics["added"] == 5 and after.turns == reached.turns
    assert "setting up Till failed" in unbuilt.failure and "ZeroDivisionError" in unbuilt.failure
    assert "died" in lost.failure and lost.finish == "error" and lost.blameless and not unbuilt.blameless
    assert (tmp_path / "log").read_text().split() == ["5", "3", "5"]


async def test_an_interaction_answers_scores_and_ends(folder):
    async with Theatre("qwen2.5", folder, interactions=f"{folder}/tools.py:Guess").running() as stage:
        row = {"interaction_kwargs": {"name": "Guess", "secret": 3}}
        won = await stage.play([f"{number}{END}" for number in range(1, 9)], **row)
        broken = await stage.play([f"x{END}"], **row)
    assert [turn.reward for turn in won.turns] == [-0.5, -0.5, 1] and outputs(won, "user")[1:] == ["higher"] * 2
    assert "the interaction Guess failed" in broken.failure and "ValueError" in broken.failure


async def test_a_real_mcp_server_is_a_tool_and_comes_back_after_a_crash_or_a_hang(folder):
    server = {"mcp": ["python", f"{folder}/server.py"], "only": ["divide", "crash", "freeze"], "config": {"UNIT": "kg"}}
    divide = [call("divide", {"a": 12, "b": b}) + END for b in (4, 0, 6)]
    async with Theatre("qwen2.5", folder, tools=server, tool_timeout_s=15).running() as stage:
        faults = [call(name, {}) + END for name in ("crash", "freeze")]
        found = await stage.play([*divide[:2], faults[0], divide[2], faults[1], divide[0], f"5{END}"])
    assert [tool["function"]["name"] for tool in stage.schemas] == ["divide", "crash", "freeze"]
    assert stage.schemas[0]["function"]["parameters"]["required"] == ["a", "b"]
    assert [outputs(found)[i] for i in (0, 3, 5)] == ["3kg", "2kg", "3kg"] and found.episode_metrics["tool_errors"] == 3
    await asyncio.sleep(0.5)
    assert not [p for p in psutil.process_iter(["cmdline"]) if f"{folder}/server.py" in str(p.info["cmdline"])]


async def test_an_mcp_tools_empty_text_stays_empty(folder):
    server = {"mcp": ["python", f"{folder}/server.py"], "only": ["hidden"]}
    async with Theatre("qwen2.5", folder, tools=server, tool_timeout_s=15).running() as stage:
        assert outputs(await stage.play([call("hidden", {}) + END, f"5{END}"])) == [""]


async def test_an_mcp_server_is_reached_by_url(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    tools = {"mcp": f"http://127.0.0.1:{port}/mcp"}
    with pytest.raises(InputError, match="did not answer"):
        Theatre("qwen2.5", folder, tools=tools)
    with subprocess.Popen([sys.executable, folder / "server.py", str(port)]) as server:
        try:
            while not accepts_connections("127.0.0.1", port) and server.poll() is None:
                time.sleep(0.1)
            async with Theatre("qwen2.5", folder, tools=tools).running() as stage:
                assert outputs(await stage.play([call("divide", {"a": 12, "b": 4}) + END, f"3{END}"])) == ["3"]
        finally:
            server.kill()


async def test_the_python_tool_runs_in_the_sandbox(folder, program):
    program("bwrap")
    async with Theatre("qwen2.5", folder, sandbox=SandboxConfig(timeout_s=2), tools="python").running() as stage:
        codes = ("import os; print(os.getuid())", "print(1); 1/0", "while True: pass")
        found = await one_call_each(stage, *(call("python", {"code": code}) for code in codes))
    user, raised, endless = (outputs(trajectory)[0] for trajectory in found)
    assert user == "65534\n" and raised.startswith("1\nTraceback") and endless == "Error: it ran for over 2 s"


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        (["abacus"], "FILE.py:NAME or one of calculator, python"),
        (["calculator", "calculator"], "2 tools called calculator"),
        (["{}/tools.py:untyped"], "`x` needs a type"),
        (["{}/tools.py:Mute"], "needs a `__call__`"),
    ],
)
def test_a_tool_that_cannot_work_is_refused(folder, tools, message):
    with pytest.raises(InputError, match=message):
        describe_tools(AgentConfig(tools=[tool.format(folder) for tool in tools]), SandboxConfig())


async def test_an_interaction_of_another_shape_is_named(folder):
    with pytest.raises(InputError, match="must take the messages"):
        Theatre("qwen2.5", folder, interactions=f"{folder}/tools.py:weather")
    with pytest.raises(InputError, match="'web search' cannot name a tool"):
        Theatre("qwen2.5", folder, tools={"use": "calculator", "name": "web search"})
    async with Theatre("qwen2.5", folder, interactions=f"{folder}/tools.py:verls").running() as stage:
        assert "must return text" in (await stage.play([f"1{END}"])).failure


def test_a_loop_must_be_async(folder):
    with pytest.raises(InputError, match="async def"):
        Theatre("qwen2.5", folder, loop=f"{folder}/loops.py:plain")


def test_the_calculator_is_exact_and_does_nothing_else():
    cases = {
        "0.1 + 0.2": "0.3",
        "2^70": str(2**70),
        "-7 // 2": "-4",
        "sqrt(16) / 3": "1.33333333333",
        "round(pi, 2)": "3.14",
    }
    assert {expression: calculator(expression) for expression in cases} == cases
    for expression in (
        "9**9**9",
        "__import__('os')",
        "(1).real",
        "'a' * 9",
        "(-1) ** 0.5",
        "0.5 ** 1e9",
        "1+" * 900,
        "round(1, 99999999)",
    ):
        with pytest.raises(ValueError, match=r"too large|only numbers|longer than"):
            calculator(expression)
