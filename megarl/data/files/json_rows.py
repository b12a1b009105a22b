"""Reading a JSON file's rows: a list of objects, an object with such a list in it, or objects one after another."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megarl.data.files.columns import Columns, Record
from megarl.data.files.json_events import Event, JsonEvents, RowTooLargeError
from megarl.data.files.records import BadRowHandler, Records
from megarl.errors import InputError

_USUAL_KEYS = ("data", "rows", "items", "records", "examples")  # for the list of rows


def read_json(path: Path, columns: Columns, on_bad_row: BadRowHandler) -> Records:
    rows_key = _key_of_rows(path, columns)
    stream, previous_line = JsonEvents(path), 0
    for number, event in enumerate(_row_starts(stream, rows_key, columns), 1):
        origin = f"{stream.origin}, item {number}" if stream.line == previous_line else stream.origin
        previous_line = stream.line
        stream.start_row()
        row = stream.value(*event)
        if not isinstance(row, dict):
            on_bad_row(InputError(f"{origin}: each row must be a JSON object, and this is a {type(row).__name__}"))
        elif stream.repeated_key is not None:
            on_bad_row(InputError(f"{origin}: {stream.repeated_key!r} is given twice"))
        else:
            yield origin, row


def _row_starts(stream: JsonEvents, rows_key: str | None, columns: Columns) -> Iterator[Event]:
    """Yield the first event of each row. The caller reads the rest of the row from `stream`."""
    if (first := next(stream.events, None)) is None:
        return
    if rows_key is not None:
        rows_are_read = False
        for _, key in _until("end_map", stream):
            stream.start_row()
            event = next(stream.events)
            if key == rows_key and not rows_are_read:
                yield from _until("end_array", stream)
                rows_are_read = True
            elif _holds_rows(stream.value(*event), columns):
                raise InputError(_two_lists(stream.path, rows_key, key))
    elif first[0] == "start_array":
        yield from _until("end_array", stream)
    else:
        yield first
        yield from stream.events
    if next(stream.events, None):
        raise InputError(f"{stream.origin}: the file must end after its list of rows")


def _until(kind: str, stream: JsonEvents) -> Iterator[Event]:
    for event in stream.events:
        if event[0] == kind:
            return
        yield event


def _key_of_rows(path: Path, columns: Columns) -> str | None:
    """Return the key of the rows if the file wraps them in an object, as `{"data": [...]}` does, and otherwise None."""
    if (members := _only_object(path)) is None:
        return None
    lists = [key for key, value in members.items() if _holds_rows(value, columns) and not columns.knows(key)]
    usual = [key for key in _USUAL_KEYS if isinstance(members.get(key), list)]
    if column := next(filter(columns.knows, members), None):
        if key := next((key for key in lists if key in usual), None):
            raise InputError(
                f"{path}: it has the column {column!r} beside the list {key!r}, so it could be one row or many. "
                f"Remove {column!r} to read that list, or put the whole object in [ ] to read it as one row"
            )
        return None
    if len(lists) > 1:
        raise InputError(_two_lists(path, *lists[:2]))
    return next(iter(lists or usual), None)


def _only_object(path: Path) -> Record | None:
    """Return the file's content if it is a single JSON object, and otherwise None.

    Of a large object, only as much is read as one row may hold.
    """
    stream = JsonEvents(path)
    members: Record = {}
    if next(stream.events, None) != ("start_map", None):
        return None
    try:
        stream.fill(members, depth=-1)  # its rows, two levels down, are at depth 1
    except RowTooLargeError:
        return members
    stream.start_row()
    return None if next(stream.events, None) else members


def _holds_rows(value: Any, columns: Columns) -> bool:
    """Return whether `value` is a list in which some object has a column that megarl knows."""
    return isinstance(value, list) and any(isinstance(row, dict) and any(map(columns.knows, row)) for row in value)


def _two_lists(path: Path, first: str, second: str) -> str:
    return f"{path}: both {first!r} and {second!r} hold rows; put each list in a file of its own"
