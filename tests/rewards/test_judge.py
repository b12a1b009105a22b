import asyncio
import contextlib
import itertools
import time

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from megarl.config.reward import JudgeConfig
from megarl.errors import InputError
from megarl.rewards.judge import RemoteJudge, Rubric
from megarl.trajectory import Prompt

import tiny


def answered(text):
    question = [{"role": "user", "content": "Why?"}]
    prompt = Prompt(None, ground_truth="Because.", messages=question)
    return tiny.trajectory(prompt, [1], messages=[*question, {"role": "assistant", "content": text}])


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Score: 3. No, **Score:** 7.5/10", 0.75),
        ("8", 0.8),
        ("Score (0-10): 8\nFine for grade 3.", 0.8),
        ("<think>Score: 10</think>Rating: [[0]]", 0),
        ("<think>Score: 10", None),
        ("Score: 11", None),
        ("Score: -1", None),
        ("It has 3 errors", None),
        ("Score: 4/5", 0.8),
        ("4 / 5", 0.8),
        ("**Score:** **4**/5.", 0.8),
        ("Score: 4 out of 5", 0.8),
        ("Rating: 4 stars (out of 5)", 0.8),
        ("Score: 85/100", 0.85),
        ("Score: 8%", 0.08),
        ("Score (1-5): 4", 0.8),
        ("Score (out of 20): 4", 0.2),
        ("Score: 4 on a scale of 1 to 5", 0.8),
        ("On a 5-point scale, my rating: 4", 0.8),
        (r"Score: $\boxed{\frac{4}{5}}$", 0.8),
        ("Score: 7,5", 0.75),
        ('{"score": 8, "errors": 2}', 0.8),
        ("Score: 8 - 2 small slips", 0.8),
        ("Score: 8. It has 2 of 3 parts.", 0.8),
        ("Score: 4 out of five", None),
        ("Score: 6/5", None),
        ("Score: 4/0", None),
        ("Score: 7-8", None),
        ("Score: 7 or 8", None),
        ("Score: 1e3", None),
    ],
)
def test_a_reply_gives_a_score_from_0_to_1_or_fails(reply, expected):
    assert Rubric(JudgeConfig(model="m")).parse_reply(reply).value == expected


def test_a_reply_that_was_cut_off_is_no_verdict():
    assert "cut off" in Rubric(JudgeConfig(model="m")).parse_reply('It says "Score: 10", but', cut=True).failure


def test_an_answer_cannot_fill_in_the_prompt():
    (message,) = Rubric(JudgeConfig(model="m", prompt="{question} {answer} {other}")).messages_for(
        answered("{reference}")
    )
    assert message["content"] == "Why? {reference} {other}"


async def test_a_remote_judge_keeps_its_rate_and_retries(monkeypatch):
    arrivals, tries = [], {}

    async def complete(request):
        text = (await request.json())["messages"][0]["content"]
        arrivals.append(time.monotonic())
        tries[text] = tries.get(text, 0) + 1
        assert request.headers["Authorization"] == "Bearer secret"
        status = {"busy": 429 if tries[text] < 3 else 200, "down": 500, "refused": 400}.get(text, 200)
        reply = {"choices": [{"message": {"content": "Score: 5"}}]} if text != "odd" else {}
        return web.json_response(reply, status=status, headers={"Retry-After-Ms": "1"})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    async with Server(app, host="127.0.0.1") as server:
        options = {"api_key_env": "JUDGE_KEY", "prompt": "{answer}", "retries": 2, "requests_per_minute": 600}
        config = JudgeConfig(model="m", url=str(server.make_url("/v1")), **options)
        with pytest.raises(InputError, match="JUDGE_KEY, which is not set"):
            RemoteJudge(config)
        monkeypatch.setenv("JUDGE_KEY", "secret")
        judge, started = RemoteJudge(config), time.monotonic()
        async with judge.running():
            found = await asyncio.gather(
                *(judge.score(answered(t)) for t in ("fine", "busy", "down", "refused", "odd"))
            )
    assert [score.value for score in found] == [0.5, 0.5, None, None, None]
    assert tries == {"fine": 1, "busy": 3, "down": 3, "refused": 1, "odd": 1}
    assert all(at - started >= 0.099 * count for count, at in zip(itertools.count(), arrivals))


@contextlib.asynccontextmanager
async def judge_behind(refusal, **options):
    """`refusal` gives a request's status and error, or None to have it graded. Yields a function that grades."""

    async def complete(request):
        if refused := refusal(await request.json()):
            return web.json_response({"error": refused[1]}, status=refused[0], headers={"Retry-After-Ms": "1"})
        return web.json_response({"choices": [{"message": {"content": "Score: 5"}}]})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    async with Server(app, host="127.0.0.1") as server:
        judge = RemoteJudge(JudgeConfig(model="m", url=str(server.make_url("/v1")), **options))
        async with judge.running():
            yield lambda: judge.score(answered("So."))


@pytest.mark.parametrize("status", [429, 503])
async def test_a_busy_server_is_waited_for_after_the_retries_are_spent(status):
    refusals = [(status, {"message": "slow down"})] * 7  # the client's own five tries, and two more
    async with judge_behind(lambda _: refusals and refusals.pop()) as grade:
        assert (await grade()).value == 0.5
    assert not refusals


async def test_a_server_that_stays_busy_is_waited_for_once_and_not_for_each_sample():
    replies = []

    def refusal(_):
        replies.append(None if recovered and len(replies) > 1 else (429, {"message": "slow down"}))
        return replies[-1]

    recovered = False
    async with judge_behind(refusal, retries=0, busy_wait_s=0.3) as grade:
        first = await grade()
        assert (first.value, first.raised, len(replies) > 1) == (None, False, True)
        replies.clear()
        assert ((await grade()).value, len(replies)) == (None, 1)
        recovered = True
        replies.append(None)
        assert (await grade()).value == 0.5
        replies[:] = [None]  # one more refusal, for which the wait begins anew
        assert ((await grade()).value, len(replies)) == (0.5, 3)


async def test_a_refusal_long_after_a_spent_wait_is_waited_for_anew():
    refusals = [(429, {"message": "slow down"})] * 100
    async with judge_behind(lambda _: refusals and refusals.pop(), retries=0, busy_wait_s=0.3) as grade:
        assert (await grade()).value is None
        del refusals[1:]
        await asyncio.sleep(0.4)
        assert (await grade()).value == 0.5


async def test_an_account_without_credit_is_an_error_and_not_waited_for():
    async with judge_behind(lambda _: (429, {"message": "pay", "code": "insufficient_quota"})) as grade:
        score = await grade()
    assert score.raised and "insufficient_quota" in score.failure


async def test_a_model_that_refuses_a_temperature_gets_advice_that_works():
    def refusal(body):
        return (400, {"message": "'temperature' is not supported"}) if "temperature" in body else None

    async with judge_behind(refusal) as grade:
        assert (await grade()).failure.endswith("set reward.judge.temperature=null")
    async with judge_behind(refusal, temperature=None) as grade:
        assert (await grade()).value == 0.5
