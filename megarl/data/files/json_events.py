"""Streaming a JSON file of any size as ijson events, with line numbers and with Python's extensions such as NaN."""

import itertools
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
_STRING_OR_UNSUPPORTED = re.compile(f'{_STRING}|(?P<unfinished>".*)|NaN|-?Infinity|\ufeff', re.DOTALL)
_THROUGH_LAST_STRING = re.compile(f'(?:[^"]*+{_STRING})*+', re.DOTALL)
_CONTAINERS = {"start_map": dict, "start_array": list}
_CLEARER = {
    "after array element, I expect ',' or ']'": "a comma or `]` must follow each item of a list",
    "unallowed token at this point in JSON text": "a value is missing, or a comma has nothing after it",
    "probable comment found in input text, comments are not enabled": "JSON has no comments; remove this one",
    "invalid character inside string": "a string has a raw line break or tab in it, or is cut short",
    "premature EOF": "the file ends in the middle of a value; it may have been cut short",
}


class RowTooLargeError(InputError):
    """Raised when more text than a row may have has been read since `JsonEvents.start_row`."""


class JsonEvents:
    """A streaming parser for one JSON file. Raises InputError for invalid JSON.

    Iterate over `events`, and call `value` to build the whole value that an event starts.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.line = 1  # of the latest event
        self.repeated_key: str | None = None  # a key that an object has had twice since `start_row`
        self.events = itertools.chain.from_iterable(self._events_by_line())
        self._row_chars = 0

    @property
    def origin(self) -> str:
        return f"{self.path}, line {self.line}"

    def start_row(self) -> None:
        """Reset the size limit and `repeated_key` for a new row."""
        self._row_chars, self.repeated_key = 0, None

    def value(self, kind: str, scalar: Any) -> Any:
        """Read and return the whole value that starts with the event `(kind, scalar)`, within a row's limits."""
        if kind in _CONTAINERS:
            return self.fill(_CONTAINERS[kind](), depth=1)
        return float(scalar) if type(scalar) is Decimal else scalar

    def fill(self, container: Any, depth: int) -> Any:
        """Read the rest of the object or list that has just started into `container`. An error leaves it part full."""
        if depth > MAX_DEPTH:
            raise InputError(f"{self.origin}: {TOO_DEEP}")
        events, is_object = self.events, isinstance(container, dict)
        for kind, item in events:
            if kind in ("end_map", "end_array"):
                break
            if is_object:
                key, (kind, item) = item, next(events)
                if key in container:
                    self.repeated_key = key
            if kind != "string":
                item = _CONTAINERS[kind]() if kind in _CONTAINERS else self.value(kind, item)
            if is_object:
                container[key] = item
            else:
                container.append(item)
            if kind in _CONTAINERS:
                self.fill(item, depth + 1)
        return container

    def _events_by_line(self) -> Iterator[list[Event]]:
        """Yield the file's events a line at a time, keeping `line` up to date: ijson reports no positions itself."""
        events = ijson.sendable_list()
        parser, blank = ijson.basic_parse_coro(events, multiple_values=True), True
        try:
            for text, token in self._pieces():
                blank = blank and not text.strip()
                first_line = self.line
                for number, line in enumerate(text.encode().splitlines(keepends=True), first_line):
                    self.line = number
                    parser.send(line)
                    yield events
                    events.clear()
                self.line = first_line + text.count("\n")
                if token:
                    parser.send(b'""' if token.startswith('"') else b"null ")
                    events[-1] = (events[-1][0], json.loads(token))
                    yield events
                    events.clear()
            if not blank:
                parser.send(b"\n")  # or ijson would overlook an open string after the last value
                parser.close()
                yield events
        except ijson.JSONError as error:
            raise InputError(f"{self.origin}: {_cause(error)}") from None
        except (ValueError, ArithmeticError, SystemError):  # the last is ijson 3.6's, for an integer of 4,300 digits
            raise InputError(f"{self.origin}: a number has too many digits") from None

    def _pieces(self) -> Iterator[tuple[str, str]]:
        """Yield the file as pairs: text that ijson can read, and the token after it that ijson cannot, or ""."""
        waiting = ""
        for chunk in chunks_of(self.path):
            self._row_chars += len(chunk)
            if self._row_chars > MAX_ROW_CHARS + CHUNK_BYTES:  # the chunk may go on past the row's end
                raise RowTooLargeError(f"{self.origin}: {TOO_LARGE}")
            waiting += chunk
            end = waiting.rfind("\n") + 1
            within_string = chunk.count('"') <= chunk.count('\\"') + 1  # scanning that again would take quadratic time
            if not end and not within_string:
                end = _THROUGH_LAST_STRING.match(waiting).end()  # type: ignore[union-attr]
            yield from _split_at_unsupported(waiting[:end])
            waiting = waiting[end:]
        yield from _split_at_unsupported(waiting)


def _split_at_unsupported(text: str) -> Iterator[tuple[str, str]]:
    """Split text into the pairs that `JsonEvents._pieces` yields. The text must start outside any string."""
    start = 0
    if any(mark in text for mark in _UNSUPPORTED):
        for match in _STRING_OR_UNSUPPORTED.finditer(text):
            token = match[0]
            if match["unfinished"]:  # an unterminated string, which ijson will report
                break
            if not token.startswith('"') or "\\ud" in token or "\\uD" in token:
                yield text[start : match.start()], token.removeprefix("\ufeff")
                start = match.end()
    yield text[start:], ""


def _cause(error: Exception) -> str:
    """Return a clear one-line message for one of ijson's errors, whose own message may be bytes."""
    message = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
    cause = re.sub(r"^(parse|lexical) error: ", "", message.splitlines()[0]).rstrip(".")
    return _CLEARER.get(cause, f"this is not JSON: {cause}")
