"""`agent.env`, and the first observation of an interaction."""

import asyncio
from dataclasses import replace

import pytest

from megarl.config.loading import build_recipe
from megarl.errors import InputError

from chats import Theatre, call, outputs

END = "<|im_end|>"
CLASSES = """
import time
import numpy as np
from megarl.agents import EnvironmentFull, Reply

class Game:
    inside = 0

    def __init__(self, room=99):
        self.room, self.admitted = room, False

    def reset(self, seed, opening="f'seed {seed}'", **others):
        if Game.inside >= self.room:
            raise EnvironmentFull
        Game.inside, self.admitted = Game.inside + 1, True
        return eval(opening)

    def step(self, action):
        return eval(action)

    def close(self):
        Game.inside -= self.admitted

async def cancelled():
    raise __import__("asyncio").CancelledError

class NoStep:
    def reset(self): ...

class NeedsLevel:
    def reset(self, seed, level): ...
    async def step(self, action): ...

class User:
    def __init__(self, says):
        self.says = says

    def start(self):
        return eval(self.says)

    def __call__(self, messages):
        return None
"""
DONE = f"None, 1, True{END}"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    file = tmp_path_factory.mktemp("environments") / "games.py"
    file.write_text(CLASSES)
    return file


@pytest.fixture(scope="module")
async def stage(file):
    async with Theatre(
        "qwen2.5", file.parent, env=f"{file}:Game", tools="calculator", tool_timeout_s=2
    ).running() as stage:
        yield stage


async def test_an_episode_opens_with_the_first_observation_and_each_turn_gets_its_steps_reward(stage):
    turns = [f"'warmer', 0.5, False{END}", call("calculator", {"expression": "2+3"}) + END, f"'won', 2, True{END}"]
    trajectory = await stage.play(turns, question="", seed=7)
    assert outputs(trajectory, "user") == ["seed 7", "warmer", "won"] and outputs(trajectory) == ["5"]
    assert trajectory.prompt.messages == [{"role": "user", "content": "seed 7"}]
    assert trajectory.prompt.tokens.tolist() == stage.script.requests[0].prompt.tolist()
    assert [turn.reward for turn in trajectory.turns] == [0.5, 0, 2] and trajectory.finish == "stop"


@pytest.mark.parametrize(
    ("opening", "expected"),
    [
        ("'board'", [("user", "Play.\n\nboard")]),
        ("'board', {'lives': 3}", [("user", "Play.\n\nboard")]),
        ("{'cells': np.arange(2), 'turn': others['side']}", [("user", 'Play.\n\n{"cells": [0, 1], "turn": "X"}')]),
        ("None", [("user", "Play.")]),
        ("[{'role': 'system', 'content': 'Rules'}]", [("system", "Rules"), ("user", "Play.")]),
    ],
)
async def test_the_first_observation_follows_the_rows_prompt(stage, opening, expected):
    trajectory = await stage.play([DONE], question="Play.", opening=opening, side="X")
    assert [(message["role"], message["content"]) for message in trajectory.prompt.messages] == expected


@pytest.mark.parametrize(
    "result",
    [
        "'x', np.float32(2), np.True_, {'score': 3, 'note': 'text'}",
        "'x', 2, False, True, {'score': 3}",
        "Reply('x', 2, True, {'score': 3})",
    ],
)
async def test_step_may_return_gyms_forms_or_a_reply(stage, result):
    trajectory = await stage.play([result + END])
    assert ([turn.reward for turn in trajectory.turns], trajectory.episode_metrics["score"]) == ([2], 3)


async def test_a_row_without_a_seed_gets_one_for_its_whole_group(stage):
    stage.script.__init__(stage.tokenizer, lambda _: DONE)
    episodes = [replace(stage.episode("", sample), group=group) for group in (0, 1) for sample in (0, 1)]
    first, second, third, fourth = [outputs(await stage.run(episode), "user") for episode in episodes]
    assert first == second != third == fourth


