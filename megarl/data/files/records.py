"""Types and limits that the readers of all file formats share."""

from collections.abc import Callable, Iterator
from typing import Any

from megarl.config.limits import MAX_ROW_CHARS as MAX_ROW_CHARS
from megarl.data.files.columns import Record
from megarl.errors import InputError

Records = Iterator[tuple[str, Record]]  # each with its file and position, for messages
BadRowHandler = Callable[[InputError], None]  # if it returns, the row is skipped and reading goes on

MAX_DEPTH = 32
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARS >> 20} MiB"
TOO_DEEP = f"the row nests over {MAX_DEPTH} deep"


def refuse_row(error: InputError) -> None:
    """Raise a bad row's error. This is the default `BadRowHandler`, which stops at the first bad row."""
    raise error from None


def too_deep(value: Any) -> bool:
    """Return whether lists and objects nest more than `MAX_DEPTH` deep in `value`, which counts as the first level."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        members = (container.values() if isinstance(container, dict) else container for container in level)
        level = [item for items in members for item in items if isinstance(item, dict | list)]
    return bool(level)
