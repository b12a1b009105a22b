"""JSONL, and JSON, which is read a row at a time too."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from megarl.data.files.columns import Record
from megarl.data.files.text import MAX_ROW_CHARS, TOO_LARGE, check_text, decode_json, lines_of, open_text
from megarl.errors import InputError

_WRAPPER = re.compile(r'\{\s*"(?:data|rows|items|records|examples)"\s*:\s*\[')
_SPACE = re.compile(r"[\s\ufeff]*")
_CHUNK = 1 << 16


def read_jsonl(path: Path) -> Iterator[tuple[str, Record]]:
    rule = "each line must be one JSON object"
    for number, line in enumerate(lines_of(path), 1):
        if line := line.strip():
            origin = f"{path}, line {number}"
            try:
                record, end = decode_json(line)
                if end < len(line):
                    raise json.JSONDecodeError("Extra data", line, end)
            except json.JSONDecodeError as error:
                raise InputError(f"{origin}: {error.msg} at column {error.colno}; {rule}") from None
            except ValueError as error:
                raise InputError(f"{origin}: {error}") from None
            yield origin, _as_record(origin, record, rule)


def read_json(path: Path) -> Iterator[tuple[str, Record]]:
    """A list of objects, which may be the one member of an object; or objects in a row, as `datasets` writes them."""
    with open_text(path) as file:
        stream = _Stream(path, file)
        wrapped = stream.take(_WRAPPER)
        if not (wrapped or stream.take(r"\[")):
            while stream.more():
                yield stream.record()
            return
        while not stream.take(r"\]"):
            yield stream.record()
            if not stream.take(r",|(?=\])"):
                raise InputError(f"{stream.origin}: a comma or `]` must follow a row")
        if (wrapped and not stream.take(r"\}")) or stream.more():
            raise InputError(f"{stream.origin}: the file must end after its list of rows")


def _as_record(origin: str, value: Any, rule: str) -> Record:
    if not isinstance(value, dict):
        raise InputError(f"{origin}: {rule}, and this is a {type(value).__name__}")
    return value


class _Stream:
    def __init__(self, path: Path, file: IO[str]) -> None:
        self._path, self._file, self._text, self._at, self._line = path, file, "", 0, 1

    @property
    def origin(self) -> str:
        return f"{self._path}, line {self._line}"

    def more(self) -> bool:
        """Whether anything follows. It moves there, past white space."""
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if len(self._text) - self._at > _CHUNK // 2 or not self._read():
                return self._at < len(self._text)

    def take(self, pattern: str | re.Pattern[str]) -> bool:
        if match := self.more() and re.compile(pattern).match(self._text, self._at):
            self._move(match.end())
        return bool(match)

    def record(self) -> tuple[str, Record]:
        self.more()
        while True:
            try:
                value, end = decode_json(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut_short and len(self._text) - self._at > MAX_ROW_CHARS:
                    raise InputError(f"{self.origin}: {TOO_LARGE}") from None
                if not (cut_short and self._read()):
                    self._move(error.pos)
                    raise InputError(f"{self.origin}: {error.msg.removesuffix(' at')}") from None
            except ValueError as error:
                raise InputError(f"{self.origin}: {error}") from None
        origin = self.origin
        check_text(self._text[self._at : end], origin)
        self._move(end)
        return origin, _as_record(origin, value, "each row must be a JSON object")

    def _move(self, position: int) -> None:
        self._line, self._at = self._line + self._text.count("\n", self._at, position), position

    def _read(self) -> bool:
        """As much again as is waiting, so that a long row is parsed only a few times."""
        if added := self._file.read(max(_CHUNK, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + added, 0
        return bool(added)
