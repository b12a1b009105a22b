"""Each warning shows for its own fault alone, and the metrics that the warnings rest on are right."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.stats

from megarl.config.reward import RewardConfig
from megarl.report.trouble import find_trouble
from megarl.report.watch import Watch
from megarl.trainer.logs.metrics import ends_in_a_loop, tail_seconds, validation_metrics
from megarl.trainer.logs.reward_parts import reward_parts, variance_shares
from megarl.trajectory import Turn

import tiny

REWARD, VAL, LENGTH = "critic/score/mean", "val-core/a/reward/mean@1", "response_length/mean"
STEADY = {
    REWARD: 0.5,
    VAL: 0.5,
    LENGTH: 200,
    "response_length/clip_ratio": 0.1,
    "response/repetition_ratio": 0.02,
    "reward/uniform_group_ratio": 0.3,
    "reward/rule/variance_share": 0.99,
    "reward/failed": 0,
    "actor/entropy": 0.9,
    "training/rollout_log_probs_diff_mean": 1e-5,
    "timing_s/step": 10,
    "timing_s/gen_tail": 2,
}
BETTER = {REWARD: 0.9, VAL: 0.8}


def titles(rows):
    """The warnings at the end of a run, which must be those of a watch that began at its last step."""
    series = {name: {step: row[name] for step, row in enumerate(rows) if name in row} for name in rows[0] | rows[-1]}
    found, watch = find_trouble(series), Watch((notices := []).append)
    watch.start_from(dict(enumerate(rows)))
    watch.warn()
    assert notices == list(map(str, found))
    return [trouble.title for trouble in found]


@pytest.mark.parametrize(
    ("changes", "title"),
    [
        ({}, None),
        ({"reward/uniform_group_ratio": 0.9}, "Most groups teach nothing"),
        ({"reward/uniform_group_ratio": 0.9, "critic/vf_loss": 1}, None),
        ({"response_length/clip_ratio": 0.5}, "Answers are cut off"),
        ({"response_length/clip_ratio": 0.5} | BETTER, "Answers are cut off"),
        ({"actor/entropy": 0.05}, "Entropy has collapsed"),
        ({"actor/entropy": 0.05, "reward/uniform_group_ratio": 0.9} | BETTER, None),
        ({"training/rollout_log_probs_diff_mean": 0.2}, "Engine and trainer disagree"),
        ({"sync/log_prob_gap": 0.2}, "Engine and trainer disagree"),
        ({"val-aux/a/failed": 2}, "Scoring failed"),
        ({"critic/skipped_updates": 1}, "Updates were skipped"),
        ({REWARD: 0.8, VAL: 0.4}, "Validation falls while the reward rises"),
        ({REWARD: 0.8, VAL: 0.45}, None),
        ({REWARD: 0.4, VAL: 0.3}, None),
        ({REWARD: 0.8, VAL: 0.4, "val-aux/a/standard_error": 0.09}, None),
        ({REWARD: 0.8, VAL: 0.45, "val-aux/a/standard_error": 0.01}, "Validation falls while the reward rises"),
        ({REWARD: 0.1, VAL: 0.1}, "The reward has collapsed"),
        ({REWARD: 0.1, VAL: 0.8}, None),
        ({LENGTH: 700}, "The length has exploded"),
        ({LENGTH: 700} | BETTER, "The length has exploded"),
        ({LENGTH: 40}, "The length has collapsed"),
        ({"response/repetition_ratio": 0.2}, "Answers repeat themselves"),
        ({"reward/style/variance_share": 0.95}, "One part dominates the reward"),
        ({"reward/style/variance_share": 0.6}, None),
        ({"timing_s/gen_tail": 4}, "Time is lost to the slowest answers"),
        ({"timing_s/gen_tail": 0.4, "timing_s/step": 0.5}, None),
    ],
)
def test_each_kind_of_trouble_is_named_alone(changes, title):
    assert titles([STEADY] * 10 + [STEADY | changes] * 5) == [title] * bool(title)


@pytest.mark.parametrize(("gain", "found"), [(0.4, []), (0.0, ["The length has exploded"])])
def test_answers_may_grow_slowly_if_the_score_grows_with_them(gain, found):
    shares = np.linspace(0, 1, 500).tolist()
    assert (
        titles([STEADY | {LENGTH: 200 + 1800 * x, REWARD: 0.5 + gain * x, VAL: 0.5 + gain * x} for x in shares])
        == found
    )


def test_a_change_of_a_few_tokens_is_no_explosion():
    assert titles([STEADY | {LENGTH: 1}] * 10 + [STEADY | {LENGTH: 4}] * 5) == []


def test_a_run_that_learned_and_then_lost_its_entropy_on_a_plateau_is_warned_of():
    assert titles([STEADY] * 10 + [STEADY | BETTER | {"actor/entropy": 0.05}] * 50) == ["Entropy has collapsed"]


def test_a_sudden_collapse_of_length_is_remembered_and_an_early_imbalance_is_forgotten():
    early = STEADY | {"reward/style/variance_share": 1}
    assert titles([early] * 10 + [STEADY | BETTER | {LENGTH: 5}] * 200) == ["The length has collapsed"]


def validated(rows, scores, name=VAL):
    """The rows with only these validations, which are given by step."""
    without = [{key: value for key, value in row.items() if key != name} for row in rows]
    return [row | ({name: scores[step]} if step in scores else {}) for step, row in enumerate(without)]


@pytest.mark.parametrize("steps", [10, 30, 200])
def test_a_reward_that_was_exploited_before_the_second_validation_stays_known(steps):
    rows = [STEADY | {REWARD: min(0.15 * step, 1)} for step in range(steps + 1)]
    scores = dict.fromkeys(range(0, steps + 1, 10), 0) | {0: 0.9}
    assert titles(validated(rows, scores)) == ["Validation falls while the reward rises"]


def test_a_validation_that_a_resume_replaced_is_no_longer_judged():
    rows = validated([STEADY | {REWARD: step / 40} for step in range(41)], {0: 0.8, 20: 0.2})
    assert titles(rows) == ["Validation falls while the reward rises"]
    assert titles(validated(rows, {30: 0.5, 40: 0.9}, "val-core/a/reward/mean@4")) == []


@pytest.mark.parametrize(("last_validation", "found"), [(20, ["The reward has collapsed"]), (39, [])])
def test_a_rise_in_validation_excuses_only_a_fall_of_the_reward_that_came_before_it(last_validation, found):
    rows = [STEADY | {REWARD: 0.8}] * 30 + [STEADY | {REWARD: 0}] * 10
    assert titles(validated(rows, {0: 0.2, last_validation: 0.8})) == found


def test_a_student_with_no_reward_may_become_as_certain_as_its_teacher():
    student = {name: value for name, value in STEADY.items() if name not in (REWARD, VAL)}
    assert titles([student] * 10 + [student | {"actor/entropy": 0.05}] * 5) == []


@pytest.mark.parametrize(
    ("lengths", "found"),
    [((50, 17, 49, 53, 64), []), ((17, 50, *[64] * 9), []), ((13, 9, 25, 43, *[90] * 20), ["The length has exploded"])],
)
def test_one_early_step_of_short_answers_is_no_explosion_but_an_early_climb_is(lengths, found):
    assert titles([STEADY | {LENGTH: length} for length in lengths]) == found


def test_a_validation_score_has_the_standard_error_of_its_prompts_means():
    rewards = {0: (0, 0), 1: (0, 1), 2: (1, 1)}
    batch = [tiny.trajectory([1], [2], group, reward=reward) for group in rewards for reward in rewards[group]]
    assert validation_metrics(batch, 2)["val-aux//standard_error"] == pytest.approx(scipy.stats.sem([0, 0.5, 1]))


def test_a_watch_waits_for_five_steps_and_then_warns_once():
    watch, counts = Watch((notices := []).append), []
    for step in range(1, 8):
        watch.add(step, STEADY | {"response/repetition_ratio": 0.5})
        watch.warn()
        counts.append(len(notices))
    assert counts == [0, 0, 0, 0, 1, 1, 1] and "50% of the answers ended in a loop" in notices[0]


def test_a_resumed_watch_passes_over_logged_values_that_are_no_numbers():
    watch = Watch((notices := []).append)
    watch.start_from({1: STEADY | {"reward/note": "added by hand", "actor/skipped_updates": 1}})
    watch.warn()
    assert len(notices) == 1 and "Updates were skipped" in notices[0]


PROSE = np.random.default_rng(0).integers(1000, size=900).tolist()


@pytest.mark.parametrize(
    ("tokens", "loops"),
    [
        ([], False),
        (PROSE, False),
        ([*PROSE, *[7] * 49], True),
        ([*PROSE, *[7] * 40], False),
        ([*PROSE, *[1, 2, 3] * 20, 0], True),
        (PROSE[:300] * 3 + PROSE[:50], True),
        ([*PROSE[:20], 1, 2, *PROSE[:20], 3, 4] * 4 + PROSE[:19], True),
        (PROSE[:300] * 2 + PROSE[:50], False),
        ([token for start in (100, 200, 300, 400) for token in PROSE[start : start + 50] + PROSE[:20]], False),
    ],
    ids=["empty", "prose", "one token", "a rule", "stopped", "a paragraph", "with a refrain", "twice", "a refrain"],
)
def test_an_answer_ends_in_a_loop_if_a_passage_comes_three_times_running(tokens, loops):
    assert ends_in_a_loop(tiny.trajectory([1], tokens)) == loops


def test_a_loop_in_a_tools_output_is_not_the_models():
    episode = tiny.trajectory([1], [*PROSE[:9], *[7] * 99], sampled=[1] * 9 + [0] * 99, turns=(Turn(9, 0),))
    assert not ends_in_a_loop(episode)


def test_the_tail_is_the_wait_for_the_slowest_tenth_within_the_step():
    ends = [30, *range(1, 19), 25]
    assert [tail_seconds(ends, since) for since in (0, 20, 40)] == [12, 10, 0] and tail_seconds([5], 0) == 0


def scored(group, rule, style):
    return tiny.trajectory([1], [2], group, reward=rule + 3 * style, reward_metrics={"rule": rule, "style": style})


def test_a_parts_share_is_of_the_weighted_differences_within_groups():
    config = RewardConfig(terms={"style": {"function": "a.py:b", "weight": 3}})
    batch = [scored(0, rule, style) for rule in (0, 1) for style in (0, 1)] + [scored(1, 50, 0.1)] * 3
    expected = {"reward/rule/variance_share": 0.1, "reward/style/variance_share": 0.9}
    assert variance_shares([*batch, replace(batch[0], reward=None)], config) == pytest.approx(expected)
    assert variance_shares([replace(t, group=i) for i, t in enumerate(batch[:4])], config) == pytest.approx(expected)
    assert variance_shares(batch[4:], config) == variance_shares(batch, RewardConfig()) == {}


def test_a_lone_scorers_part_leaves_out_the_turns_rewards():
    episode = tiny.trajectory([1], [2], reward=1.5, turns=(Turn(1, 0.5),), reward_metrics={"turn_reward": 0.25})
    assert reward_parts(episode, RewardConfig(turn_weight=2)) == {"rule": 1.0, "turn_reward": 0.25}
