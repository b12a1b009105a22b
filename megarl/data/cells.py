"""Cleaning up single values of a data row: numbers that a table made floats, and lists or objects stored as text."""

import ast
import json
import math
import re
from typing import Any

from megarl.data.files.records import TOO_DEEP, too_deep
from megarl.errors import InputError

_LONGEST_LITERAL = 1 << 20
_PYTHON_SPELLING = re.compile(r"""[^"']*'""")
_PYTHON_TEXT = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_NUMPY_GAP = re.compile(r"array\(|[}'\d]\s+[{'\d]")  # Python would join `'a' 'b'` into one text


def undo_float(value: Any) -> Any:
    """Undo a table's conversion of integers to floats: return 13 for 13.0, None for NaN, and other values unchanged.

    One missing value or fraction in a column of integers is enough for pandas to make them all floats.
    """
    if not isinstance(value, float):
        return value
    if math.isnan(value):
        return None
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def as_text(value: Any) -> str:
    """Return a cell's value as text, with 13.0 as "13" and a missing value as the empty string."""
    value = undo_float(value)
    return "" if value is None else str(value)


def parse_json_cell(text: str, column: str) -> Any:
    """Parse a cell's text as JSON or, if its first quote is a single one, as the Python literal that pandas writes.

    Raises InputError, which names `column`.
    """
    is_python = bool(_PYTHON_SPELLING.match(text))
    try:
        if is_python and len(text) > _LONGEST_LITERAL:
            raise ValueError(f"in Python's spelling it may have {_LONGEST_LITERAL >> 20} MiB")
        if is_python and _NUMPY_GAP.search(_PYTHON_TEXT.sub("''", text)):
            raise ValueError("it is an array as NumPy prints it, with no commas; save the table as JSONL or Parquet")
        value = ast.literal_eval(text.strip()) if is_python else json.loads(text)
        if too_deep(value):
            raise ValueError(TOO_DEEP)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise InputError(f"`{column}` begins as JSON does, and cannot be read as JSON: {error!s:.200}") from None
    return value


def parse_if_json(value: Any, column: str, *openings: str) -> Any:
    """Parse a cell as JSON if it is text that begins with one of `openings`, and otherwise return it unchanged."""
    return parse_json_cell(value, column) if isinstance(value, str) and value.lstrip().startswith(openings) else value
