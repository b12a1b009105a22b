"""Checks that halt a broken run, which would otherwise only waste device time or spoil its checkpoints."""

from collections.abc import Mapping

from megarl.config.roles import ROLES
from megarl.config.run import RunConfig
from megarl.trainer.logs.metrics import Metrics


def skipped_in_a_row(before: Mapping[str, int], metrics: Metrics) -> dict[str, int]:
    """Count, by role, the consecutive steps up to this one that skipped an update for a non-finite gradient.

    `before` is the result for the previous step. A role that skipped nothing in this step is left out.
    """
    trained = (role.name for role in ROLES if role.trained)
    return {role: before.get(role, 0) + 1 for role in trained if metrics.get(f"{role}/skipped_updates")}


def reason_to_halt(skipped: Mapping[str, int], metrics: Metrics, run: RunConfig) -> str | None:
    """Return why the run must halt, or None: too many steps with skipped updates, or too large a log-prob gap."""
    for role, count in skipped.items():
        if count >= run.max_skipped_steps:
            return (
                f"the {role}'s gradient has not been finite for {count} step(s) in a row, which is "
                "run.max_skipped_steps; those updates were skipped. Look for huge rewards, or lower the learning rate"
            )
    gap = metrics.get("sync/log_prob_gap", metrics.get("training/rollout_log_probs_diff_mean", 0.0))
    if run.replay is None and not gap <= run.max_log_prob_gap:
        return (
            f"the engine's and the trainer's log-probs differ by {gap:.3g} on average, above "
            f"run.max_log_prob_gap={run.max_log_prob_gap:g}; the engine is not serving the policy being trained"
        )
    return None
