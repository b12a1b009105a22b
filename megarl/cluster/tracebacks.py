"""Formatting an exception from a user's code as text that is short enough to send, print and store."""

import traceback

from megarl.config.secrets import hide
from megarl.errors import shortened

MESSAGE_CHARS = 8000
_PART_CHARS = 1000  # of one frame or one exception's message, so that a long message leaves the frames in


def traceback_text(error: BaseException) -> str:
    """Return an exception's traceback, shortened and with secrets masked.

    Secrets are masked first, since one that is cut in two would not be found.
    """
    parts = (shortened(hide(part), _PART_CHARS) for part in traceback.format_exception(error))
    return shortened("".join(parts).rstrip(), MESSAGE_CHARS)
