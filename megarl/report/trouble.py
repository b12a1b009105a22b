"""Spotting known training problems, such as collapsed entropy or truncated answers, in a run's metrics."""

from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import NamedTuple

Series = Mapping[str, Mapping[int, float]]  # by metric, and then by step
_RECENT_STEPS = 5


class Trouble(NamedTuple):
    """One problem that a run's metrics show: a title, the evidence, and what to do about it."""

    title: str
    finding: str
    advice: str


def find_trouble(series: Series) -> list[Trouble]:
    return [*_in_recent_steps(series), *_at_any_step(series)]


def _in_recent_steps(series: Series) -> Iterator[Trouble]:
    def recent(name: str) -> float:
        return fmean(list(series[name].values())[-_RECENT_STEPS:]) if series.get(name) else 0.0

    if (share := recent("reward/uniform_group_ratio")) > 0.6 and "critic/vf_loss" not in series:
        yield Trouble(
            "Most groups teach nothing",
            f"In the last steps, {share:.0%} of the groups gave all their answers one reward.",
            "The problems are too easy or too hard. Try data.sampler=pass_rate, algorithm.max_sampling_rounds=4, or "
            "more rollout.samples_per_prompt.",
        )
    if (share := recent("response_length/clip_ratio")) > 0.2:
        yield Trouble(
            "Answers are cut off",
            f"In the last steps, {share:.0%} of the answers reached the limit on tokens.",
            "Raise rollout.max_response_tokens, or set algorithm.overlong_penalty.",
        )
    entropy = list(series.get("actor/entropy", {}).values())
    window = min(_RECENT_STEPS, len(entropy) // 3)
    first, last = (fmean(entropy[:window]), fmean(entropy[-window:])) if window else (0.0, 0.0)
    if window and last < min(first / 4, 0.2):
        yield Trouble(
            "Entropy has collapsed",
            f"Entropy fell from {first:.2f} to {last:.2f}, so the model hardly explores any more.",
            "Lower actor.optimizer.lr, or raise algorithm.entropy_coef, kl_coef or clip_high.",
        )
    if (gap := recent("sync/log_prob_gap") or recent("training/rollout_log_probs_diff_mean")) > 0.05:
        yield Trouble(
            "Engine and trainer disagree",
            f"In the last steps, their log-probs differ by {gap:.2f} on average.",
            "Set algorithm.correction=truncate and, for a model with experts, algorithm.routing_replay=true.",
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
