"""Opening a data file, gzipped or not, as bytes, as text or as lines."""

import gzip
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

import filetype
import webencodings

from megarl.data.files.records import MAX_ROW_CHARS, TOO_LARGE
from megarl.errors import InputError

CHUNK_BYTES = 1 << 18
_NOT_TEXT = "this is not UTF-8 text; save the file as UTF-8"


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file for reading bytes, decompressing it if its content is gzip.

    The name is ignored, since a browser may have unpacked a file and kept its `.gz`.
    """
    packed = filetype.guess_mime(path) == "application/gzip"
    return cast(IO[bytes], gzip.open(path)) if packed else path.open("rb")


def chunks_of(path: Path) -> Iterator[str]:
    r"""Yield a file's text in chunks, with `\n` for every line ending.

    The file is read as UTF-8 unless a byte-order mark says UTF-16.
    """
    line, at_start, newlines = 1, True, io.IncrementalNewlineDecoder(None, translate=True)
    with open_bytes(path) as file:
        try:
            chunks, _ = webencodings.iter_decode(iter(lambda: file.read(CHUNK_BYTES), b""), "utf-8", errors="strict")
            for chunk in map(newlines.decode, chunks):
                if "\0" in chunk:
                    line += chunk.count("\n", 0, chunk.index("\0"))
                    raise InputError(f"{path}, line {line}: {_NOT_TEXT}, with no NUL characters")
                if at_start and chunk.lstrip().startswith("```"):
                    raise InputError(f"{path} is inside a Markdown code fence; remove the two lines of ```")
                line, at_start = line + chunk.count("\n"), False
                yield chunk
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise InputError(f"{path}, line {line}: {_NOT_TEXT}") from None
    yield newlines.decode("", final=True)


def lines_of(path: Path) -> Iterator[str]:
    r"""Yield each line of a file, ending in `\n`. A line over the size limit for a row raises InputError at once."""
    number, unfinished = 1, ""
    for chunk in chunks_of(path):
        *lines, unfinished = (unfinished + chunk).split("\n")
        if len(lines[0] if lines else unfinished) > MAX_ROW_CHARS:  # only the first can be longer than a chunk
            raise InputError(f"{path}, line {number}: {TOO_LARGE}")
        number += len(lines)
        for line in lines:
            yield line.removeprefix("\ufeff") + "\n"  # joined files keep their byte-order marks
    if unfinished:
        yield unfinished.removeprefix("\ufeff") + "\n"
