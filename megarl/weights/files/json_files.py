"""Reading and writing the JSON files of a model folder."""

import json
from pathlib import Path
from typing import Any

from megarl.config.limits import MAX_INDEX_BYTES, MAX_SETTINGS_BYTES, check_size
from megarl.errors import InputError


def read_json(file: Path) -> dict[str, Any]:
    check_size(file, MAX_INDEX_BYTES if file.name.endswith(".index.json") else MAX_SETTINGS_BYTES)
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {file}: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{file} must hold a JSON object")
    return content


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
