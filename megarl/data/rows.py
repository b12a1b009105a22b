"""What a data record means: verl's columns, or a plain prompt and answer."""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.data.files.columns import VISUAL, Columns, Record
from megarl.data.files.readers import Records, read_records
from megarl.data.files.text import decode_json
from megarl.errors import InputError
from megarl.trajectory import Ints, Prompt

DEFAULT_SOURCE = "default"
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*(["']content["']\s*:|[^{}]{0,200}["']role["']\s*:)""")
_LONGEST_LITERAL = 1 << 20
_USUAL = Columns()


@dataclass(frozen=True)
class Row:
    origin: str  # the file and position
    prompt: str | list[dict[str, Any]]
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    loop: str | None = None  # its `agent_name`

    def as_prompt(self, tokens: Ints) -> Prompt:
        return Prompt(tokens, self.data_source, self.ground_truth, self.extra_info, as_messages(self.prompt), self.loop)


def rows_of(files: Sequence[Path], columns: Columns) -> Iterator[Row]:
    return (to_row(origin, record, columns) for origin, record in records_of(files, columns))


def records_of(files: Sequence[Path], columns: Columns) -> Records:
    """Some of the files may be empty, as shards can be."""
    empty = True
    for found in (found for file in files for found in read_records(file, columns)):
        empty = False
        yield found
    if empty:
        raise InputError(f"the data file {files[0]} has no rows")


def as_messages(prompt: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def renamed(origin: str, record: Record, columns: Columns) -> Record:
    try:
        return columns.renamed(record)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def to_row(origin: str, given: Record, columns: Columns = _USUAL) -> Row:
    record = renamed(origin, given, columns)
    if "prompt" not in record:
        advice = "" if has_prompt_column(given, columns) else ". Name it with data.prompt_column"
        raise InputError(f"{origin}: there is no `prompt`; the row has {filled(given)}{advice}")
    if any(record.get(column) not in (None, [], "", "[]") for column in VISUAL):
        raise InputError(f"{origin}: the row has images or videos, and vision models are not offered yet")
    prompt = with_system(record, as_prompt(origin, record["prompt"]))
    reward_model, extra_info = (_as_object(origin, record, column) for column in ("reward_model", "extra_info"))
    truth = record.get("ground_truth", reward_model.get("ground_truth", record.get("answer")))
    source = as_text(record.get("data_source", "")).strip() or DEFAULT_SOURCE
    return Row(origin, prompt, source, _whole(truth), extra_info, as_text(record.get("agent_name", "")).strip() or None)


def has_prompt_column(names: Iterable[str], columns: Columns) -> bool:
    return ("prompt", "") in columns.meanings(tuple(names)).values()


def filled(record: Record) -> str:
    return ", ".join(name for name, value in record.items() if value is not None) or "nothing"


def as_text(value: Any) -> str:
    return str(_whole(value))


def as_prompt(origin: str, prompt: Any, column: str = "prompt") -> str | list[dict[str, Any]]:
    if isinstance(prompt, str) and _MESSAGES.match(prompt):
        prompt = _parsed(origin, prompt, column)
    elif isinstance(prompt, int | float) and not isinstance(prompt, bool) and prompt == prompt:
        prompt = as_text(prompt)
    if not isinstance(prompt, str | list):
        raise InputError(f"{origin}: `{column}` must be text or a list of messages, and is a {type(prompt).__name__}")
    if not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise InputError(f"{origin}: `{column}` is empty")
    for number, message in enumerate(prompt if isinstance(prompt, list) else [], 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise InputError(f"{origin}: message {number} of `{column}` must be an object with `role` and `content`")
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise InputError(f"{origin}: message {number} of `{column}` needs text as its `content`")
    return prompt


def with_system(record: Record, prompt: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    """A `system` column opens a prompt that has no system message of its own."""
    system, messages = record.get("system"), as_messages(prompt)
    if isinstance(system, str) and system.strip() and messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    return prompt


def _as_object(origin: str, record: Record, column: str) -> Record:
    value = record.get(column) or {}
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = _parsed(origin, value, column)
    if not isinstance(value, dict):
        raise InputError(f"{origin}: `{column}` must be an object, and is a {type(value).__name__}")
    return value


def _parsed(origin: str, text: str, column: str) -> Any:
    """JSON, or Python's spelling of it, which pandas writes into a cell."""
    text = text.strip()
    try:
        value, end = decode_json(text)
        if end == len(text):
            return value
        fault = "something follows it"
    except ValueError as error:
        fault = str(error)
    try:
        if len(text) <= _LONGEST_LITERAL and "'" in text[:100]:
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        pass
    raise InputError(f"{origin}: `{column}` begins as JSON does, and cannot be read as JSON: {fault}")


def _whole(value: Any) -> Any:
    """A table with one gap or fraction in a column of numbers makes 13 into 13.0, and the gap into NaN."""
    if not isinstance(value, float):
        return value
    return None if value != value else int(value) if value.is_integer() and abs(value) < 2**53 else value
