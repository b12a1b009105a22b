"""Spotting known training problems, such as collapsed entropy or truncated answers, in a run's metrics."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from megarl.report.history import RECENT_STEPS, REWARD, VALIDATION, MetricHistory, Series, moving_average

_SUDDEN_STEPS = 50
_FEWEST_TOKENS = 8  # of a change in length that is worth a warning
_MAIN_PARTS = ("rule", "turn_reward")  # the task's own scores, which are meant to dominate
_SHARE = re.compile(r"reward/(.*)/variance_share", re.DOTALL)


class Trouble(NamedTuple):
    """One problem that a run's metrics show: a title, the evidence, and what to do about it."""

    title: str
    finding: str
    advice: str

    def __str__(self) -> str:
        return f"Warning: {self.title}. {self.finding} {self.advice}"


def find_trouble(series: Series, running: bool = False) -> list[Trouble]:
    """Return the problems that a run shows now. One that is still `running` is not judged by its first few steps."""
    history = MetricHistory(series)
    found = [*_in_scores(history), *_in_lengths(history), *_in_exploration(history), *_in_answers(history)]
    if running and len(series.get("response_length/mean", ())) < RECENT_STEPS:
        found = []
    return [*found, *_in_the_system(history), *_at_any_step(series)]


def _in_scores(history: MetricHistory) -> Iterator[Trouble]:
    rewards, steps = history.smoothed(REWARD), history.series.get(REWARD, ())
    # A curriculum may lower the reward of a model that is improving, so a rise in validation excuses earlier falls.
    if history.validation_has_risen:
        rewards = rewards[-1 - sum(step > history.last_validation_step for step in steps) :]
    if len(steps) >= 3 * RECENT_STEPS:
        best, last = rewards.max(), rewards[-1]
        if best - last > max(0.5 * abs(best), 0.25 * history.reward_scale):
            yield Trouble(
                "The reward has collapsed",
                f"The training reward fell from {best:.3g} to {last:.3g}.",
                "Go back to a checkpoint from before the fall, and lower actor.optimizer.lr. If the engine's and the "
                "trainer's log-probs drifted apart first, set algorithm.correction=truncate.",
            )
    yield from itertools.islice(_falls_in_validation(history), 1)


