"""Spotting known training problems, such as collapsed entropy or truncated answers, in a run's metrics."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from statistics import fmean
from typing import NamedTuple

import numpy as np

Series = Mapping[str, Mapping[int, float]]  # by metric, and then by step in ascending order
_RECENT_STEPS, _SUDDEN_STEPS = 5, 50
_REWARD = "critic/score/mean"
_MAIN_PARTS = ("rule", "turn_reward")  # the task's own scores, which are meant to dominate
_VALIDATION = re.compile(r"val-core/(.*)/reward/mean@\d+", re.DOTALL)
_SHARE = re.compile(r"reward/(.*)/variance_share", re.DOTALL)
_WATCHED = re.compile(
    r"(critic/score|reward|response|response_length|val-core)/.*|.*/(failed|entropy|vf_loss|skipped_updates)"
    r"|.*log_prob.*|timing_s/(step|gen_tail)",
    re.DOTALL,
)


class Trouble(NamedTuple):
    """One problem that a run's metrics show: a title, the evidence, and what to do about it."""

    title: str
    finding: str
    advice: str

    def __str__(self) -> str:
        return f"Warning: {self.title}. {self.finding} {self.advice}"


@functools.lru_cache(maxsize=4096)
def is_watched(metric: str) -> bool:
    """Return whether `find_trouble` may read this metric."""
    return bool(_WATCHED.fullmatch(metric))


def find_trouble(series: Series, running: bool = False) -> list[Trouble]:
    """Return the problems that a run shows now. One that is still `running` is not judged by its first few steps."""
    history = _History(series)
    found = [*_in_validation(history), *_in_lengths(history), *_in_exploration(history), *_in_answers(history)]
    if running and len(series.get("response_length/mean", ())) < _RECENT_STEPS:
        found = []
    return [*found, *_in_the_system(history), *_at_any_step(series)]


