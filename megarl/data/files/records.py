"""What the reader of every format yields, and what it does with a row that it cannot read."""

from collections.abc import Callable, Iterator

from megarl.data.files.columns import Record
from megarl.errors import InputError

Records = Iterator[tuple[str, Record]]  # each with its file and position, for messages
BadRowHandler = Callable[[InputError], None]  # if it returns, the row is skipped and reading goes on

MAX_ROW_CHARS, MAX_DEPTH = 16 << 20, 32
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARS >> 20} MiB"
TOO_DEEP = f"the row nests over {MAX_DEPTH} deep"


def refuse_row(error: InputError) -> None:
    """The default `BadRowHandler`: stop at the first bad row."""
    raise error from None
