"""JSONL: one JSON object on each line."""

import json
from pathlib import Path

from megarl.data.files.columns import Columns, Record
from megarl.data.files.records import BadRowHandler, Records
from megarl.data.files.text import decode_json, lines_of
from megarl.errors import InputError

_RULE = "each line must be one JSON object"


def read_jsonl(path: Path, columns: Columns, on_bad_row: BadRowHandler) -> Records:
    for number, line in enumerate(map(str.strip, lines_of(path)), 1):
        if not line:
            continue
        origin = f"{path}, line {number}"
        try:
            record = _record(line)
        except ValueError as error:
            if number == 1 and (line in ("[", "{") or line.startswith("[{")):  # no later line would be a whole row
                raise InputError(
                    f"{origin}: {error}. If the file is one JSON document, end its name in .json"
                ) from None
            on_bad_row(InputError(f"{origin}: {error}"))
        else:
            yield origin, record


def _record(line: str) -> Record:
    """Raises ValueError."""
    try:
        value, end = decode_json(line)
        if end < len(line):
            raise json.JSONDecodeError("Extra data", line, end)
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg.removesuffix(' at')} at column {error.colno}; {_RULE}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{_RULE}, and this is a {type(value).__name__}")
    return value
