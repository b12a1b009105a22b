"""CSV and TSV as spreadsheets save them. Every cell is text, and an empty one has no value."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from megarl.data.files.columns import Columns, Record, plain_name
from megarl.data.files.text import MAX_ROW_CHARS, TOO_LARGE, lines_of
from megarl.errors import InputError

_HEADER_WITHIN = 20  # lines
_DECIMAL_COMMA, _THOUSANDS = re.compile(r"-?\d+,\d+"), re.compile(r"-?[1-9]\d{0,2},\d{3}")


def read_delimited(path: Path, columns: Columns, usual: str) -> Iterator[tuple[str, Record]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    lines = lines_of(path)
    top = list(itertools.islice(lines, _HEADER_WITHIN))
    if not "".join(top).strip():
        return
    title_lines, delimiter = _find_header(path, top, columns, usual)
    rows = _rows(path, itertools.chain(top[title_lines:], lines), delimiter, title_lines)
    origin, header = next(rows)
    names = {index: name.strip() for index, name in enumerate(header) if name.strip()}
    known = [name for name in names.values() if columns.knows(name)]
    if twice := next((name for name in known if known.count(name) > 1), None):
        raise InputError(f"{origin}: two columns are called {twice!r}")
    for origin, cells in rows:
        again = columns.knows(cells[min(names)][:100]) if len(cells) == len(header) else False  # joined files repeat it
        if again and sorted(map(plain_name, cells)) == sorted(map(plain_name, header)):
            names = {index: name.strip() for index, name in enumerate(cells) if name.strip()}
        elif cells != header:
            if len(cells) <= max(names) or any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(
                    f"{origin}: the row has {len(cells)} cell(s), and the header {len(header)}; text that holds "
                    f"{delimiter!r} or a line break must be in double quotes"
                )
            if cells[0].strip() in ("Total", "TOTAL", "Total:", "Grand Total"):
                raise InputError(f"{origin}: this looks like a spreadsheet's total, and not like a row; remove it")
            record = {name: cells[index].strip() or None for index, name in names.items()}
            yield origin, _with_decimal_point(origin, record, columns) if delimiter == ";" else record


def _find_header(path: Path, top: list[str], columns: Columns, usual: str) -> tuple[int, str]:
    """The first line with a known name among several or, if none has, with one alone; and its delimiter."""
    options = [(index, delimiter) for index in range(len(top)) for delimiter in dict.fromkeys(usual + ",;\t|")]

    def merit(option: tuple[int, str]) -> tuple[bool, bool, int, int]:
        cells = next(csv.reader([top[option[0]][:10_000].rstrip()], delimiter=option[1], skipinitialspace=True), [])
        known = len(set(filter(columns.knows, cells)))
        return known > 0, sum(bool(cell.strip()) for cell in cells) > 1, -option[0], known

    if not merit(best := max(options, key=merit))[0]:
        first = next(line.strip() for line in top if line.strip())
        raise InputError(
            f"{path}: none of the first {_HEADER_WITHIN} lines is a header with a column such as `prompt`; the first "
            f"is {first[:100]!r}. Add a header, or name the column with data.prompt_column"
        )
    return best


def _rows(path: Path, lines: Iterator[str], delimiter: str, above: int) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        origin = f"{path}, line {above + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            quotes = "a cell that begins with a double quote must end with one, and have those inside it doubled"
            raise InputError(f"{origin}: {TOO_LARGE if 'field limit' in str(error) else quotes}") from None
        if sum(map(len, cells)) > MAX_ROW_CHARS:
            raise InputError(f"{origin}: {TOO_LARGE}")
        if any(map(str.strip, cells)):
            yield origin, cells


def _with_decimal_point(origin: str, record: Record, columns: Columns) -> Record:
    """Spreadsheets separate with semicolons where the comma is the decimal mark."""
    for name, value in record.items():
        if value and _DECIMAL_COMMA.fullmatch(value) and columns.knows(name):
            if _THOUSANDS.fullmatch(value):
                readings = f"{value.replace(',', '')} or {value.replace(',', '.')}"
                raise InputError(f"{origin}: between semicolons, {value} could mean {readings}; write one of those")
            record[name] = value.replace(",", ".")
    return record
