"""Writing rows that were given from Python to a data file, which the run then reads like any other."""

import datetime
import decimal
import json
import os
import sys
import uuid
from collections.abc import Iterable, Mapping, Sized
from pathlib import Path
from typing import Any

import filetype

from megarl.data.files.records import MAX_DEPTH, TOO_DEEP
from megarl.data.generated.sources import MAX_ROWS
from megarl.data.images.reader import is_picture
from megarl.errors import InputError, located

_AS_TEXT = (datetime.date, datetime.time, decimal.Decimal, uuid.UUID, os.PathLike)
_MAX_STREAMED_ROWS = MAX_ROWS // 10  # of an iterable without a length, which may have no end


def is_table(value: Any) -> bool:
    """Return whether a value is an Arrow table, a data frame or a `Dataset`."""
    return hasattr(value, "__arrow_c_stream__") or _is_a(value, "datasets", "Dataset")


def write_rows(name: str, rows: Any, stem: Path) -> Path:
    """Write rows to `stem` with the suffix of their format, and return that path. Raises InputError."""
    if _is_a(rows, "datasets", "DatasetDict"):
        raise InputError(
            f"{name} has the splits {', '.join(map(str, rows))}; give one, as in data[{next(iter(rows))!r}]"
        )
    if _is_a(rows, "pandas", "DataFrame"):  # its columns may mix types, which Arrow's cannot
        if not rows.columns.is_unique:
            raise InputError(f"{name} has two columns called {rows.columns[rows.columns.duplicated()][0]!r}")
        frame = (
            rows.reset_index() if any(rows.index.names) and rows.columns.intersection(rows.index.names).empty else rows
        )
        rows = frame.astype(object).where(frame.notna(), None).rename(columns=str).to_dict("records")
    elif _is_a(rows, "datasets", "Dataset") and rows.format["type"] == "custom":
        rows = iter(rows)  # which applies its transform
    elif is_table(rows):
        return _write_table(name, rows, stem.with_suffix(".parquet"))
    if isinstance(rows, Mapping | bytes) or not isinstance(rows, Iterable):
        raise InputError(
            f"{name} must be a list of dicts, an Arrow table, a data frame, a Dataset or a path, and is a "
            f"{type(rows).__name__}"
            + (". For a dict of columns, use pyarrow.table" if isinstance(rows, Mapping) else "")
        )
    return _write_dicts(name, rows, stem.with_suffix(".jsonl"))


def _is_a(value: Any, module: str, name: str) -> bool:
    """Test a value's class without importing a library that the caller has not."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _write_table(name: str, rows: Any, file: Path) -> Path:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        table = rows.with_format("arrow")[:] if _is_a(rows, "datasets", "Dataset") else pa.table(rows)
        pq.write_table(table.replace_schema_metadata(), file)
    except pa.ArrowException as error:
        raise InputError(f"{name} cannot be stored as a table: {error}") from None
    if not len(table):
        raise InputError(f"{name} has no rows")
    return file


def _write_dicts(name: str, rows: Iterable[Any], file: Path) -> Path:
    index = -1
    with file.open("w", encoding="utf-8") as stream:
        for index, row in enumerate(rows):
            if index == _MAX_STREAMED_ROWS and not isinstance(rows, Sized):
                raise InputError(f"{name} has no length and over {index:,} rows; give a list, or set data.generator")
            with located(f"{name}[{index}]"):
                if not isinstance(row, Mapping):
                    raise InputError(f"a row must be a dict, such as {{'prompt': ...}}, and is a {type(row).__name__}")
                print(json.dumps(_as_json_data(row)), file=stream)
    if index < 0:
        raise InputError(f"{name} has no rows")
    return file


def _as_json_data(value: Any, depth: int = 1) -> Any:
    """Convert a row's value to JSON data. Raises InputError for one that would not arrive as it was given."""
    if value is None or isinstance(value, str | int | float):
        return value
    if depth > MAX_DEPTH:
        raise InputError(TOO_DEEP)
    if isinstance(value, Mapping):
        if others := [key for key in value if not isinstance(key, str)]:
            raise InputError(f"the keys of a dict must be text, and one is {others[0]!r:.100}")
        return {key: _as_json_data(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json_data(item, depth + 1) for item in value]
    if isinstance(value, _AS_TEXT):
        return str(value)
    if is_picture(value) or (isinstance(value, bytes) and filetype.is_image(value)):
        from megarl.data.images.decoding import as_data_url, encode

        return as_data_url(value if isinstance(value, bytes) else encode(value))
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and numbers
        return _as_json_data(value.tolist(), depth + 1)
    raise InputError(f"a {type(value).__name__} cannot be in a row; use text, numbers, images, lists and dicts")
