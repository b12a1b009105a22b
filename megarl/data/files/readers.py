"""Reading a data file of any supported format as plain Python records."""

import zlib
from collections.abc import Callable
from pathlib import Path

from megarl.data.files.columns import Columns
from megarl.data.files.delimited import read_csv, read_tsv
from megarl.data.files.json_lines import read_jsonl
from megarl.data.files.json_rows import read_json
from megarl.data.files.parquet import read_parquet
from megarl.data.files.records import BadRowHandler, refuse_row
from megarl.data.files.records import Records as Records
from megarl.errors import InputError

FORMATS: dict[str, Callable[[Path, Columns, BadRowHandler], Records]] = {
    ".parquet": read_parquet,
    ".jsonl": read_jsonl,
    ".ndjson": read_jsonl,
    ".json": read_json,
    ".csv": read_csv,
    ".tsv": read_tsv,
}


def format_of(path: Path) -> str:
    """Return a file's lower-case extension, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_records(file: str | Path, columns: Columns | None = None, on_bad_row: BadRowHandler = refuse_row) -> Records:
    """Yield each row of a data file as its position and a dict under the file's own column names.

    `on_bad_row` is called for an error that is confined to one row, and the row is skipped if it returns. An error in
    the whole file, or one after which the next row cannot be found, raises InputError.
    """
    path = Path(file)
    if not path.is_file():
        raise InputError(f"the data file {path} does not exist")
    if format_of(path) not in FORMATS:
        raise InputError(f"cannot read {path}: data files must end in {', '.join(FORMATS)}, with or without .gz")
    try:
        yield from FORMATS[format_of(path)](path, columns or Columns(), on_bad_row)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from None
