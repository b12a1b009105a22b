import asyncio

import numpy as np
import psutil
import pytest

from megarl.config.reward import RewardConfig
from megarl.errors import InputError
from megarl.rewards.pool import RewardPool
from megarl.trajectory import Prompt

import tiny

pytestmark = pytest.mark.slow

PROMPT = Prompt(np.zeros(1, np.int32), "sums", "6", {"index": 3})
SOURCE = """
import os, signal, subprocess
from neighbour import BONUS

def plain(data_source, solution_str, ground_truth, extra_info, scale=1):
    print("printing is harmless")
    signal.signal(signal.SIGALRM, signal.SIG_IGN)  # graders use alarms, which need a main thread
    if solution_str == "hang":
        child = subprocess.Popen(["sleep", "600"])
        with open(__file__ + ".children", "a") as children:
            print(child.pid, file=children)
        child.wait()
    if solution_str == "exit":
        os._exit(1)
    return eval(solution_str, {'scale': scale})

async def later(**row):
    same = row["solution_str"] == row["ground_truth"]
    return {"score": BONUS, "index": row["extra_info"]["index"], "same": same, "text": "1", "pred": 6}

def limiting(**_):
    return subprocess.run(["timeout", "0.1", "sleep", "600"]).returncode

def turns(trajectory, weight, **_):
    return {"score": weight * len(trajectory.messages), "tokens": len(trajectory.response)}

def narrow(solution_str):
    return 0
"""


@pytest.fixture
def pool(tmp_path):
    (tmp_path / "reward.py").write_text(SOURCE)
    (tmp_path / "neighbour.py").write_text("BONUS = 0.5")
    (tmp_path / "broken.py").write_text("\n1 / 0")
    return lambda function, **config: RewardPool(RewardConfig(function=function and f"{tmp_path}/{function}", **config))


async def scores(pool, *solutions):
    async with pool.running():
        return await asyncio.gather(*(pool.score(PROMPT, solution) for solution in solutions))


async def test_functions_are_called_as_verl_calls_them(pool):
    assert [s.value for s in await scores(pool(None), "6", "7")] == [1, 0]
    assert [s.value for s in await scores(pool("reward.py:plain", kwargs={"scale": 3}), "2 * scale")] == [6]
    assert await scores(pool("reward.py:later"), "6") == [(0.5, {"index": 3, "same": 1}, "", "6", False)]


async def test_scorers_start_under_any_event_loop_policy(pool, monkeypatch):
    monkeypatch.setattr(
        asyncio.events, "_event_loop_policy", asyncio.events.BaseDefaultEventLoopPolicy()
    )  # as uvloop's
    assert [s.value for s in await scores(pool(None), "6")] == [1]


async def test_a_failure_is_not_a_zero(pool):
    found = await scores(
        pool("reward.py:plain", workers=1), "None", "float('nan')", "'1'", "{'acc': 1}", "1/0", "exit", "0"
    )
    assert [score.value for score in found] == [None] * 6 + [0]
    assert "ZeroDivisionError" in found[4].failure and "reward.py" in found[4].failure


async def test_endless_scorers_are_killed_and_later_answers_scored(pool, tmp_path):
    before = set(psutil.Process().children())
    found = await scores(pool("reward.py:plain", workers=2, timeout_s=1), "hang", "hang", "hang", "1")
    assert [score.value for score in found] == [None, None, None, 1]
    assert "still running after 1 s" in found[0].failure
    assert set(psutil.Process().children()) <= before
    started = set(map(int, (tmp_path / "reward.py.children").read_text().split()))
    assert len(started) == 3
    assert not [p for p in psutil.process_iter(["status"]) if p.pid in started and p.info["status"] != "zombie"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("reward.py", "FILE.py:NAME"),
        ("absent.py:f", "does not exist"),
        ("reward.py:absent", "defines no function absent"),
        ("reward.py:narrow", "must take the keywords data_source, solution_str, ground_truth, extra_info"),
        ("broken.py:f", "line 2 raised ZeroDivisionError"),
    ],
)
async def test_a_function_that_cannot_be_used_is_refused_at_the_start(pool, function, message):
    with pytest.raises(InputError, match=message):
        await scores(pool(function))


async def test_a_scorer_can_end_its_own_children_with_sigterm(pool):
    assert (await scores(pool("reward.py:limiting"), ""))[0].value == 124


async def test_terms_are_weighted_and_may_read_the_trajectory_and_built_ins_read_the_last_turn(pool, tmp_path):
    term = {"function": f"{tmp_path}/reward.py:turns", "weight": -0.25, "kwargs": {"weight": 2}}
    messages = [{"role": "assistant", "content": "6"}, {"role": "tool", "content": "7"}]
    trajectory, summed = (
        tiny.trajectory(PROMPT, [1, 2, 3], messages=messages),
        pool(None, rule_weight=3, terms={"n": term}),
    )
    async with summed.running():
        score = await summed.score(PROMPT, "6 7", trajectory)
    assert (score.value, score.metrics) == (3 * 1 - 0.25 * 4, {"rule": 1, "n": 4, "n/tokens": 3})


async def test_maths_is_graded_in_the_pool_where_its_alarm_works(pool):
    prompt, graders = Prompt(PROMPT.tokens, "math_dapo", "\\frac{1}{2}"), pool(None, timeout_s=60)
    async with graders.running():
        found = [await graders.score(prompt, text) for text in ("\\boxed{0.5}", "\\boxed{9^{9^{9^9}}}", "Answer: 1/2")]
    assert [score.value for score in found] == [1, 0, 1]
