"""Parquet and JSONL files as plain Python records."""

import codecs
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from megarl.errors import InputError

Records = Iterator[tuple[str, dict[str, Any]]]  # each with where it stands, for messages


def read_files(files: Sequence[str]) -> Records:
    for file in files:
        empty = True
        for found in read_records(file):
            empty = False
            yield found
        if empty:
            raise InputError(f"the data file {file} has no rows")


def read_records(file: str | Path) -> Records:
    path = Path(file)
    if not path.is_file():
        raise InputError(f"the data file {path} {'is a folder; list its files' if path.is_dir() else 'does not exist'}")
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"cannot read {path}: data files must end in {' or '.join(_READERS)}")
    try:
        yield from reader(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from None


def _read_jsonl(path: Path) -> Records:
    with path.open("rb") as raw:
        wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    with path.open(encoding="utf-16" if wide else "utf-8-sig", errors="surrogateescape") as lines:
        try:
            for number, line in enumerate(lines, 1):
                if line := line.lstrip("\ufeff").strip():  # joined files keep their byte-order marks
                    yield f"{path}, line {number}", _parse_line(line, f"{path}, line {number}")
        except UnicodeDecodeError as error:
            raise InputError(f"cannot read {path}: {error}") from None


def _parse_line(line: str, origin: str) -> dict[str, Any]:
    try:
        record = json.loads(line.encode())
    except UnicodeError:
        raise InputError(f"{origin}: this is not UTF-8 text; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{origin}: {error.msg} at column {error.colno}; each line must be one JSON object") from None
    if not isinstance(record, dict):
        raise InputError(f"{origin}: each line must be one JSON object, and this is a {type(record).__name__}")
    return record


def _read_parquet(path: Path) -> Records:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            # In small batches within one row group: Arrow cannot join nested columns of over 2 GB.
            batches = (b for group in range(file.num_row_groups) for b in file.iter_batches(1024, row_groups=[group]))
            for index, record in enumerate(record for batch in batches for record in batch.to_pylist()):
                yield f"{path}, row {index}", _without_nulls(record)
    except pa.ArrowException as error:
        raise InputError(f"cannot read {path} as parquet: {error}") from None


def _without_nulls(value: Any) -> Any:
    """Arrow gives every row the fields of all rows, and the filler nulls would leak into chat templates."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value


_READERS = {".parquet": _read_parquet, ".jsonl": _read_jsonl}
