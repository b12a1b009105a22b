"""A folder of images that every node sees, named by their hashes. Workers send each other names, and not pixels."""

import contextlib
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from megarl.errors import InputError, RunError, WholeFileError
from megarl.images import DIGEST_BYTES, MARK, ImageKey

if TYPE_CHECKING:
    from PIL.Image import Image

_ADVICE = "set data.image_store to a writable folder that every node sees"


@dataclass(frozen=True)
class ImageStore:
    """New images go into `folder`. Images are looked for there and in the `others`."""

    folder: Path
    others: tuple[Path, ...] = ()

    def for_one_run(self, *others: Path) -> "ImageStore":
        """Return a store that has these images, and keeps new ones, such as tools', in a folder that can be cleared."""
        return ImageStore(self.folder / "episodes" / secrets.token_hex(8), (self.folder, *self.others, *others))

    def add(self, content: bytes, file: Path | None = None) -> ImageKey:
        """Check an image, and store it: as a link, if it is the content of a `file`. Raises InputError."""
        from megarl.data.images.decoding import decode, stored_size

        digest, size = _digest(content), stored_size(content)
        # A stored image has been decoded before. Only decoding would tell whether this one is rotated.
        known = (ImageKey(digest, *sides) for sides in (size, size[::-1]))
        key = next((key for key in known if self.find(key)), None) or ImageKey(digest, *decode(content).size)
        place = _place(self.folder, key)
        try:
            if place.is_file() and not place.is_symlink() and place.stat().st_size == len(content):
                place.touch()
            elif file is None or place.resolve() != file.resolve():
                if place.is_symlink() and place.is_file():  # another run may depend on the file that it links to
                    _put(_earlier_links(place) / _digest(bytes(place.resolve())).hex(), content, place)
                _put(place, content, file)
        except OSError as error:
            raise WholeFileError(f"cannot store an image in {self.folder}: {error.strerror}; {_ADVICE}") from None
        return key

    def find(self, key: ImageKey) -> Path | None:
        return next(self._copies(key), None)

    def _copies(self, key: ImageKey) -> Iterator[Path]:
        for place in (_place(folder, key) for folder in (self.folder, *self.others)):
            if place.is_file():
                yield place
            if place.is_symlink():
                yield from filter(Path.is_file, _earlier_links(place).glob("[!.]*"))

    def marks_in(self, text: str) -> Iterator[tuple[int, int, ImageKey]]:
        """Yield the start, end and key of each mark in a text. One of an image that was never stored is only text."""
        for mark in MARK.finditer(text):
            if self.find(key := ImageKey.of_mark(mark)):
                yield mark.start(), mark.end(), key

    def open(self, key: ImageKey) -> "Image":
        """Return the picture. Raises RunError if its file has gone or changed."""
        from megarl.data.images.decoding import decode

        if (file := self.find(key)) is None:
            raise RunError(
                f"the image {key.name} is not in {self.others[0] if self.others else self.folder}; {_ADVICE}"
            )
        for copy in self._copies(key):
            if _digest(content := copy.read_bytes()) == key.digest:
                return decode(content)
        raise RunError(f"the image {file.resolve()} has changed since the run read it")

    def copy_to(self, folder: Path, keys: Iterable[ImageKey]) -> None:
        """Make `folder` a store that has its own copies of these images. Raises OSError."""
        for key in set(keys):
            if not _place(folder, key).is_file():
                _put(_place(folder, key), (self.find(key) or _place(self.folder, key)).read_bytes())

    def end_step(self, step: int, kept_steps: int) -> None:
        """Delete the images that were last added before the latest `kept_steps` steps. Call it after each step."""
        if not self.folder.is_dir():
            return
        with contextlib.suppress(OSError):  # they only take space
            (self.folder / f"step_{step}").touch()  # its time is by the same clock as the images'
            ends = sorted((file.stat().st_mtime_ns, file) for file in self.folder.glob("step_*"))
            for ended, marker in ends[:-kept_steps]:
                for file in self.folder.glob("*/*"):
                    if file.lstat().st_mtime_ns < ended:
                        file.unlink()
                marker.unlink()

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def check_all_stored(store: ImageStore, keys: Iterable[ImageKey]) -> None:
    """Raise InputError if one of these images is not in the store."""
    for key in keys:
        if store.find(key) is None:
            raise InputError(f"it has the tokens of the image {key.name}, which is not stored")


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:DIGEST_BYTES]


def _place(folder: Path, key: ImageKey) -> Path:
    return folder / key.digest[:1].hex() / key.name


def _earlier_links(place: Path) -> Path:
    """Return the folder of links to the other files that had this entry's content."""
    return place.with_name(f"{place.name}.links")


def _put(place: Path, content: bytes, file: Path | None = None) -> None:
    """Write an entry under another name first, since other processes may be reading or writing the same one."""
    partial = place.with_name(f".{secrets.token_hex(8)}.partial")
    place.parent.mkdir(parents=True, exist_ok=True)
    try:
        if file is None:
            partial.write_bytes(content)
        else:
            partial.symlink_to(file.resolve())
        os.replace(partial, place)
    finally:
        partial.unlink(missing_ok=True)
