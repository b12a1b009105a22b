"""Data files of every format as plain Python records."""

import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from megarl.data.files.columns import Columns, Record
from megarl.data.files.delimited import read_delimited
from megarl.data.files.json_rows import read_json, read_jsonl
from megarl.data.files.text import MAX_DEPTH, MAX_ROW_CHARS, TOO_DEEP, TOO_LARGE, open_bytes
from megarl.errors import InputError

Records = Iterator[tuple[str, Record]]  # each with where it stands, for messages


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_records(file: str | Path, columns: Columns | None = None) -> Records:
    """Under the file's own names for its columns."""
    path = Path(file)
    if not path.is_file():
        raise InputError(f"the data file {path} does not exist")
    if format_of(path) not in FORMATS:
        raise InputError(f"cannot read {path}: data files must end in {', '.join(FORMATS)}, with or without .gz")
    try:
        yield from FORMATS[format_of(path)](path, columns or Columns())
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def _read_parquet(path: Path, columns: Columns) -> Records:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with open_bytes(path) as raw, pq.ParquetFile(raw) as file:
            # In small batches within one row group: Arrow cannot join nested columns of over 2 GB.
            groups, index = range(file.num_row_groups), 0
            for batch in (own for group in groups for own in file.iter_batches(1024, row_groups=[group])):
                unused = {name: "" for name in batch.schema.names if not columns.knows(name)}
                batch = _plain_types(batch.select([i for i, own in enumerate(batch.schema.names) if own not in unused]))
                for row in range(len(batch)) if batch.nbytes > MAX_ROW_CHARS else ():
                    if batch.slice(row, 1).nbytes > MAX_ROW_CHARS:
                        raise InputError(f"{path}, row {index + row}: {TOO_LARGE}")
                for record in batch.to_pylist():
                    origin, index = f"{path}, row {index}", index + 1
                    yield origin, {name: _without_nulls(origin, value, 2) for name, value in record.items()} | unused
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise InputError(f"cannot read {path} as parquet: {error}") from None


def _plain_types(batch: Any) -> Any:
    """Bytes as text, and 0.1 in 32 bits as 0.1."""
    import pyarrow as pa

    for index, field in enumerate(batch.schema):
        if field.type in (pa.binary(), pa.float32()) and not field.name.startswith(("image", "video")):
            text = batch[index].cast(pa.string())
            batch = batch.set_column(index, field.name, text if field.type == pa.binary() else text.cast(pa.float64()))
    return batch


def _without_nulls(origin: str, value: Any, depth: int) -> Any:
    """Arrow gives every row the fields of all rows, and the filler nulls would leak into chat templates."""
    if not isinstance(value, dict | list):
        return value
    if depth > MAX_DEPTH:
        raise InputError(f"{origin}: {TOO_DEEP}")
    if isinstance(value, list):
        return [_without_nulls(origin, item, depth + 1) for item in value]
    return {key: _without_nulls(origin, item, depth + 1) for key, item in value.items() if item is not None}


FORMATS: dict[str, Callable[[Path, Columns], Records]] = {
    ".parquet": _read_parquet,
    ".jsonl": lambda path, _: read_jsonl(path),
    ".ndjson": lambda path, _: read_jsonl(path),
    ".json": lambda path, _: read_json(path),
    ".csv": lambda path, columns: read_delimited(path, columns, ","),
    ".tsv": lambda path, columns: read_delimited(path, columns, "\t"),
}
