import math
import random

import pytest

from megarl.algorithms.advantages import overlong_penalty
from megarl.algorithms.algorithm import MIN_TRAINED, Algorithm
from megarl.config.schema import AlgorithmConfig
from megarl.trajectory import Turn

from tiny import trajectory


def batch_of(*groups, length=2):
    return [
        trajectory([g], [3] * length, g, i, reward=r) for g, group in enumerate(groups) for i, r in enumerate(group)
    ]


def advantages(batch, **config):
    scored = sorted(Algorithm(AlgorithmConfig(**config), 10).with_advantages(batch), key=lambda t: (t.group, t.sample))
    return [None if t.advantages is None else float(t.advantages[0]) for t in scored]


def updates(batch, count=1, **config):
    algorithm = Algorithm(AlgorithmConfig(**config), 10)
    return algorithm.updates(algorithm.with_advantages(batch), count)


def test_groups_are_found_by_id_in_any_order():
    batch = batch_of([1, 0, 0, 0], [5.0] * 3, [9])
    random.Random(0).shuffle(batch)
    assert advantages(batch) == pytest.approx([1.5, -0.5, -0.5, -0.5, 0, 0, 0, 0], abs=1e-5)
    assert advantages(batch, scale_by_std=False)[:4] == [0.75, -0.25, -0.25, -0.25]


def test_equal_rewards_give_exactly_zero_and_nearly_equal_ones_stay_small():
    assert advantages(batch_of([0.35] * 8, [0.1] * 3)) == [0] * 11
    lopsided = batch_of([0] + [0.95] * 7)
    assert max(map(abs, advantages(lopsided))) < 3
    assert len(updates(lopsided)[0]) == 8


def test_a_failed_score_leaves_the_baseline_and_the_loss():
    batch = batch_of([1, 0, None, None])
    assert advantages(batch) == [*advantages(batch_of([1, 0])), None, None]
    assert [t.weight for t in updates(batch)[0]] == [0.25, 0.25]


def test_an_empty_answer_counts_in_its_baseline_and_is_not_trained():
    batch = [trajectory([1], [], 0, 0, reward=0.0), trajectory([1], [3], 0, 1, reward=1.0)]
    [[trained]] = updates(batch, loss_aggregation="sequence")
    assert (trained.weight, trained.columns["advantages"].tolist()) == (1, pytest.approx([math.sqrt(0.5)], abs=1e-5))
    assert updates(batch_of([0, 1], length=0)) == [[]]


@pytest.mark.parametrize(
    ("mode", "weights"), [("token", [1 / 4, 1 / 4]), ("sequence", [1 / 2, 1 / 6]), ("constant", [1 / 20, 1 / 20])]
)
def test_each_aggregation_weights_tokens_as_documented(mode, weights):
    batch = [trajectory([1], [3], 0, 0, reward=0.0), trajectory([1], [3] * 4, 0, 1, [1, 0, 1, 1], reward=1.0)]
    assert [t.weight for t in updates(batch, loss_aggregation=mode)[0]] == weights


def test_answers_without_advantage_are_skipped_and_still_counted():
    batch = batch_of([1] * 6, [0, 1, 0, 1, 1, 1])
    [trained] = updates(batch)
    assert [(t.prompt[0], t.weight) for t in trained] == [(1, 1 / 24)] * 6
    assert len(updates(batch, entropy_coef=0.01)[0]) == len(updates(batch, kl_coef=0.01)[0]) == 12
    assert len(updates(batch_of([1] * 6, [0] * 6))[0]) == MIN_TRAINED


def test_updates_take_whole_groups_and_are_each_normalised_alone():
    first, second = updates(batch_of(*[[0, 1, 0, 1]] * 8), count=2)
    assert ({t.prompt[0] for t in first}, {t.prompt[0] for t in second}) == ({0, 1, 2, 3}, {4, 5, 6, 7})
    assert [sum(t.weight * t.trained_tokens for t in update) for update in (first, second)] == [1, 1]


@pytest.mark.parametrize("observed", [0, 2, 50])
def test_a_turns_reward_lies_on_its_last_token_whatever_is_read_after_it(observed):
    sampled, turns = [1, 1, *[0] * observed, 1, 1], (Turn(2, 0.5), Turn(4, -0.25))
    episode = trajectory([1], [0] * len(sampled), sampled=sampled, turns=turns, reward=1.25)
    config = AlgorithmConfig(advantage="returns", gamma=0.5)
    (found,) = Algorithm(config, 1000).with_advantages([episode])
    assert found.advantages.tolist() == [0.25 + 0.75 / 8, 0.5 + 0.75 / 4, 0.75 / 2, 0.75]


def test_the_overlong_penalty_rises_over_the_tokens_that_it_is_given():
    assert [overlong_penalty(length, 100, 40) for length in (59, 60, 70, 100)] == [0, 0, 0.25, 1]


def test_an_episode_is_as_overlong_as_its_longest_history():
    sampled = [1] * 7 + [0] + [1] * 9  # the second history's prompt is one token
    episode = trajectory([1], [3] * len(sampled), sampled=sampled, restarts=(7,), reward=1.0)
    assert advantages([episode], advantage="returns", overlong_penalty=1, overlong_tokens=4) == [0.25]
