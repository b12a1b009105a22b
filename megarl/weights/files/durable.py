"""Files and folders that appear whole or not at all, even if the machine loses power."""

import contextlib
import errno
import os
from pathlib import Path

OWNER_ONLY = 0o600


def publish_folder(partial: Path, final: Path) -> None:
    flush_folder(partial)
    partial.rename(final)
    flush(final.parent)


def replace_text(file: Path, text: str, private: bool = False) -> None:
    """Write a text file atomically. A `private` file can be read by its owner alone, from its first byte on."""
    partial = file.with_name(f".{file.name}.partial")
    try:
        partial.unlink(missing_ok=True)  # one that a killed process left would keep its mode
        partial.touch(OWNER_ONLY if private else 0o666)
        partial.write_text(text, encoding="utf-8")
        flush(partial)
        partial.replace(file)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


def append_whole(file: Path, content: bytes) -> None:
    """Append to a file, without flushing. If the write fails part of the way, the file is put back as it was."""
    existed = file.exists()
    size = file.stat().st_size if existed else 0
    try:
        with file.open("ab") as stream:
            stream.write(content)
    except OSError:
        with contextlib.suppress(OSError):
            if existed:
                os.truncate(file, size)
            else:
                file.unlink()
        raise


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
