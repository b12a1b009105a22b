"""Episodes whose turns wait long in an engine's queue, or whose calls wait for a tool."""

import asyncio
import contextlib
import time

import openai
import pytest

from megarl.agents.clock import EpisodeClock
from megarl.agents.endpoint import server as endpoint
from megarl.agents.episode_workers import EpisodeHosts
from megarl.agents.episodes import open_episodes
from megarl.cluster.launch import open_cluster
from megarl.config.cluster import ClusterConfig
from megarl.errors import RunError

from chats import Script, Theatre, call

END = "<|im_end|>"
HELLO = [{"role": "user", "content": "Hello"}]
# It hands its endpoint to the test, which then plays the client.
LOOPS = """
async def served(chat):
    async with chat.endpoint() as address:
        await chat.prompt.extra_info["client"](address)

async def idle(chat):
    import asyncio
    await chat.generate()
    await asyncio.Event().wait()
"""
TOOL = """
import asyncio

async def slow() -> str:
    '''Takes a while.'''
    await asyncio.sleep(0.25)
    return "done"
"""


class Queued(Script):
    """Each request first awaits `queue()`."""

    def for_worker(self, index, count):
        return self

    async def keep_in_step(self, router):
        await asyncio.Event().wait()

    async def generate(self, request, on_tokens=None):
        await self.queue()
        return await super().generate(request)


def theatre_of(folder, queue, **agent):
    (folder / "loops.py").write_text(LOOPS)
    loops = {name: f"{folder}/loops.py:{name}" for name in ("served", "idle")}
    theatre = Theatre("qwen2.5", folder, loops=loops, **agent)
    theatre.script = Queued(theatre.tokenizer, [f"answer {number}{END}" for number in range(4)])
    theatre.script.queue = queue
    return theatre


async def play_client(folder, queue, script, **options):
    async def client(address):
        async with openai.AsyncOpenAI(base_url=address.base_url, api_key=address.api_key, **options) as connected:
            await script(lambda **extra: connected.chat.completions.create(model="m", messages=HELLO, **extra))

    async with theatre_of(folder, queue).running() as stage:
        episode = stage.episode(loop="served")
        episode.prompt.extra_info["client"] = client
        trajectory = await stage.run(episode)
    assert trajectory.failure == ""
    return trajectory


@pytest.mark.parametrize("retried_by", ["the client", "its caller"])
async def test_a_request_that_timed_out_and_is_sent_again_is_one_turn(tmp_path, retried_by):
    second_try, tries = asyncio.Event(), []

    async def count(request):
        tries.append(request)
        if len(tries) == 2:
            asyncio.get_running_loop().call_later(0.1, second_try.set)

    async def script(ask):
        if retried_by == "its caller":
            with pytest.raises(openai.APITimeoutError):
                await ask()
        assert (await ask()).choices[0].message.content == "answer 0"

    options = {"timeout": 1, "max_retries": 2 if retried_by == "the client" else 0}
    watched = openai.DefaultAsyncHttpxClient(event_hooks={"request": [count]})
    trajectory = await play_client(tmp_path, second_try.wait, script, http_client=watched, **options)
    assert len(tries) > 1 and len(trajectory.turns) == 1


async def test_a_retry_gets_the_reply_that_was_written_as_its_client_gave_up(tmp_path):
    async def script(ask):
        first, again = await ask(), await ask(extra_headers={"X-Stainless-Retry-Count": "1"})
        assert again.id == first.id

    assert len((await play_client(tmp_path, lambda: asyncio.sleep(0), script)).turns) == 1


async def test_equal_requests_that_are_no_retries_get_samples_of_their_own(tmp_path):
    async def script(ask):
        replies = [*await asyncio.gather(ask(), ask()), await ask()]
        assert len({reply.choices[0].message.content for reply in replies}) == 3

    assert len((await play_client(tmp_path, lambda: asyncio.sleep(0.1), script)).turns) == 3


async def test_a_client_does_not_give_up_on_a_turn_that_outlasts_its_time_out(tmp_path, monkeypatch):
    monkeypatch.setattr(endpoint, "_KEEP_ALIVE_S", 0.05)

    async def streamed(ask):
        return "".join([chunk.choices[0].delta.content or "" async for chunk in await ask(stream=True)])

    async def script(ask):
        whole, text = await asyncio.gather(ask(), streamed(ask))
        assert {whole.choices[0].message.content, text} == {"answer 0", "answer 1"}

    await play_client(tmp_path, lambda: asyncio.sleep(2), script, timeout=1, max_retries=0)


@pytest.mark.parametrize("stream", [False, True])
async def test_an_engines_failure_after_a_long_wait_still_reaches_the_client(tmp_path, monkeypatch, stream):
    monkeypatch.setattr(endpoint, "_KEEP_ALIVE_S", 0.02)
    seen, requests = [], []

    async def fail():
        requests.append(None)
        await asyncio.sleep(0.2)
        raise RunError("the engine broke")

    async def script(ask):
        try:
            [chunk async for chunk in await ask(stream=stream)]
        except openai.APIError as error:
            seen.append(str(error))

    with pytest.raises(RunError, match="the engine broke"):
        await play_client(tmp_path, fail, script)
    assert len(requests) == 1 and "the engine broke" in seen[0]


async def test_a_wait_for_an_engine_counts_towards_neither_the_episodes_nor_its_workers_deadline(tmp_path):
    stage = theatre_of(tmp_path, lambda: asyncio.sleep(2), timeout_s=0.5)
    async with (
        open_cluster(ClusterConfig(timeout_s=1), "cpu") as cluster,
        open_episodes(stage.spec, stage.script, EpisodeHosts(cluster, [0], pytest.fail)) as run,
    ):
        prompt, idle = await asyncio.gather(run(stage.episode(loop="tool_agent")), run(stage.episode(loop="idle")))
    assert (prompt.finish, len(prompt.turns), prompt.episode_metrics["timed_out"]) == ("stop", 1, 0)
    assert (idle.finish, len(idle.turns), idle.episode_metrics["timed_out"]) == ("error", 1, 1)


@pytest.mark.slow
async def test_a_wait_behind_other_episodes_tool_calls_does_not_count(tmp_path):
    (tmp_path / "tool.py").write_text(TOOL)
    tool = {"use": f"{tmp_path}/tool.py:slow", "max_concurrent": 1}
    async with Theatre("qwen2.5", tmp_path, tools=tool, timeout_s=2).running() as stage:
        stage.script.turns = lambda seen: ("5" if "done" in seen else call("slow", {})) + END
        trajectories = await asyncio.gather(*(stage.run(stage.episode(sample=sample)) for sample in range(12)))
    assert [trajectory.finish for trajectory in trajectories] == ["stop"] * 12


async def test_an_episodes_own_time_adds_up_between_its_waits():
    clock, rounds = EpisodeClock(0.35), 0
    async with clock.running():
        while rounds < 10:
            with contextlib.ExitStack() as overlapping, clock.stopped():
                overlapping.enter_context(clock.stopped())
            await asyncio.sleep(0.1)
            rounds += 1
    assert clock.expired and rounds <= 3


async def test_time_for_which_an_update_blocks_the_event_loop_is_not_the_episodes(monkeypatch):
    monkeypatch.setattr("megarl.agents.clock._TICK_S", 0.05)
    clock = EpisodeClock(0.5, discounts_stalls=True)
    async with clock.running():
        asyncio.get_running_loop().call_soon(time.sleep, 0.8)
        await asyncio.sleep(0.9)
    assert not clock.expired
