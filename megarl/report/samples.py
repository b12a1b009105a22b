"""Choosing the samples and images that a report shows, and reducing them to plain texts and numbers."""

import base64
import contextlib
import json
from pathlib import Path
from typing import Any

from megarl.config import secrets
from megarl.images import MARK, ImageKey
from megarl.report.files import json_lines, number, sample_files

MAX_STEPS, MAX_TEXT_CHARS = 40, 20_000  # MAX_STEPS is for each split


def shown_samples(folder: Path, max_bytes: int) -> list[dict[str, Any]]:
    """Return the logged samples of evenly spaced steps, including the first and the last, within `max_bytes`."""
    files, chosen = sample_files(folder), []
    for split in ("train", "val"):
        if split_files := [file for file in files if file[0] == split]:
            places = {round(index * (len(split_files) - 1) / (MAX_STEPS - 1)) for index in range(MAX_STEPS)}
            chosen += [split_files[place] for place in sorted(places)]
    found = []
    for split, step, file in chosen:
        try:
            rows, room = [_sample(row) for row, _ in json_lines(file) if row], max_bytes // len(chosen)
        except OSError:  # the rest of the report is still of use
            continue
        fitting = max(len(rows) * room // max(len(json.dumps(rows)), room), 1)
        found.append({"split": split, "step": step, "count": len(rows), "rows": rows[:fitting]})
    return found


def shown_images(folder: Path, samples: list[dict[str, Any]], max_bytes: int) -> dict[str, str]:
    """Return the thumbnails of the samples' images in base64, by name, the latest first, within `max_bytes`."""
    latest_first = sorted(samples, key=lambda file: -file["step"])
    marks = (mark for file in latest_first for mark in MARK.finditer(json.dumps(file["rows"])))
    found, room = dict[str, str](), max_bytes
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
    parts, turn_rewards = row.get("reward_parts"), row.get("turn_rewards")
    return {
        **{name: _text(row.get(name)) for name in ("finish", "data_source", "group", "failure", "ground_truth")},
        **{name: number(row.get(name)) for name in ("reward", "advantage")},
        "extra_info": _text(row.get("extra_info") or None),
        "parts": [(_text(name), number(value)) for name, value in parts.items()] if isinstance(parts, dict) else [],
        "turn_rewards": list(map(number, turn_rewards)) if isinstance(turn_rewards, list) else [],
        "turns": list(map(_turn, messages or plain)),
    }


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
