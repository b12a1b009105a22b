import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarl.config.schema import DataConfig
from megarl.data.stream import PromptStream
from megarl.errors import InputError, RunError
from megarl.trajectory import Prompt

import tiny

PROMPTS = [Prompt(np.array([i]), "ab"[i >= 3], i) for i in range(20)]
PLUGINS = """
class Base:
    def __init__(self, *_): self.state = 0
    def observe(self, results): pass
class Outside(Base):
    def choose(self, rows, count, random): return [rows.stop] * count
class Raising(Base):
    def choose(self, rows, count, random): return {}["my bug"]
class Greedy(Base):
    def generate(self, count, random): return [{}] * (count + 1)
class Numbered(Base):
    def generate(self, count, random):
        self.state = [{1: 2}]
        return []
class Opaque(Base):
    def generate(self, count, random): return [{"prompt": {1}}]
"""


def stream(**config):
    def make(record):
        return Prompt(np.array([0]), "made", record["answer"], record["extra_info"])

    return PromptStream(PROMPTS, [3, 17], DataConfig(train=["a", "b"], **config), 0, make)


def finish(prompt_stream, drawn, reward):
    prompt_stream.observe(
        [tiny.trajectory(p, [1], n, i, reward=r) for n, p in drawn.items() for i, r in enumerate(reward(p))]
    )
    prompt_stream.mark_consumed(drawn)


def test_with_no_key_set_the_draw_numbers_are_the_whole_state():
    unbroken, resumed = stream(), stream()
    drawn = unbroken.draw(30)
    resumed.resume(25, [3, 24], unbroken.state())
    assert resumed.draw(7) == {number: drawn[number] for number in (3, *range(24, 30))} and unbroken.state() == {}


def test_each_step_has_the_mixtures_shares_and_each_file_its_own_epochs():
    prompt_stream = stream(weights=[3, 1])
    steps = [list(prompt_stream.draw(4).values()) for _ in range(17)]
    assert all(Counter(prompt.data_source for prompt in step) == {"a": 3, "b": 1} for step in steps)
    counts = Counter(prompt.ground_truth for step in steps for prompt in step)
    assert counts == {i: 17 if i < 3 else 1 for i in range(20)}


def test_the_pass_rate_curriculum_turns_to_rows_that_teach():
    prompt_stream, late = stream(sampler="pass_rate"), Counter()
    for step in range(200):
        drawn = prompt_stream.draw(1)
        finish(prompt_stream, drawn, lambda p: [1, 0, None] if p.ground_truth < 4 else [p.ground_truth % 2] * 2)
        late.update(prompt.ground_truth < 4 for prompt in drawn.values() if step >= 100)
    assert 72 < late[True] < 95  # 4 x 1.05 of a total weight of 5 is 84%, and an even draw would give 20%


def test_sums_get_harder_only_as_they_are_solved():
    prompt_stream, limits = stream(generator="harder_sums", generator_args={"largest": 5}), []
    for reward in (1, 0.5, 1, 0):
        drawn = prompt_stream.draw(6)
        made = [prompt for prompt in drawn.values() if prompt.data_source == "made"]
        limits.append(made[0].extra_info["largest"])
        assert len(made) == 3 and all(2 <= prompt.ground_truth <= 2 * limits[-1] for prompt in made)
        finish(prompt_stream, drawn, lambda p, reward=reward: [reward if p.data_source == "made" else 1])
    assert limits == [5, 10, 10, 20]


@given(st.integers(0, 6), st.sampled_from([{}, {"sampler": "pass_rate"}, {"generator": "harder_sums"}]))
def test_a_resumed_stream_repeats_what_was_under_way_and_goes_on_the_same(stop, plugin):
    def step(prompt_stream, drawn):
        finish(prompt_stream, drawn, lambda p: [1, p.ground_truth % 3 > 0])
        return [(number, prompt.data_source, prompt.ground_truth) for number, prompt in drawn.items()]

    first, second = (stream(weights=[0.3, 0.4], **plugin) for _ in range(2))
    for _ in range(stop):
        step(first, first.draw(5))
    under_way = first.draw(5)
    second.resume(first.drawn, first.untrained, json.loads(json.dumps(first.state())))
    assert step(second, second.draw(5)) == step(first, under_way)
    assert [step(second, second.draw(5)) for _ in range(4)] == [step(first, first.draw(5)) for _ in range(4)]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"sampler": "passrate"}, "one of pass_rate"),
        ({"sampler": "pass_rate", "sampler_args": {"flor": 1}}, "flor"),
        ({"sampler": "{}:Base"}, "no method `choose`"),
        ({"sampler": "{}:Outside"}, r"2 of range\(0, 20\), and chose \[20, 20\]"),
        ({"sampler": "{}:Raising"}, "KeyError: 'my bug'"),
        ({"generator": "{}:Greedy"}, "up to 2 rows"),
        ({"generator": "{}:Opaque"}, "JSON data"),
        ({"generator": "{}:Numbered"}, "the key 1 would come back as text"),
    ],
)
def test_a_plug_in_that_misbehaves_is_named(tmp_path, config, message):
    (file := tmp_path / "plugins.py").write_text(PLUGINS)
    with pytest.raises((InputError, RunError), match=message):
        prompt_stream = stream(
            **{key: value.format(file) if isinstance(value, str) else value for key, value in config.items()}
        )
        prompt_stream.draw(2)
        prompt_stream.state()


def test_another_generator_does_not_get_the_state_of_the_last():
    prompt_stream = stream(generator="harder_sums")
    prompt_stream.resume(0, [], {"generator Mine": 7})
    assert prompt_stream.draw(2)[0].extra_info == {"largest": 20}
