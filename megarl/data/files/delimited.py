"""Reading CSV and TSV files as spreadsheets save them. Every cell stays text, and an empty one becomes None."""

import csv
import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from megarl.data.files.columns import Columns, Record, plain_name
from megarl.data.files.csv_header import SAMPLE_LINES, find_header
from megarl.data.files.records import MAX_ROW_CHARS, TOO_LARGE, BadRowHandler, Records
from megarl.data.files.text import lines_of
from megarl.errors import InputError

_THOUSANDS_OR_DECIMAL = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_TOTALS = ("Total", "TOTAL", "Total:", "Grand Total")
_FIGURE = re.compile(r"\W*\d|=")  # how a number, an amount or a formula starts
_MARKDOWN_RULE = re.compile(r"[-:]{4,}")  # the line under the header of a Markdown table
_BAD_QUOTES = "a cell that begins with a double quote must end with one, and have those inside it doubled"


def _read_delimited(path: Path, columns: Columns, on_bad_row: BadRowHandler, usual_delimiter: str) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    lines = lines_of(path)
    sample = list(itertools.islice(lines, SAMPLE_LINES))
    if not any(map(str.strip, sample)) and not any(map(str.strip, lines)):
        return
    header = find_header(path, sample, columns, usual_delimiter)
    rows = _rows(path, itertools.chain(sample[header.index :], lines), header.delimiter, header.index)
    table = _Table(*next(rows), header.delimiter, columns)
    for origin, cells in rows:
        if table.is_header(cells):  # concatenated files repeat the header, perhaps in another order
            table = _Table(origin, cells, header.delimiter, columns)
        elif header.delimiter == "|" and _MARKDOWN_RULE.fullmatch("".join(cells)):
            continue
        elif fault := table.error_in(cells):
            on_bad_row(InputError(f"{origin}: {fault}"))
        else:
            yield origin, table.record(cells)


read_csv = functools.partial(_read_delimited, usual_delimiter=",")
read_tsv = functools.partial(_read_delimited, usual_delimiter="\t")


class _Table:
    """A CSV header, which checks the rows below it and turns them into records."""

    def __init__(self, origin: str, header: list[str], delimiter: str, columns: Columns) -> None:
        self._delimiter, self._width = delimiter, len(header)
        self._names: dict[int, str] = {}
        for index, name in enumerate(map(str.strip, header)):
            repeated = name in self._names.values()
            if repeated and columns.knows(name):
                raise InputError(f"{origin}: two columns are called {name!r}")
            if name:
                self._names[index] = f"{name} (column {index + 1})" if repeated else name
        self._first_named, self._last_named = min(self._names), max(self._names)
        # An unnamed first column is a table's index. Any other is kept, so that its cells are not lost in silence.
        self._unnamed = [index for index in range(1, len(header)) if index not in self._names]
        self._known = [index for index, name in self._names.items() if columns.knows(name)]
        self._plain_header = sorted(map(plain_name, header))
        self._longest_name = max(map(len, header))

    def is_header(self, cells: list[str]) -> bool:
        first = cells[self._first_named] if len(cells) == self._width else None
        if first is None or len(first) > 2 * self._longest_name or plain_name(first) not in self._plain_header:
            return False
        return sorted(map(plain_name, cells)) == self._plain_header

    def error_in(self, cells: list[str]) -> str | None:
        """Return why these cells are not a valid row of this table, or None if they are."""
        if len(cells) != self._width and (len(cells) <= self._last_named or any(cells[self._width :])):
            return (
                f"the row has {len(cells)} cell(s), and the header {self._width}; text that holds "
                f"{self._delimiter!r} or a line break must be in double quotes"
            )
        if cells[0] in _TOTALS and len(self._names) > 1 and all(map(_FIGURE.match, filter(None, cells[1:]))):
            return "this looks like a spreadsheet's total, and not like a row; remove it"
        if self._delimiter == ";":  # spreadsheets separate with semicolons where the comma is the decimal mark
            for index in self._known:
                if _THOUSANDS_OR_DECIMAL.fullmatch(number := cells[index].strip()):
                    readings = f"{number.replace(',', '')} or {number.replace(',', '.')}"
                    return f"between semicolons, {number} could mean {readings}; write one of those"
        return None

    def record(self, cells: list[str]) -> Record:
        record = {name: cells[index] or None for index, name in self._names.items()}
        for index in self._unnamed:
            if index < len(cells) and cells[index]:
                record[f"column {index + 1}"] = cells[index]
        return record


def _rows(path: Path, lines: Iterator[str], delimiter: str, lines_above: int) -> Iterator[tuple[str, list[str]]]:
    """Yield the position and the cells of each non-blank row. A cell's whitespace is trimmed unless it is quoted."""
    row_lines: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line

    reader = csv.reader(remembered(), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        origin = f"{path}, line {lines_above + reader.line_num + 1}"
        row_lines.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise InputError(f"{origin}: {TOO_LARGE if 'field limit' in str(error) else _BAD_QUOTES}") from None
        if len(row_lines) > 1 and sum(map(len, cells)) > MAX_ROW_CHARS:
            raise InputError(f"{origin}: {TOO_LARGE}")
        trimmed = list(map(str.strip, cells))
        if trimmed != cells:  # before Python 3.12, csv does not tell which cells were quoted
            written = "".join(row_lines)
            trimmed = [cell if cell.strip() and _quoted(cell) in written else cell.strip() for cell in cells]
        if any(trimmed):
            yield origin, trimmed


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'
