"""Which line of a CSV or TSV file is its header, and which character separates its cells."""

import csv
from dataclasses import dataclass
from pathlib import Path

from megarl.data.files.columns import Columns
from megarl.errors import InputError

HEADER_WITHIN = 20  # lines
SAMPLE_LINES = 2 * HEADER_WITHIN
_DELIMITERS = ",;\t|"
_LONGEST_HEADER = 10_000  # characters


@dataclass(frozen=True)
class Header:
    """A line taken as a header."""

    index: int  # the number of lines above it
    delimiter: str
    cells: list[str]
    known: int  # how many different cells name a column that megarl knows

    @property
    def names(self) -> int:
        return _filled(self.cells)


def find_header(path: Path, lines: list[str], columns: Columns, usual_delimiter: str) -> Header:
    """The first of `lines`, the file's first `SAMPLE_LINES`, that names a known column and is not plainly a title.

    The lines above it are skipped, so where they could be rows, it raises InputError.
    """
    candidates = [_as_header(index, line, columns, usual_delimiter) for index, line in enumerate(lines[:HEADER_WITHIN])]
    if not (candidates := [candidate for candidate in candidates if candidate.known]):
        first = next(filter(None, map(str.strip, lines)), "")
        raise InputError(
            f"{path}: none of the first {HEADER_WITHIN} lines is a header with a column such as `prompt`; the first "
            f"is {first[:100]!r}. Add a header, or name the column with data.prompt_column"
        )
    header = candidates[0]
    for later in candidates[1:]:
        if _could_replace(later, header, lines):
            if not _is_title(header, later, lines):
                raise InputError(
                    f"{path}: line {header.index + 1} and line {later.index + 1} could each be the header. If line "
                    f"{later.index + 1} is, remove the lines above it. If it is a row, make it the file's last, or "
                    "save the file as JSONL"
                )
            header = later
    if _is_among_rows(header, lines):
        raise InputError(
            f"{path}: line {header.index + 1} could be the header, or one more row like those above it. Add a header "
            "as the first line, or leave an empty line between a title and the header"
        )
    return header


def _as_header(index: int, line: str, columns: Columns, usual_delimiter: str) -> Header:
    """The line, split at whichever delimiter shows the most known names."""
    readings = []
    for delimiter in dict.fromkeys(usual_delimiter + _DELIMITERS):
        cells = _cells(line, delimiter)
        readings.append(Header(index, delimiter, cells, len(set(filter(columns.knows, cells)))))
    return max(readings, key=lambda header: (header.known > 0, header.names > 1, header.known))


def _could_replace(later: Header, header: Header, lines: list[str]) -> bool:
    """Whether `later` says more than `header` does, and has rows of its own shape below it."""
    says_more = later.known > header.known or (header.names == 1 and later.names > 1)
    if not says_more or later.index not in _rows_below(header, lines):  # it may be inside a quoted cell
        return False
    fitting = [_fits(cells, later) for cells in _rows_below(later, lines).values()]
    return any(fitting) and (2 * sum(fitting) >= len(fitting) or not _reads_as_prose(later, lines))


def _is_title(header: Header, later: Header, lines: list[str]) -> bool:
    """Whether `header`, such as a lone `Question`, can only be a title above `later`: it has no rows of its own."""
    rows = _rows_below(header, lines)
    if _reads_as_prose(later, lines) or any(_fits(cells, header) for at, cells in rows.items() if at < later.index):
        return False
    return header.names == 1 or not _fits(rows[later.index], header)


def _reads_as_prose(header: Header, lines: list[str]) -> bool:
    """Whether the line is punctuated as `Rhyme with these; problem; solution` is."""
    return header.known < header.names and f"{header.delimiter} " in lines[header.index]


def _is_among_rows(header: Header, lines: list[str]) -> bool:
    """Whether the line may be a row with a word such as `problem` in it, in a file that has no header."""
    if header.index == 0 or header.known > 1 or header.names == 1:
        return False
    if header.index == 1 and not any(" " in name.strip() for name in header.cells):  # a title, and then `id,prompt`
        return False
    return all(_filled(_cells(line, header.delimiter)) == header.names for line in lines[: header.index])


def _rows_below(header: Header, lines: list[str]) -> dict[int, list[str]]:
    """The rows that are not blank, by the index of the line on which each starts."""
    below = (line[:_LONGEST_HEADER].rstrip("\n") + "\n" for line in lines[header.index + 1 :])
    reader = csv.reader(below, delimiter=header.delimiter, skipinitialspace=True)
    rows, start = {}, header.index + 1
    for cells in reader:
        if _filled(cells):
            rows[start] = cells
        start = header.index + 1 + reader.line_num
    return rows


def _fits(cells: list[str], header: Header) -> bool:
    """Whether a row reaches the header's last name, and has nothing beyond it."""
    width = max(index for index, name in enumerate(header.cells) if name.strip()) + 1
    return len(cells) >= width and not _filled(cells[width:])


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:_LONGEST_HEADER].rstrip()], delimiter=delimiter, skipinitialspace=True), [])


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
