"""A JSON file of any size as ijson's events, with line numbers and with all that Python's `json` module writes."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import ijson

from megarl.data.files.records import MAX_DEPTH, MAX_ROW_CHARS, TOO_DEEP, TOO_LARGE
from megarl.data.files.text import CHUNK_BYTES, chunks_of
from megarl.errors import InputError

Event = tuple[str, Any]  # ijson's: ("start_map", None), ("map_key", "prompt"), ("string", "Hello"), ...

# ijson 3.6 refuses NaN, Infinity and a byte-order mark between joined files, and turns half a surrogate pair into `?`.
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_UNSUPPORTED = ("NaN", "Infinity", "\ufeff", "\\ud", "\\uD")
_STRING_OR_UNSUPPORTED = re.compile(f"{_STRING}|NaN|-?Infinity|\ufeff", re.DOTALL)
_THROUGH_LAST_STRING = re.compile(f'(?:[^"]*+{_STRING})*+', re.DOTALL)
_CLEARER = {
    "after array element, I expect ',' or ']'": "a comma or `]` must follow each item of a list",
    "premature EOF": "the file ends in the middle of a value; it may have been cut short",
}


class RowTooLargeError(InputError):
    """More than the limit for a row has been read since `JsonEvents.start_row`."""


class JsonEvents:
    """Iterate over `events`, and call `value` to build the value that an event starts. Raises InputError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.line = 1  # of the latest event
        self.repeated_key: str | None = None  # one that an object has had twice since `start_row`
        self.events = self._parse()
        self._row_chars = 0

    @property
    def origin(self) -> str:
        return f"{self.path}, line {self.line}"

    def start_row(self) -> None:
        self._row_chars, self.repeated_key = 0, None

    def value(self, kind: str, scalar: Any, depth: int = 1) -> Any:
        """The value that starts with the event `(kind, scalar)`. `depth` is 1 for a row."""
        if kind == "start_map":
            return self.fill({}, depth)
        if kind == "start_array":
            return self.fill([], depth)
        return float(scalar) if isinstance(scalar, Decimal) else scalar

    def fill(self, container: Any, depth: int) -> Any:
        """Read the rest of the object or list that has just started into `container`. An error leaves it part full."""
        if depth > MAX_DEPTH:
            raise InputError(f"{self.origin}: {TOO_DEEP}")
        key = None
        for kind, item in self.events:
            if kind == "map_key":
                key = item
                if key in container:
                    self.repeated_key = key
                continue
            if kind in ("end_map", "end_array"):
                break
            nested = kind in ("start_map", "start_array")
            if nested:
                item = {} if kind == "start_map" else []
            elif isinstance(item, Decimal):
                item = float(item)
            if key is None:
                container.append(item)
            else:
                container[key] = item
            if nested:
                self.fill(item, depth + 1)
        return container

    def _parse(self) -> Iterator[Event]:
        """ijson is sent a line at a time, since its events and errors carry no position."""
        events = ijson.sendable_list()
        parser, blank = ijson.basic_parse_coro(events, multiple_values=True), True
        try:
            for text, token in self._pieces():
                blank = blank and not text.strip()
                for line in text.encode().splitlines(keepends=True):
                    parser.send(line)
                    yield from events
                    events.clear()
                    self.line += line.endswith(b"\n")
                if token:
                    parser.send(b'""' if token.startswith('"') else b"null ")
                    events[-1] = (events[-1][0], json.loads(token))
                    yield from events
                    events.clear()
            if not blank:
                parser.close()
                yield from events
        except (ijson.JSONError, ValueError, ArithmeticError) as error:
            raise InputError(f"{self.origin}: {_cause(error)}") from None

    def _pieces(self) -> Iterator[tuple[str, str]]:
        """The file as pairs: text that ijson can read, and the token after it that ijson cannot, if there is one."""
        waiting = ""
        for chunk in chunks_of(self.path):
            self._row_chars += len(chunk)
            if self._row_chars > MAX_ROW_CHARS + CHUNK_BYTES:  # the chunk may go on past the row's end
                raise RowTooLargeError(f"{self.origin}: {TOO_LARGE}")
            waiting += chunk
            end = waiting.rfind("\n") + 1
            if not end and '"' in chunk:
                end = _THROUGH_LAST_STRING.match(waiting).end()  # type: ignore[union-attr]
            yield from _split_at_unsupported(waiting[:end])
            waiting = waiting[end:]
        yield from _split_at_unsupported(waiting)


def _split_at_unsupported(text: str) -> Iterator[tuple[str, str]]:
    """`text` must start and end outside any string."""
    start = 0
    if any(mark in text for mark in _UNSUPPORTED):
        for match in _STRING_OR_UNSUPPORTED.finditer(text):
            token = match[0]
            if not token.startswith('"') or "\\ud" in token or "\\uD" in token:
                yield text[start : match.start()], token.removeprefix("\ufeff")
                start = match.end()
    yield text[start:], ""


def _cause(error: Exception) -> str:
    """The first line of a parser's message. ijson's may be bytes."""
    message = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
    cause = re.sub(r"^(parse|lexical) error: ", "", message.splitlines()[0]).rstrip(".")
    return _CLEARER.get(cause, f"this is not JSON: {cause}")
