"""Temporary folders that a later run removes if their process is killed before it can."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

NODE_LOCAL = Path("/tmp")
_SHARED_MEMORY = Path("/dev/shm")


class TemporaryFolder:
    """A private temporary folder that a later run removes if this process is killed before it calls `close`.

    This process keeps a file in the folder locked while it lives, which is how other runs can tell.
    """

    def __init__(self, prefix: str, longest_tmpdir: int | None = None) -> None:
        """Create the folder in TMPDIR, after removing any abandoned ones.

        If TMPDIR's path has more bytes than `longest_tmpdir`, the folder goes in /tmp, since a socket's path must be
        short.
        """
        given = Path(tempfile.gettempdir())
        for parent in {given, NODE_LOCAL}:
            _remove_abandoned(parent)
        too_long = longest_tmpdir is not None and len(os.fsencode(given)) > longest_tmpdir
        self.path = Path(tempfile.mkdtemp(prefix=prefix, dir=NODE_LOCAL if too_long else given))
        self._owner = (self.path / ".unlocked").open("w")
        with contextlib.suppress(OSError):  # on a file system without locks, no later run can tell that it is abandoned
            fcntl.flock(self._owner, fcntl.LOCK_EX)
            Path(self._owner.name).rename(self.path / _owner_file())

    def adopt_shared_memory(self, files: Iterable[Path]) -> None:
        """Register files in /dev/shm to be deleted when this folder is removed."""
        print(*(file.name for file in files), file=self._owner, flush=True)

    def close(self) -> None:
        _remove(self.path)
        self._owner.close()


def _owner_file() -> str:
    """Return the name of the lock file, which includes this machine's boot id.

    If TMPDIR is shared, another machine's lock may not show here, so its folders must not be taken for abandoned.
    """
    return f".megarl-owner-{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"


def _remove_abandoned(parent: Path) -> None:
    with contextlib.suppress(OSError):
        for folder in [*parent.glob("megarl-*"), *parent.glob("ray*")]:
            with contextlib.suppress(OSError):  # for example, its owner still holds the lock
                if folder.lstat().st_uid == os.getuid() and not folder.is_symlink():
                    with (folder / _owner_file()).open("r+") as owner:
                        fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        _remove(folder)


def _remove(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for name in (folder / _owner_file()).read_text().split():
            (_SHARED_MEMORY / Path(name).name).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
