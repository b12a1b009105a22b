"""Reading JSONL files, which have one JSON object on each line."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from megarl.data.files.columns import Columns, Record
from megarl.data.files.records import MAX_DEPTH, TOO_DEEP, BadRowHandler, Records, too_deep
from megarl.data.files.text import lines_of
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
    """Parse one line as a JSON object. Raises ValueError, with a message for the user."""
    try:
        value, end = _DECODER.raw_decode(line)
        if end < len(line):
            raise json.JSONDecodeError("Extra data", line, end)
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg.removesuffix(' at')} at column {error.colno}; {_RULE}") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    if not isinstance(value, dict):
        raise ValueError(f"{_RULE}, and this is a {type(value).__name__}")
    if line.count("[") + line.count("{") > MAX_DEPTH and too_deep(value):
        raise ValueError(TOO_DEEP)
    return value


def _object_with_unique_keys(pairs: list[tuple[str, Any]]) -> Record:
    members = dict(pairs)
    if len(members) < len(pairs):
        ((repeated, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"{repeated!r} is given twice")
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_object_with_unique_keys)
