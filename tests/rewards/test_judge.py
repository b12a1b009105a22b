import asyncio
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
    ],
)
def test_a_reply_gives_a_score_from_0_to_1_or_fails(reply, expected):
    assert Rubric(JudgeConfig(model="m")).read(reply).value == expected


def test_a_reply_that_was_cut_off_is_no_verdict():
    assert "cut off" in Rubric(JudgeConfig(model="m")).read('It says "Score: 10", but', cut=True).failure


def test_an_answer_cannot_fill_in_the_prompt():
    (message,) = Rubric(JudgeConfig(model="m", prompt="{question} {answer} {other}")).ask(answered("{reference}"))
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
