"""Terminal output: escaping untrusted text, formatting a step's metrics, and turning errors into exit statuses."""

import contextlib
import errno
import io
import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import NoReturn

from megarl.config.secrets import hide, remember_text
from megarl.config.streams import guard_streams
from megarl.errors import InputError, RunError, Stopped

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_REWARD, _MOST_REWARD_PARTS = "critic/score/mean", 8
_COLUMNS = (
    ("train/loss", "loss {:.4f}"),
    ("train/accuracy", "accuracy {:.3f}"),
    ("actor/teacher_kl", "teacher kl {:.3f}"),
    (_REWARD, "reward {:.3f}"),
    ("response_length/mean", "length {:.1f}"),
    ("actor/entropy", "entropy {:.2f}"),
    ("actor/kl", "kl {:.3f}"),
    ("critic/vf_loss", "value loss {:.3f}"),
    ("actor/grad_norm", "grad {:.2f}"),
    ("training/rollout_log_probs_diff_max", "gap {:.0e}"),
    ("training/staleness/mean", "stale {:.1f}"),
    ("timing_s/step", "{:.1f}s"),
    ("val/loss", "val loss {:.4f}"),
    ("val/accuracy", "val accuracy {:.3f}"),
)


def printable(text: str) -> str:
    """Return text that is safe to print, with secrets masked and terminal control characters escaped.

    File names, data and model output all reach messages.
    """
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), hide(text))


def step_line(step: int, total: int, metrics: Mapping[str, float]) -> str:
    """Format one step's main metrics as a line for the terminal or the log."""
    parts = [f"step {step:>{len(str(total))}}/{total}"]
    for name, template in _COLUMNS:
        if name in metrics:
            parts.append(template.format(metrics[name]) + (_reward_parts(metrics) if name == _REWARD else ""))
    if skipped := metrics.get("actor/skipped_updates", 0) + metrics.get("critic/skipped_updates", 0):
        parts.append(f"skipped {skipped:g} non-finite update(s)")
    for name, value in metrics.items():
        if match := re.fullmatch(r"val-core/(.*)/(reward|teacher_kl)/mean@\d+", name, re.DOTALL):
            parts.append(f"val {match[1]} {'' if match[2] == 'reward' else 'teacher kl '}{value:.3f}")
    return "  ".join(parts)


def _reward_parts(metrics: Mapping[str, float]) -> str:
    """Format the mean of each part of the reward, and of the further numbers that the main reward function returns."""
    matches = ((re.fullmatch(r"reward/([^/]*)/mean", name), value) for name, value in metrics.items())
    parts = [f"{match[1]} {value:.3f}" for match, value in matches if match]
    if len(parts) > _MOST_REWARD_PARTS:
        parts[_MOST_REWARD_PARTS:] = [f"{len(parts) - _MOST_REWARD_PARTS} more"]
    return f" ({', '.join(parts)})" if parts else ""


@contextlib.contextmanager
def exit_statuses() -> Iterator[None]:
    """Run a command's body, and turn megarl's errors into a message and an exit status.

    InputError exits with 2, RunError or a full disk with 1, and Stopped with 75. Secrets are masked in all output.
    """
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale lacks must not end a run
    guard_streams()
    for word in sys.argv[1:]:
        remember_text(word)
    try:
        with _output_flushed():
            yield
    except InputError as error:
        _end(f"error: {error}", 2)
    except RunError as error:
        _end(f"error: {error}", 1)
    except Stopped as stop:
        _end(str(stop), os.EX_TEMPFAIL)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        _end(f"error: {error}", 1)


@contextlib.contextmanager
def _output_flushed() -> Iterator[None]:
    """Flush standard output when the block ends or exits. As Python shuts down, a failure would be a traceback."""
    try:
        yield
    except SystemExit:
        sys.stdout.flush()
        raise
    sys.stdout.flush()


def _end(message: str, status: int) -> NoReturn:
    guard_streams(are_logs=True)  # a message that cannot be written must not change the status
    print(printable(message), file=sys.stderr)
    sys.exit(status)
