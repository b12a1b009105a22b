"""Reading what a run has logged, also while it is still writing."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_MAX_LINE_CHARS = 64 << 20
_SAMPLES = re.compile(r"(train|val)_(\d+)\.jsonl")


def json_lines(file: Path) -> Iterator[tuple[dict[str, Any], str]]:
    """A line that is not an object has an empty one. A last line that a kill cut short is left out."""
    if not file.is_file():
        return
    with file.open(encoding="utf-8-sig", errors="replace") as lines:
        for line in iter(lambda: lines.readline(_MAX_LINE_CHARS), ""):  # the parts of a longer one are no objects
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            if isinstance(row, dict):
                yield row, line.rstrip() + "\n"
            elif line.endswith("\n") and line.strip():
                yield {}, line


def metric_lines(folder: Path) -> Iterator[tuple[dict[str, Any], str]]:
    """A line that is not a step's has an empty row."""
    return (
        (row if isinstance(row.get("step"), int) else {}, line) for row, line in json_lines(folder / "metrics.jsonl")
    )


def sample_files(folder: Path) -> list[tuple[str, int, Path]]:
    """Each with its split and step, in that order."""
    matches = ((_SAMPLES.fullmatch(file.name), file) for file in folder.glob("samples/*"))
    return sorted((match[1], int(match[2]), file) for match, file in matches if match)
