"""Reading Parquet files as plain Python records."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megarl.data.files.columns import Columns, plain_name
from megarl.data.files.records import MAX_DEPTH, MAX_ROW_CHARS, TOO_DEEP, TOO_LARGE, BadRowHandler, Records
from megarl.data.files.text import open_bytes
from megarl.errors import InputError

_BATCH_ROWS = 1024


def read_parquet(path: Path, columns: Columns, on_bad_row: BadRowHandler) -> Records:
    """Yield each row of a Parquet file as its position and a dict of all columns.

    A binary column that megarl has no use for is not read, and its values are None.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with open_bytes(path) as raw, pq.ParquetFile(raw) as file:
            schema, first_row = file.schema_arrow, 0
            unread = {
                field.name: None for field in schema if _holds_bytes(field.type) and not columns.knows(field.name)
            }
            for batch in _batches(file, [name for name in schema.names if name not in unread] if unread else None):
                values, faults = _values_of(batch, columns)
                for row in range(len(batch)):
                    origin = f"{path}, row {first_row + row}"
                    if row in faults:
                        on_bad_row(InputError(f"{origin}: {faults[row]}"))
                    else:
                        yield origin, {name: column[row] for name, column in values.items()} | unread
                first_row += len(batch)
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise InputError(f"cannot read {path} as parquet: {error}") from None


def _holds_bytes(kind: Any) -> bool:
    import pyarrow as pa

    if pa.types.is_dictionary(kind):
        return _holds_bytes(kind.value_type)
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind):
        return True
    return any(_holds_bytes(kind.field(index).type) for index in range(kind.num_fields))


def _batches(file: Any, names: list[str] | None) -> Iterator[Any]:
    """Yield the file in small batches, each within one row group: Arrow cannot join nested columns of over 2 GB."""
    for group in range(file.num_row_groups):
        yield from file.iter_batches(_BATCH_ROWS, row_groups=[group], columns=names)


def _values_of(batch: Any, columns: Columns) -> tuple[dict[str, list[Any]], dict[int, str]]:
    """Return a batch's values by column, and an error message for each row that is too large or too deeply nested.

    Only the columns that megarl knows count towards those limits.
    """
    values: dict[str, list[Any]] = {}
    faults: dict[int, str] = {}
    known = batch.select([index for index, name in enumerate(batch.schema.names) if columns.knows(name)])
    if known.nbytes > MAX_ROW_CHARS:
        faults = {row: TOO_LARGE for row in range(len(known)) if known.slice(row, 1).nbytes > MAX_ROW_CHARS}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if not columns.knows(name):
            values[name] = _unused_values(column)
            continue
        values[name] = (column if _is_media(name, columns) else _as_typed(column)).to_pylist()
        if not column.type.num_fields:  # not nested, so it has no filler nulls
            continue
        for row, value in enumerate(values[name]):
            try:
                values[name][row] = _without_nulls(value, depth=2)
            except RecursionError:
                faults[row] = TOO_DEEP
    return values, faults


def _is_media(name: str, columns: Columns) -> bool:
    return plain_name(name) in columns.image_names or plain_name(name).startswith(("image", "video", "audio"))


def _as_typed(column: Any) -> Any:
    """Cast a binary column to text, and a float32 one to float64 by way of text, so that 0.1 stays 0.1."""
    import pyarrow as pa

    if column.type == pa.binary():
        return column.cast(pa.string())
    return column.cast(pa.string()).cast(pa.float64()) if column.type == pa.float32() else column


def _without_nulls(value: Any, depth: int) -> Any:
    """Remove the None fields from a nested value. Raises RecursionError if it nests too deeply.

    Arrow gives every row the fields of all rows, and the filler nulls would leak into chat templates.
    """
    if not isinstance(value, dict | list):
        return value
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, list):
        return [_without_nulls(item, depth + 1) for item in value]
    return {key: _without_nulls(item, depth + 1) for key, item in value.items() if item is not None}


def _unused_values(column: Any) -> list[Any]:
    """Return the values of a column that megarl only passes on to the reward function, as JSON data.

    A value that Python cannot represent becomes None.
    """
    import pyarrow as pa

    try:
        is_time = pa.types.is_timestamp(column.type) or pa.types.is_time(column.type)  # Python has no nanoseconds
        values = (column.cast(pa.string()) if is_time else _as_typed(column)).to_pylist()
    except (pa.ArrowException, ValueError, OverflowError):
        return [None] if len(column) == 1 else [_unused_values(column.slice(row, 1))[0] for row in range(len(column))]
    return list(map(_as_json_data, values))


def _as_json_data(value: Any) -> Any:
    """Convert a value to JSON data: drop Arrow's filler nulls, and write dates, decimals and the like as text."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {key: _as_json_data(item) for key, item in value.items() if item is not None}
    return list(map(_as_json_data, value)) if isinstance(value, list | tuple) else str(value)
