"""Files and folders that appear whole or not at all, even if the machine loses power."""

import errno
import os
from pathlib import Path


def publish_folder(partial: Path, final: Path) -> None:
    flush_folder(partial)
    partial.rename(final)
    flush(final.parent)


def replace_text(file: Path, text: str) -> None:
    partial = file.with_name(f".{file.name}.partial")
    partial.write_text(text, encoding="utf-8")
    flush(partial)
    partial.replace(file)


def flush_folder(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        flush(path)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot, above all for a folder
            raise
    finally:
        os.close(descriptor)
