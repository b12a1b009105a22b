"""One value of a row: numbers as text, and lists or objects that a table holds as text."""

import ast
import json
import re
from typing import Any

from megarl.data.files.records import TOO_DEEP, too_deep
from megarl.errors import InputError

_LONGEST_LITERAL = 1 << 20
_PYTHON_SPELLING = re.compile(r"""[^"']*'""")
_PYTHON_TEXT = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_NUMPY_GAP = re.compile(r"array\(|[}'\d]\s+[{'\d]")  # Python would join `'a' 'b'` into one text


def whole(value: Any) -> Any:
    """A table with one gap or fraction in a column of numbers makes 13 into 13.0, and the gap into NaN."""
    if not isinstance(value, float):
        return value
    return None if value != value else int(value) if value.is_integer() and abs(value) < 2**53 else value


def as_text(value: Any) -> str:
    """Empty for a gap."""
    value = whole(value)
    return "" if value is None else str(value)


def parsed(text: str, column: str) -> Any:
    """JSON or, if the first quote is a single one, Python's spelling, which pandas writes. Raises InputError."""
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


def structured(value: Any, column: str, *openings: str) -> Any:
    """The value, parsed if it is text that begins with one of `openings`."""
    return parsed(value, column) if isinstance(value, str) and value.lstrip().startswith(openings) else value
