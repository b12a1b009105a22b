"""How a command ends: one message, and the exit status that says what kind of end it was."""

import contextlib
import errno
import io
import os
import sys
from collections.abc import Iterator
from typing import NoReturn

from megarl.cli.text import printable
from megarl.errors import InputError, RunError, Stopped


@contextlib.contextmanager
def exit_statuses() -> Iterator[None]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale lacks must not end a run
    try:
        yield
    except InputError as error:
        _end(f"error: {error}", 2)
    except RunError as error:
        _end(f"error: {error}", 1)
    except Stopped as stop:
        _end(str(stop), os.EX_TEMPFAIL)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        _end(f"error: {error}", 1)


def _end(message: str, status: int) -> NoReturn:
    print(printable(message), file=sys.stderr)
    sys.exit(status)
