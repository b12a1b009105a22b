"""Writing `report.html`. A run's text reaches the page only as JSON, which its script never treats as markup."""

import base64
import contextlib
import hashlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from string import Template
from typing import Any

from megarl.config import secrets, yaml_text
from megarl.errors import InputError
from megarl.images import MARK, ImageKey
from megarl.report.files import json_lines, metric_lines, sample_files
from megarl.report.trouble import Series, Trouble, find_trouble
from megarl.weights.files.durable import replace_text

REPORT = "report.html"
MAX_STEPS, MAX_SAMPLE_BYTES, MAX_TEXT_CHARS = 40, 16 << 20, 20_000  # MAX_STEPS is for each split
MAX_IMAGE_BYTES = 16 << 20
_ASSETS = Path(__file__).parent
_SHOWN = re.compile(
    r"(critic/score|response_length|timing_s|val-core|train|val)/.*|.*/(entropy|kl|grad_norm|vf_loss)|.*diff.*"
)


def write_report(folder: Path, rows: Iterable[dict[str, Any]] | None = None) -> tuple[Path, list[Trouble]]:
    """Write `report.html` in a run's folder, and return its path and the trouble found in the metrics.

    `rows`, which may be empty, are used in place of those in `metrics.jsonl`. Raises InputError or OSError.
    """
    series = _series((row for row, _ in metric_lines(folder) if row) if rows is None else rows)
    if not series and rows is None:
        raise InputError(f"{folder} has no metrics.jsonl with a step in it, so there is no run to report on")
    trouble = find_trouble(series)
    recipe = _recipe(folder / "config.yaml")  # read before the samples, which may repeat its secrets
    data = {
        "name": secrets.hide(folder.resolve().name),
        "series": {
            secrets.hide_in_name(name): list(values.items())
            for name, values in series.items()
            if _SHOWN.fullmatch(name)
        },
        "trouble": [problem._asdict() for problem in trouble],
        "samples": (samples := _samples(folder)),
        "images": _images(folder, samples),
        "recipe": secrets.hide(recipe),
    }
    script, style, page = ((_ASSETS / f"page.{kind}").read_text("utf-8") for kind in ("js", "css", "html"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    embedded = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    replace_text(folder / REPORT, Template(page).substitute(script=script, style=style, digest=digest, data=embedded))
    return folder / REPORT, trouble


def _recipe(config: Path) -> str:
    """Return the text of a run's recipe with its secrets masked.

    If the file cannot be parsed, its secrets cannot be found, so the result is "".
    """
    try:
        tree = yaml_text.read(config)
        secrets.remember_recipe(tree)
        return (
            yaml_text.dump(secrets.masked(tree))
            if secrets.literal_credentials(tree)
            else config.read_text("utf-8", errors="replace")
        )
    except (InputError, OSError, ValueError):
        return ""


def _series(rows: Iterable[dict[str, Any]]) -> Series:
    series: dict[str, dict[int, float]] = defaultdict(dict)
    for step, row in sorted({row.pop("step"): row for row in rows}.items()):
        for name, value in row.items():
            if _number(value) is not None:
                series[name][step] = value
    return dict(series)


def _samples(folder: Path) -> list[dict[str, Any]]:
    """Return the logged samples of evenly spaced steps, including the first and the last, within the size limit."""
    files, chosen = sample_files(folder), []
    for split_files in ([file for file in files if file[0] == split] for split in ("train", "val")):
        places = (
            {round(index * (len(split_files) - 1) / (MAX_STEPS - 1)) for index in range(MAX_STEPS)}
            if split_files
            else ()
        )
        chosen += [split_files[place] for place in sorted(places)]
    found = []
    for split, step, file in chosen:
        try:
            rows, room = [_sample(row) for row, _ in json_lines(file) if row], MAX_SAMPLE_BYTES // len(chosen)
        except OSError:  # the rest of the report is still of use
            continue
        fitting = max(len(rows) * room // max(len(json.dumps(rows)), room), 1)
        found.append({"split": split, "step": step, "count": len(rows), "rows": rows[:fitting]})
    return found


def _images(folder: Path, samples: list[dict[str, Any]]) -> dict[str, str]:
    """Return the thumbnails of the samples' images in base64, by name, the latest first, within the size limit."""
    latest_first = sorted(samples, key=lambda file: -file["step"])
    marks = (mark for file in latest_first for mark in MARK.finditer(json.dumps(file["rows"])))
    found, room = dict[str, str](), MAX_IMAGE_BYTES
    for name in dict.fromkeys(ImageKey.of_mark(mark).name for mark in marks):
        with contextlib.suppress(OSError):
            file = folder / f"samples/images/{name}.jpg"
            if not file.is_symlink() and file.is_file() and (size := file.stat().st_size) <= room:
                found[name], room = base64.b64encode(file.read_bytes()).decode(), room - size
    return found


def _sample(row: dict[str, Any]) -> dict[str, Any]:
    given = row.get("messages")
    messages = [message for message in given if isinstance(message, dict)] if isinstance(given, list) else []
    plain = [{"role": "prompt", "content": row.get("prompt")}, {"role": "assistant", "content": row.get("response")}]
    labels = {name: _text(row.get(name)) for name in ("finish", "data_source", "group", "failure")}
    return labels | {"reward": _number(row.get("reward")), "turns": list(map(_turn, messages or plain))}


def _turn(message: dict[str, Any]) -> dict[str, Any]:
    given = message.get("tool_calls")
    calls = (
        [call.get("function", call) if isinstance(call, dict) else call for call in given]
        if isinstance(given, list)
        else []
    )
    named = [call if isinstance(call, dict) else {"arguments": call} for call in calls]
    texts = {name: _text(message.get(name)) for name in ("role", "content", "reasoning_content")}
    return texts | {"calls": [f"{_text(call.get('name'))}({_text(call.get('arguments'))})" for call in named]}


def _text(value: Any) -> str:
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = secrets.hide(text)  # before the text is cut, which could leave half of a secret
    if (excess := len(text) - MAX_TEXT_CHARS) > 0:
        return f"{text[: MAX_TEXT_CHARS // 2]}\n[{excess} characters left out]\n{text[-MAX_TEXT_CHARS // 2 :]}"
    return text


def _number(value: Any) -> float | None:
    return value if isinstance(value, int | float) and abs(value) < 1e300 and math.isfinite(value) else None
