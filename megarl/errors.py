"""The failures that megarl explains in its own words."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class InputError(Exception):
    """A recipe, file or model that cannot be used. The message says what, where, and what to do. Exit status 2."""


class RunError(Exception):
    """A run that cannot go on. The message is complete, with a worker's traceback if there is one. Exit status 1."""


class DamagedError(InputError):
    """Stored weights or a checkpoint whose files are not as they were written."""


class WholeFileError(InputError):
    """A row shows that all of its file would be misread, so dropping the row is no cure."""


class WorkerLostError(RunError):
    """A process died, or stalled past its deadline. New workers may well succeed."""


class Stopped(BaseException):
    """A run ended early on request, and the same command goes on with it. Exit status 75.

    Like KeyboardInterrupt it may be raised anywhere, so no `except Exception` must catch it.
    """


def did_you_mean(given: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """The end of a message, or nothing if no name is that similar."""
    return "".join(f"; did you mean {name}?" for name in difflib.get_close_matches(given, list(known), 1, cutoff))


def shortened(text: str, limit: int) -> str:
    """A text of over `limit` characters loses its middle, and says how much."""
    if (excess := len(text) - limit) <= 0:
        return text
    return f"{text[: limit // 2]} [{excess} characters left out] {text[limit // 2 + excess :]}"


@contextlib.contextmanager
def located(origin: str) -> Iterator[None]:
    """Put a place, such as a file and a line, in front of an InputError's message."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{origin}: {error}") from None