def _falls_in_validation(history: MetricHistory) -> Iterator[Trouble]:
    """Compare the mean of the last few validations with the best such mean before, allowing for their noise."""
    for name, source in history.matching(VALIDATION).items():
        steps, scores = list(history.series[name]), list(history.series[name].values())
        window = min(len(scores) // 2, 3)
        if not window or steps[-1] < history.last_validation_step:  # a resume may have changed what is validated
            continue
        means = moving_average(scores, window)
        place = int(means[:-window].argmax())
        peak = max(range(place, place + window), key=scores.__getitem__)
        best, last, best_step = means[place], means[-1], steps[peak]
        standard_error = history.standard_error(source)
        then, now = history.before(REWARD, best_step), history.before(REWARD, steps[-1])
        if best - last > 2.5 * standard_error * math.sqrt(2 / window) and now - then > 0.05 * history.reward_scale:
            yield Trouble(
                "Validation falls while the reward rises",
                f"Since step {best_step}, validation on {source} fell from {scores[peak]:.3g} to {last:.3g}, while the "
                f"training reward rose from {then:.3g} to {now:.3g}.",
                "The model may be exploiting the reward, or memorising the prompts. Read the best-scored samples, "
                "add prompts, or raise algorithm.kl_coef.",
            )


def _in_lengths(history: MetricHistory) -> Iterator[Trouble]:
    """Find answers that have grown or shrunk far. While validation rises, only a sudden change counts."""
    each_step = list(history.series.get("response_length/mean", {}).values())
    if len(each_step) < RECENT_STEPS:
        return
    # A single step is too noisy to compare with, but the length may change before there are enough for a full mean.
    at_the_start = [np.mean(each_step[:count]) for count in range(2, RECENT_STEPS)]
    lengths = np.append(at_the_start, moving_average(each_step, RECENT_STEPS))
    shortest, longest, last = lengths.min(), lengths.max(), lengths[-1]
    if history.validation_has_risen:
        shortest = lengths[-_SUDDEN_STEPS:].min()
        later = lengths[np.minimum(np.arange(len(lengths)) + _SUDDEN_STEPS, len(lengths) - 1)]
        longest = lengths[later < lengths / 4].max(initial=0)
    if last > max(3 * shortest, shortest + _FEWEST_TOKENS):
        yield Trouble(
            "The length has exploded",
            f"The mean answer grew from {shortest:.0f} to {last:.0f} tokens.",
            "Check whether the reward favours long answers. Set algorithm.overlong_penalty, or raise "
            "algorithm.kl_coef.",
        )
    elif last < min(longest / 4, longest - _FEWEST_TOKENS):
        yield Trouble(
            "The length has collapsed",
            f"The mean answer fell from {longest:.0f} to {last:.0f} tokens.",
            "Check what an empty or very short answer scores, with `megarl preview --answer`. Weaken any length "
            "penalty, or lower actor.optimizer.lr.",
        )


def _in_exploration(history: MetricHistory) -> Iterator[Trouble]:
    """Find uniform groups and collapsed entropy, but only in a stalled run: mastering a task causes both too."""
    share, entropy = history.recent("reward/uniform_group_ratio"), history.smoothed("actor/entropy")
    if share > 0.6 and "critic/vf_loss" not in history.series and history.has_stalled:
        yield Trouble(
            "Most groups teach nothing",
            f"In the last steps, {share:.0%} of the groups gave all their answers one reward.",
            "The problems are too easy or too hard. Try data.sampler=pass_rate, algorithm.max_sampling_rounds=4, or "
            "more rollout.samples_per_prompt.",
        )
    if len(entropy) and entropy[-1] < min(entropy[0] / 4, 0.2) and history.has_stalled:
        yield Trouble(
            "Entropy has collapsed",
            f"Entropy fell from {entropy[0]:.2f} to {entropy[-1]:.2f}, so the model hardly explores any more.",
            "Lower actor.optimizer.lr, or raise algorithm.entropy_coef, kl_coef or clip_high.",
        )


def _in_answers(history: MetricHistory) -> Iterator[Trouble]:
    cut = history.smoothed("response_length/clip_ratio")
    is_mending = len(cut) and cut[-1] < 2 / 3 * cut[0]
    if (share := history.recent("response_length/clip_ratio")) > 0.2 and (not is_mending or history.has_stalled):
        yield Trouble(
            "Answers are cut off",
            f"In the last steps, {share:.0%} of the answers reached the limit on tokens.",
            "Raise rollout.max_response_tokens, or set algorithm.overlong_penalty.",
        )
    if (share := history.recent("response/repetition_ratio")) > 0.1:
        yield Trouble(
            "Answers repeat themselves",
            f"In the last steps, {share:.0%} of the answers ended in a loop.",
            "Make sure that such an answer scores less than a clean one, as with algorithm.overlong_penalty. Lower "
            "actor.optimizer.lr, or raise algorithm.kl_coef.",
        )
    for name, part in history.matching(_SHARE).items():
        if part not in _MAIN_PARTS and (share := history.recent(name)) > 0.9:
            yield Trouble(
                "One part dominates the reward",
                f"In the last steps, the part {part} made {min(share, 1):.0%} of the differences between the rewards.",
                "The model learns little from the other parts. Lower this part's weight or scale, or check that the "
                "others ever differ within a group.",
            )


def _in_the_system(history: MetricHistory) -> Iterator[Trouble]:
    if (gap := history.recent("sync/log_prob_gap") or history.recent("training/rollout_log_probs_diff_mean")) > 0.05:
        yield Trouble(
            "Engine and trainer disagree",
            f"In the last steps, their log-probs differ by {gap:.2f} on average.",
            "Set algorithm.correction=truncate and, for a model with experts, algorithm.routing_replay=true.",
        )
    tail, step = history.recent("timing_s/gen_tail"), history.recent("timing_s/step")
    if tail > max(0.3 * step, 1.0) and step and len(history.series["timing_s/gen_tail"]) >= 3:
        yield Trouble(
            "Time is lost to the slowest answers",
            f"In the last steps, {tail:.0f} s of {step:.0f} s went to waiting for the slowest tenth of the answers.",
            "Set run.max_staleness=1, and perhaps rollout.extra_prompts. With tools, lower their time limits.",
        )


def _at_any_step(series: Series) -> Iterator[Trouble]:
    def counted(*names: str) -> str:
        found = [(step, count) for name in names for step, count in series.get(name, {}).items() if count > 0]
        return f"{sum(count for _, count in found):g}, from step {min(found)[0]} on" if found else ""

    in_validation = [name for name in series if name.startswith("val") and name.endswith("/failed")]
    if count := counted("reward/failed", *in_validation):
        advice = "They were left out. The samples with no reward say why."
        yield Trouble("Scoring failed", f"Answers that could not be scored: {count}.", advice)
    if count := counted("actor/skipped_updates", "critic/skipped_updates"):
        advice = "Lower the learning rate, and look for extreme rewards."
        yield Trouble("Updates were skipped", f"Gradients that were not finite: {count}.", advice)
