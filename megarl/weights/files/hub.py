"""Downloading a model's or a data set's files from the Hugging Face hub."""

from pathlib import Path
from typing import Any

from megarl.errors import InputError


def download(name: str, failure: str, **options: Any) -> Path:
    """The snapshot's folder. Raises InputError, whose message begins with `failure`."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars():  # they would draw over the run's own, even when all files are cached
            return Path(snapshot_download(name, **options))
    except Exception as error:  # the hub's client raises its own, its HTTP library's and the system's errors
        reason = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise InputError(f"{failure}: {reason}") from None