class _History:
    """Means of a run's metrics over a few steps, which are less noisy than single values."""

    def __init__(self, series: Series) -> None:
        self.series = series
        self.reward_scale = max(abs(self.recent("critic/score/max")), abs(self.recent("critic/score/min"))) or 1.0

    def recent(self, name: str) -> float:
        """Return a metric's mean over its last few steps, or 0 if the run lacks it."""
        return _mean_of_first(reversed(list(self.series.get(name, {}).values())))

    def before(self, name: str, step: int) -> float:
        """Return a metric's mean over the few steps up to `step` or, for a step before its first, over its first."""
        values = self.series.get(name, {})
        earlier = [value for at, value in values.items() if at <= step]
        return _mean_of_first(reversed(earlier) if earlier else values.values())

    def smoothed(self, name: str) -> list[float]:
        """Return a metric's moving average, over a few steps and at most a third of the run. It is [] if too short."""
        values = np.fromiter(self.series.get(name, {}).values(), float)
        window = min(_RECENT_STEPS, len(values) // 3)
        return np.convolve(values, np.ones(window) / window, "valid").tolist() if window else []

    def matching(self, pattern: re.Pattern[str]) -> dict[str, str]:
        """Return the names of the metrics that match, each with the text of the pattern's first group."""
        return {name: match[1] for name in self.series if (match := pattern.fullmatch(name))}

    @functools.cached_property
    def has_learned(self) -> bool:
        """Whether the score has clearly risen, and has kept most of its best gain. Validation counts, if it has run."""
        curves = [list(self.series[name].values()) for name in self.matching(_VALIDATION)]
        curves = [curve for curve in curves if len(curve) > 1] or [self.smoothed(_REWARD)]
        gain, best = (fmean(end(curve) - curve[0] if curve else 0.0 for curve in curves) for end in (_last, max))
        return gain > 0.05 * self.reward_scale and gain >= best / 2

    @functools.cached_property
    def has_stalled(self) -> bool:
        """Whether the run has not learned, or has gained nothing in its second half of at least 25 steps."""
        rewards = list(self.series.get(_REWARD, {}).values())
        if not self.has_learned or len(rewards) < 50:
            return not self.has_learned
        quarter = len(rewards) // 4
        return fmean(rewards[-quarter:]) - fmean(rewards[quarter : 2 * quarter]) < 0.01 * self.reward_scale


def _mean_of_first(values: Iterable[float]) -> float:
    return fmean(list(itertools.islice(values, _RECENT_STEPS)) or [0.0])


def _last(values: list[float]) -> float:
    return values[-1]


def _in_validation(history: _History) -> Iterator[Trouble]:
    for name, source in history.matching(_VALIDATION).items():
        scores = history.series[name]
        best_step = max(scores, key=scores.__getitem__)
        best, later = scores[best_step], [score for step, score in scores.items() if step > best_step]
        if not later:
            continue
        # One low score may be noise, so it must be lower than two in a row need be.
        scale = max(abs(best), history.reward_scale)
        has_fallen = best - later[-1] > 0.15 * scale or (len(later) > 1 and best - max(later[-2:]) > 0.08 * scale)
        then, now = history.before(_REWARD, best_step), history.before(_REWARD, max(scores))
        if has_fallen and now - then > 0.05 * history.reward_scale:
            yield Trouble(
                "Validation falls while the reward rises",
                f"Since step {best_step}, validation on {source} fell from {best:.3g} to {later[-1]:.3g}, while the "
                f"training reward rose from {then:.3g} to {now:.3g}.",
                "The model may be exploiting the reward, or memorising the prompts. Read the best-scored samples, "
                "add prompts, or raise algorithm.kl_coef.",
            )
            return


def _in_lengths(history: _History) -> Iterator[Trouble]:
    """While the score rises, reasoning may grow and padding shrink, so then only a sudden change is trouble."""
    lengths = history.smoothed("response_length/mean")
    if not lengths:
        return
    earlier = lengths[-_SUDDEN_STEPS:] if history.has_learned else lengths
    if lengths[-1] > 3 * min(earlier):
        yield Trouble(
            "The length has exploded",
            f"The mean answer grew from {min(earlier):.0f} to {lengths[-1]:.0f} tokens.",
            "Check whether the reward favours long answers. Set algorithm.overlong_penalty, or raise "
            "algorithm.kl_coef.",
        )
    elif lengths[-1] < max(earlier) / 4:
        yield Trouble(
            "The length has collapsed",
            f"The mean answer fell from {max(earlier):.0f} to {lengths[-1]:.0f} tokens.",
            "Check what an empty or very short answer scores, with `megarl preview --answer`. Weaken any length "
            "penalty, or lower actor.optimizer.lr.",
        )


def _in_exploration(history: _History) -> Iterator[Trouble]:
    """A model that masters its task becomes sure of it, so these count only once it has stopped learning."""
    share, entropy = history.recent("reward/uniform_group_ratio"), history.smoothed("actor/entropy")
    if share > 0.6 and "critic/vf_loss" not in history.series and history.has_stalled:
        yield Trouble(
            "Most groups teach nothing",
            f"In the last steps, {share:.0%} of the groups gave all their answers one reward.",
            "The problems are too easy or too hard. Try data.sampler=pass_rate, algorithm.max_sampling_rounds=4, or "
            "more rollout.samples_per_prompt.",
        )
    if entropy and entropy[-1] < min(entropy[0] / 4, 0.2) and history.has_stalled:
        yield Trouble(
            "Entropy has collapsed",
            f"Entropy fell from {entropy[0]:.2f} to {entropy[-1]:.2f}, so the model hardly explores any more.",
            "Lower actor.optimizer.lr, or raise algorithm.entropy_coef, kl_coef or clip_high.",
        )


def _in_answers(history: _History) -> Iterator[Trouble]:
    cut = history.smoothed("response_length/clip_ratio")
    is_mending = bool(cut) and cut[-1] < 2 / 3 * cut[0]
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


def _in_the_system(history: _History) -> Iterator[Trouble]:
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

    if count := counted(
        "reward/failed", *(name for name in series if name.startswith("val") and name.endswith("/failed"))
    ):
        advice = "They were left out. The samples with no reward say why."
        yield Trouble("Scoring failed", f"Answers that could not be scored: {count}.", advice)
    if count := counted("actor/skipped_updates", "critic/skipped_updates"):
        advice = "Lower the learning rate, and look for extreme rewards."
        yield Trouble("Updates were skipped", f"Gradients that were not finite: {count}.", advice)
