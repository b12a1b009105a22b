"""Filling `data.prompt_template`, a prompt with `{column}` wherever a row's value goes."""

import functools
import re
import string
from collections.abc import Callable
from typing import Any, NamedTuple

from megarl.config.limits import MAX_ROW_CHARS, MIB
from megarl.errors import InputError

_ADVICE = "name a column as {question}, and write a literal brace twice"


class _Piece(NamedTuple):
    """One part of a template: literal text, and the column whose value follows it, if any."""

    text: str  # what comes before the value
    column: str | None
    keys: tuple[str, ...] = ()  # into a list or an object, as in {choices[0]}


def columns_in(template: str) -> list[str]:
    """Return the column names that a template uses. Raises InputError if the template cannot be parsed."""
    return [piece.column for piece in _pieces(template) if piece.column]


def fill(template: str, values: dict[str, Any], as_text: Callable[[str, Any], str]) -> str:
    """Return the template with one row's values filled in. Raises InputError.

    `values` is keyed by the names in the template, and `as_text` converts a column's value to text.
    """
    parts, size = [], 0
    for text, column, keys in _pieces(template):
        parts.append(text)
        if column is not None:
            value = functools.reduce(_member, keys, values[column])
            parts.append(as_text("" if keys else column, value))
            size += len(parts[-1])
            if size > MAX_ROW_CHARS:  # a template may name a column many times
                raise InputError(f"data.prompt_template makes a prompt of over {MAX_ROW_CHARS // MIB} MiB of this row")
    return "".join(parts)


@functools.lru_cache(8)
def _pieces(template: str) -> list[_Piece]:
    try:
        parsed = list(string.Formatter().parse(template))
    except ValueError as error:
        raise InputError(f"cannot read data.prompt_template ({error}); {_ADVICE}") from None
    pieces = []
    for text, field, spec, conversion in parsed:
        if spec or conversion:
            raise InputError(f"data.prompt_template has a `:` or `!` in the braces of {field}; {_ADVICE}")
        if not field:  # `\boxed{}` names no column, and stands as it is
            pieces.append(_Piece(text if field is None else f"{text}{{}}", None))
        else:
            pieces.append(_Piece(text, field.partition("[")[0], tuple(re.findall(r"\[([^]]*)]", field))))
    if template and not any(piece.column for piece in pieces):
        raise InputError(f"data.prompt_template names no column, so all prompts would be the same; {_ADVICE}")
    return pieces


def _member(value: Any, key: str) -> Any:
    if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
        return value[int(key)]
    if isinstance(value, dict) and key in value:
        return value[key]
    raise InputError(f"data.prompt_template asks for [{key}] of {value!r:.100}")
