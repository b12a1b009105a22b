"""Counting a data source's good and bad rows as they are read, and the notices that tell the user about them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol, TypeVar

from megarl.data.files.columns import Columns, Record
from megarl.data.files.readers import read_records
from megarl.data.images.reader import ImageReader
from megarl.data.images.records import with_marks
from megarl.errors import InputError, WholeFileError, located

_SHOWN = 3
_MAX_OPENING_BAD_ROWS = 100  # a file that opens with so many bad rows has the wrong columns, and is not read to its end


class _InterpretedRow(Protocol):
    """What `ReadStats` needs from an interpreted row, whether for RL or for SFT."""

    @property
    def unused(self) -> tuple[str, ...]: ...
    @property
    def remark(self) -> str | None: ...


ReadRow = TypeVar("ReadRow", bound=_InterpretedRow)


@dataclass
class ReadStats:
    """Reads one entry of `data.train` or `data.val`, and counts its good and bad rows and its unused columns."""

    drops_bad_rows: bool = False
    good: int = 0
    bad: int = 0
    first_bad: list[str] = field(default_factory=list)
    unused: dict[str, None] = field(default_factory=dict)  # the columns' names, in order
    remarks: Counter[str] = field(default_factory=Counter)  # the number of rows that each remark applies to

    def rows(
        self, files: Sequence[Path], columns: Columns, interpret: Callable[[str, Record], ReadRow]
    ) -> Iterator[ReadRow]:
        """Yield the files' good rows, each converted by `interpret`, and count the bad ones. Call `check` afterwards.

        Some of the files may be empty, as shards can be.
        """
        for file in files:
            reader = columns.reader and replace(columns.reader, folder=file.parent)
            for origin, record in read_records(file, columns, self._count_bad):
                try:
                    row = interpret(origin, with_images_read(origin, record, columns, reader))
                except WholeFileError:
                    raise
                except InputError as error:
                    self._count_bad(error)
                    continue
                self.good += 1
                if row.unused:
                    self.unused.update(dict.fromkeys(row.unused))
                if row.remark:
                    self.remarks[row.remark] += 1
                yield row
        if not self.good and not self.bad:
            raise InputError(f"the data file {files[0]} has no rows")

    def reject(self, error: InputError) -> None:
        """Count a row as bad that was read as good but failed a later step, such as tokenising."""
        self.good -= 1
        self._count_bad(error)

    def check(self) -> None:
        """Raise InputError if every row was bad, or if any was and `data.bad_rows` is `refuse`."""
        if self.bad and not self.good:
            raise InputError(self.first_bad[0] + (f"\nAll {self.bad} rows are bad." if self.bad > 1 else ""))
        if self.bad and not self.drops_bad_rows:
            counted = f"{self.bad} of {self.good + self.bad} rows {'is' if self.bad == 1 else 'are'} bad"
            advice = "Correct the file, or set data.bad_rows=drop to go on without bad rows"
            raise InputError("\n".join([*self.first_bad, f"{counted}. {advice}."]))

    def _count_bad(self, error: InputError) -> None:
        self.bad += 1
        if len(self.first_bad) < _SHOWN:
            self.first_bad.append(str(error))
        if self.bad == _MAX_OPENING_BAD_ROWS and not self.good and not self.drops_bad_rows:
            raise InputError(f"{self.first_bad[0]}\nThe first {_MAX_OPENING_BAD_ROWS} rows are all bad.")


def with_images_read(origin: str, record: Record, columns: Columns, reader: ImageReader | None) -> Record:
    """Store a record's images, if the run takes any, and return it with their marks. Raises InputError."""
    if reader is None:
        return record
    with located(origin):
        return with_marks(record, columns.meanings(tuple(record)), reader, columns.image_names[0])


def unused_columns(readings: Iterable[ReadStats]) -> list[str]:
    return list(dict.fromkeys(name for reading in readings for name in reading.unused))


def notices(key: str, readings: Sequence[ReadStats], fate_of_unused: str) -> Iterator[str]:
    """Yield the start-up notices about `data.train` or `data.val`: dropped rows, unused columns, and remarks."""
    if bad := sum(reading.bad for reading in readings):
        first = [fault for reading in readings for fault in reading.first_bad]
        yield dropped_notice(key, bad, sum(reading.good for reading in readings), "data.bad_rows=drop", first)
    if unused := unused_columns(readings):
        names = ", ".join(f"{name:.100}" for name in unused[:50]) + (" and more" if len(unused) > 50 else "")
        yield f"Unused columns of {key}, {fate_of_unused}: {names}"
    for remark, count in sum((reading.remarks for reading in readings), Counter[str]()).items():
        yield f"In {count} row(s) of {key}, {remark}"


def dropped_notice(key: str, dropped: int, kept: int, reason: str, first: Sequence[str]) -> str:
    return f"Dropped {dropped} of {dropped + kept} rows of {key}: {reason}. The first: {'; '.join(first[:_SHOWN])}"
