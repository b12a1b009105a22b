"""Where megarl keeps what later runs of the same user can reuse."""

import os
from pathlib import Path


def cache_folder(kind: str) -> Path:
    """Return the folder for one kind of cached file, which may not exist yet. Raises OSError if there is no home."""
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "megarl" / kind
    except RuntimeError as error:
        raise FileNotFoundError(str(error)) from None
