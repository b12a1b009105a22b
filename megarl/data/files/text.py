"""Opening a data file as text, and JSON within the limits that hold for every row."""

import codecs
import contextlib
import gzip
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

from megarl.errors import InputError

MAX_ROW_CHARS, MAX_DEPTH = 16 << 20, 32
TOO_LARGE, TOO_DEEP = f"the row is over the limit of {MAX_ROW_CHARS >> 20} MiB", f"the row nests over {MAX_DEPTH} deep"
_UNDECODED = re.compile("[\udc80-\udcff\0]")


def open_bytes(path: Path) -> IO[bytes]:
    """A browser may have unpacked a file and kept its name."""
    with path.open("rb") as raw:
        packed = raw.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if packed else path.open("rb")


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Every line ends in `\\n`. Bytes that are not UTF-8 come through, so that `check_text` can name their line."""
    with open_bytes(path) as raw:
        wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        raw.seek(0)
        yield io.TextIOWrapper(raw, "utf-16" if wide else "utf-8-sig", "surrogateescape")


def lines_of(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 2), ""), 1):
            check_text(line, f"{path}, line {number}")
            yield line.removeprefix("\ufeff")  # joined files keep their byte-order marks


def check_text(text: str, origin: str) -> None:
    if len(text) > MAX_ROW_CHARS + 1:
        raise InputError(f"{origin}: {TOO_LARGE}")
    if "\0" in text or (not text.isascii() and _UNDECODED.search(text)):
        raise InputError(f"{origin}: this is not UTF-8 text; save the file as UTF-8")


def decode_json(text: str, start: int = 0) -> tuple[Any, int]:
    """The value at `start`, and where it ends. Raises JSONDecodeError, or ValueError for what JSON would allow."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH and too_deep(value):
        raise ValueError(TOO_DEEP)
    return value, end


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        members = (own.values() if isinstance(own, dict) else own for own in level if isinstance(own, dict | list))
        level = [item for own in members for item in own if isinstance(item, dict | list)]
    return bool(level)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"{next(key for key, _ in pairs if found.pop(key, found) is found)!r} is given twice")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_object)
