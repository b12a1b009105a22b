"""Text for a terminal."""

import re
from collections.abc import Mapping

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_COLUMNS = (
    ("train/loss", "loss {:.4f}"),
    ("critic/score/mean", "reward {:.3f}"),
    ("response_length/mean", "length {:.1f}"),
    ("actor/entropy", "entropy {:.2f}"),
    ("actor/kl", "kl {:.3f}"),
    ("critic/vf_loss", "value loss {:.3f}"),
    ("actor/grad_norm", "grad {:.2f}"),
    ("training/rollout_log_probs_diff_max", "gap {:.0e}"),
    ("training/staleness/mean", "stale {:.1f}"),
    ("timing_s/step", "{:.1f}s"),
    ("val/loss", "val loss {:.4f}"),
)


def printable(text: str) -> str:
    """Escape what a terminal would obey. File names, data and model output all reach messages."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def step_line(step: int, total: int, metrics: Mapping[str, float]) -> str:
    parts = [f"step {step:>{len(str(total))}}/{total}"]
    parts += [template.format(metrics[name]) for name, template in _COLUMNS if name in metrics]
    if skipped := metrics.get("actor/skipped_updates", 0) + metrics.get("critic/skipped_updates", 0):
        parts.append(f"skipped {skipped:g} non-finite update(s)")
    for name, value in metrics.items():
        if match := re.fullmatch(r"val-core/(.*)/reward/mean@\d+", name, re.DOTALL):
            parts.append(f"val {match[1]} {value:.3f}")
    return "  ".join(parts)
