"""Reading the metrics and samples that a run has logged, even while it is still writing them."""

import fcntl
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

LOCK = ".megarl.lock"  # a run locks this file in its folder for as long as it goes on
_MAX_LINE_CHARS = 64 << 20
_SAMPLES = re.compile(r"(train|val)_(\d+)\.jsonl")


def is_running(folder: Path) -> bool:
    """Return whether a run is using a folder now. On a file system without locks, the answer is always no."""
    try:
        with (folder / LOCK).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def json_lines(file: Path) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each line of a JSONL file as its parsed object and its text. A line that is no object gives `{}`.

    A last line that was cut short by a kill is left out, and a missing file yields nothing.
    """
    if not file.is_file():
        return
    with file.open(encoding="utf-8-sig", errors="replace") as lines:
        # A longer line is read in parts, none of which parses.
        for line in iter(lambda: lines.readline(_MAX_LINE_CHARS), ""):
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            if isinstance(row, dict):
                yield row, line.rstrip() + "\n"
            elif line.endswith("\n") and line.strip():
                yield {}, line


def metric_lines(folder: Path) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each line of a run's `metrics.jsonl` as its parsed row and its text. A line with no step gives `{}`."""
    return (
        (row if isinstance(row.get("step"), int) else {}, line) for row, line in json_lines(folder / "metrics.jsonl")
    )


def sample_files(folder: Path) -> list[tuple[str, int, Path]]:
    """Return a run's sample files as (split, step, path), sorted by split and then by step."""
    matches = ((_SAMPLES.fullmatch(file.name), file) for file in folder.glob("samples/*"))
    return sorted((match[1], int(match[2]), file) for match, file in matches if match)


def number(value: Any) -> float | None:
    """Return a logged value if it is a finite number that a chart can show, and otherwise None."""
    return value if isinstance(value, int | float) and abs(value) < 1e300 else None