@pytest.mark.parametrize(
    ("opening", "action", "cause"),
    [
        ("1 / 0", "", "Game.reset failed"),
        ("object()", "", "it has a object"),
        ("'x', 0, False", "", "must return an observation"),
        ("'x'", "cancelled()", "it raised CancelledError"),
        ("None", "", "gave no observation"),
        ("'x' * 10**6", "", "leaves no room"),
        ("'x'", "1 / 0", "ZeroDivisionError"),
        ("'x'", "exit()", "Game.step failed"),
        ("'x'", "time.sleep(600)", "still running after agent.tool_timeout_s=2"),
        ("'x'", "None", "it must return (observation, reward, done)"),
        ("'x'", "'x', float('nan'), True", "finite number"),
        ("'x'", "'x', '1', True", "finite number"),
        ("'x'", "'x', 1, 'no'", "True or False"),
        ("'x'", "None, 1, False", "it is not done"),
        ("'x'", "__import__('os')._exit(1)", "died"),
    ],
)
async def test_a_fault_of_the_environment_costs_only_its_episode(stage, opening, action, cause):
    failed = await stage.play([action + END], question="", opening=opening)
    assert cause in failed.failure
    assert (await stage.play([DONE])).failure == ""


async def test_episodes_queue_for_an_environment_that_is_full_and_give_up_if_it_stays_so(file):
    for room, failure in ((2, ""), (0, "the environment has had no room for agent.timeout_s=1")):
        theatre = Theatre("qwen2.5", file.parent, env=f"{file}:Game", env_args={"room": room}, timeout_s=1 + 20 * room)
        async with theatre.running() as stage:
            stage.script.turns = lambda _: f"time.sleep(0.05), Game.inside, True{END}"
            played = await asyncio.gather(*(stage.run(stage.episode(sample=sample)) for sample in range(12)))
        assert {trajectory.failure for trajectory in played} == {failure}
        assert all(1 <= turn.reward <= 2 for trajectory in played for turn in trajectory.turns)


@pytest.mark.parametrize(
    ("name", "args", "cause"),
    [("NoStep", {}, "must be a class with the methods"), ("Game", {"rooms": 1}, "unexpected keyword argument 'rooms'")],
)
def test_a_class_that_cannot_work_is_refused_at_the_start(file, name, args, cause):
    with pytest.raises(InputError, match=cause):
        Theatre("qwen2.5", file.parent, env=f"{file}:{name}", env_args=args)


async def test_a_column_that_reset_needs_is_named(file):
    async with Theatre("qwen2.5", file.parent, env=f"{file}:NeedsLevel").running() as stage:
        assert "it takes `level`, and the row has no such column" in (await stage.play([])).failure


async def test_what_an_interactions_start_returns_is_read_by_the_model_or_warned_of(file, capfd):
    async with Theatre("qwen2.5", file.parent, interactions=f"{file}:User").running() as stage:
        said, other = [
            await stage.play([f"ok{END}"], question="Serve.", interaction_kwargs={"says": says})
            for says in ("'Two teas.'", "True")
        ]
    assert "Serve.\n\nTwo teas.<|im_end|>" in stage.text(said.prompt.tokens)
    assert other.failure == "" and "the model does not see what User.start returns" in capfd.readouterr().err


def test_an_environment_needs_no_data_scorer_or_turn_limit():
    recipe = build_recipe({"model": {"path": "m"}, "agent": {"env": "game.py:Game"}})
    assert (recipe.data.train, recipe.reward.scores_answers, recipe.agent.max_turns) == (["seeds://10000"], False, 32)


def test_preview_shows_the_first_observation_of_rows_that_hold_only_a_seed(previewed, file):
    report = previewed("Seed\n3\n4\n", f"agent.env={file}:Game", "data.val=seeds://2")
    assert ["user\nseed 3<" in row["prompt"] for row in report["rows"]] == [
        True,
        False,
    ] and len(report["notices"]) == 1
    with pytest.raises(InputError, match=r"line 2: `seed` must be a whole number"):
        previewed("seed\nthree\n", f"agent.env={file}:Game")


def test_validation_has_none_of_the_seeds_of_training():
    from megarl.data.generated.seeds import seeds_file

    train, val = (set(seeds_file("seeds://50", split).read_text().splitlines()) for split in ("train", "val"))
    assert len(train) == len(val) == 50 and not train & val
