"""Which failures of a scorer count as an outage, and how one is waited out."""

import asyncio
import socket
import urllib.request

import aiohttp
import httpx
import openai
import pytest
import requests
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from megarl.rewards import outages
from megarl.rewards.outages import OutageRetrier, outage_of
from megarl.rewards.result import Score


async def with_aiohttp(url):
    async with aiohttp.ClientSession(raise_for_status=True, timeout=aiohttp.ClientTimeout(0.2)) as session:
        await session.get(url)


async def with_openai(url):
    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0, timeout=0.2) as client:
        await client.models.list()


CLIENTS = {
    "urllib": lambda url: asyncio.to_thread(urllib.request.urlopen, url, timeout=0.2),
    "requests": lambda url: asyncio.to_thread(lambda: requests.get(url, timeout=0.2).raise_for_status()),
    "httpx": lambda url: asyncio.to_thread(lambda: httpx.get(url, timeout=0.2).raise_for_status()),
    "aiohttp": with_aiohttp,
    "openai": with_openai,
}


@pytest.mark.parametrize("client", CLIENTS)
async def test_the_errors_of_real_clients_are_told_apart(client, monkeypatch):
    async def respond(request):
        if request.match_info["status"] == "late":
            await asyncio.sleep(5)
        return web.Response(status=int(request.match_info["status"]))

    async def kind(url):
        try:
            try:
                await CLIENTS[client](url)
            except Exception as error:
                raise RuntimeError("as a scorer may wrap it") from error
        except RuntimeError as error:
            return outage_of(error)
        pytest.fail(f"{url} raised nothing")

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    app = web.Application()
    app.router.add_get("/{status}/{rest:.*}", respond)
    expected = {"429": "certain", "503": "certain", "500": "possible", "late": "possible", "400": None, "401": None}
    async with Server(app, host="127.0.0.1") as server:
        assert {status: await kind(str(server.make_url(f"/{status}/"))) for status in expected} == expected
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert await kind(f"http://127.0.0.1:{closed.getsockname()[1]}/") == "certain"


@pytest.mark.parametrize("error", [KeyError("answer"), ZeroDivisionError(), SystemExit(0)])
def test_a_bug_is_no_outage(error):
    assert outage_of(error) is None


def test_a_pipe_to_a_program_that_has_ended_may_be_one_answers_fault():
    assert outage_of(BrokenPipeError()) == outage_of(ConnectionResetError()) == "possible"


class Service:
    """It fails so many calls from now on, and always fails the answer "poison"."""

    def __init__(self, kind, limit_s):
        self.kind, self.failures, self.calls, self.notices = kind, 0, [], []
        self._patience = OutageRetrier("The scorer")
        self._patience.allow(limit_s, self.notices.append)

    async def _attempt(self, answer):
        await asyncio.sleep(0)
        self.calls.append(answer)
        self.failures -= 1
        if self.failures >= 0 or answer == "poison":
            return Score(None, {}, "Traceback\nOSError: down", outage=self.kind)
        return Score(float(len(answer)), {})

    async def scores(self, *answers):
        return await asyncio.gather(*(self._patience.score(lambda a=a: self._attempt(a)) for a in answers))


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(outages, "_FIRST_WAIT_S", 0.001)


@pytest.mark.parametrize("kind", ["certain", "possible"])
@pytest.mark.parametrize("failures", range(1, 20))
async def test_every_answer_is_scored_wherever_an_outage_ends(kind, failures):
    service = Service(kind, 600)
    await service.scores("known")
    service.failures = failures
    assert [score.value for score in await service.scores("a", "bb", "ccc")] == [1, 2, 3]


async def test_an_outage_is_announced_once_and_so_is_its_end():
    service = Service("certain", 600)
    service.failures = 12
    await service.scores("a", "b", "c")
    assert service.notices == [
        "The scorer seems down, and is tried again for reward.outage_wait_s=600: OSError: down",
        "The scorer is back",
    ]


async def test_an_answer_that_alone_fails_is_not_waited_for():
    service = Service("possible", 600)
    await service.scores("known")
    assert (await service.scores("poison"))[0].value is None
    assert service.calls == ["known", "poison", "known", "poison"] and not service.notices


async def test_the_wait_ends_and_later_answers_do_not_begin_it_again():
    service = Service("certain", 0.05)
    service.failures = 10**9
    assert "down for all of reward.outage_wait_s=0.05" in (await service.scores("a"))[0].failure
    assert (await service.scores("b"))[0].value is None and service.calls.count("b") == 1
    service.failures = 0
    await service.scores("c")
    service.failures = 1
    assert (await service.scores("d"))[0].value == 1


async def test_one_answers_fault_does_not_use_up_the_wait_for_a_later_outage():
    service = Service("possible", 0.2)
    await service.scores("known")
    await service.scores("poison")
    await asyncio.sleep(0.25)
    service.failures = 2
    assert (await service.scores("a"))[0].value == 1


def test_waits_double_up_to_a_limit(monkeypatch):
    monkeypatch.undo()
    for wait, most in zip(outages.growing_waits(), [1, 2, 4, 8, 16, 30, 30], strict=False):
        assert most / 2 <= wait <= most
