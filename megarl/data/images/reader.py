"""Reading an image from any of the forms in which one is given, and replacing it with its mark."""

import base64
import os
import re
import sys
import time
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from megarl.config.limits import MAX_IMAGE_BYTES, MIB, check_size
from megarl.data.images.store import ImageStore
from megarl.errors import InputError

IMAGE_PARTS = ("image", "image_url", "input_image")  # the types of a message's part that is an image
NO_IMAGES = "there is an image, and the run takes none; use a vision-language model, and set model.images=true"
# The keys that hold the image in an object: Hugging Face's, verl's, OpenAI's and Anthropic's. The first one counts.
_HOLDERS = ("bytes", "image", "image_url", "url", "path", "source", "base64", "data")
_SIZES = ("min_pixels", "max_pixels", "resized_height", "resized_width")
_BARE_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|UklGR|R0lGOD)[\w+/=\s-]{50,}")  # of a PNG, JPEG, WebP or GIF file
_FETCH_TIMEOUT_S = 30


@dataclass(frozen=True)
class ImageReader:
    """Stores images. It opens files only if it has a `folder` for relative paths, which only a data file's has."""

    store: ImageStore
    hosts: tuple[str, ...] = ()  # from which it may fetch
    folder: Path | None = None

    def mark(self, given: Any) -> str:
        """Store a Pillow image, a file's bytes, a URL, a path, or an object that holds one. Raises InputError."""
        while isinstance(given, Mapping):
            given = _held_by(given)
        if is_picture(given):
            from megarl.data.images.decoding import encode

            given = encode(given)
        if isinstance(given, bytes | bytearray):
            return self._stored(bytes(given))
        if not isinstance(given, str | os.PathLike) or not (text := str(given).strip()):
            raise InputError(f"an image must be a path, a URL or a file's bytes, and is {given!r:.100}")
        if text[:5].lower() == "data:":
            return self._stored(_from_data_url(text))
        if _BARE_BASE64.fullmatch(text):
            return self._stored(_from_data_url(f",{text}"))
        is_url = re.match(r"https?://", text, re.IGNORECASE)
        try:
            return self._stored(self._fetch(text)) if is_url else self._from_file(text)
        except InputError as error:
            raise type(error)(f"{text.partition('?')[0] if is_url else text:.200}: {error}") from None

    def _stored(self, content: bytes, file: Path | None = None) -> str:
        if len(content) > MAX_IMAGE_BYTES:
            raise InputError(f"the image's file is over the limit of {MAX_IMAGE_BYTES // MIB} MiB")
        return self.store.add(content, file).mark

    def _from_file(self, text: str) -> str:
        if self.folder is None:
            raise InputError("only a data file may name an image by its path; give its bytes, or a data: URL")
        path = Path(os.path.expanduser(unquote(text[7:]) if text.startswith("file://") else text))
        file = next(filter(os.path.exists, (self.folder / path, path)), None)
        if file is None:
            where = "" if path.is_absolute() else f" in {self.folder}, or in the working folder"
            raise InputError(f"there is no such image{where}")
        check_size(file, MAX_IMAGE_BYTES)
        try:
            return self._stored(file.read_bytes(), file)
        except OSError as error:
            raise InputError(f"the image cannot be read: {error.strerror}") from None

    def _fetch(self, url: str) -> bytes:
        check_host, deadline, content = self._check_host, time.monotonic() + _FETCH_TIMEOUT_S, bytearray()

        class CheckedRedirects(urllib.request.HTTPRedirectHandler):
            def redirect_request(self, *arguments: Any) -> Any:
                check_host(arguments[-1])
                return super().redirect_request(*arguments)

        try:
            check_host(url)
            with urllib.request.build_opener(CheckedRedirects).open(url, timeout=_FETCH_TIMEOUT_S) as response:
                while len(content) <= MAX_IMAGE_BYTES and (more := response.read1(MIB)):
                    content += more
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"it took over {_FETCH_TIMEOUT_S} s")
        except (OSError, ValueError, HTTPException) as error:
            raise InputError(f"the image cannot be fetched: {error}") from None
        return bytes(content)

    def _check_host(self, url: str) -> None:
        if (host := urlsplit(url).hostname) not in [allowed.lower() for allowed in self.hosts]:
            raise InputError(f"images are fetched only from the hosts in data.image_hosts; add {host} to allow this")


def is_picture(value: Any) -> bool:
    """Return whether a value is a Pillow image, without importing Pillow if the caller has not."""
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_PARTS


def holds_an_image(part: Mapping[str, Any]) -> bool:
    """Return whether a part has its image, or only says where one of the row's goes."""
    return any(part.get(key) for key in _HOLDERS)


def mark_of(given: Any, reader: ImageReader | None) -> str:
    """Do as `reader.mark`. Raises InputError if there is no reader, because the run takes no images."""
    if reader is None:
        raise InputError(NO_IMAGES)
    return reader.mark(given)


def _held_by(given: Mapping[str, Any]) -> Any:
    if sizes := [key for key in _SIZES if given.get(key) is not None]:
        raise InputError(f"an image cannot have its own {sizes[0]}; set it for all in model.image_processor_args")
    key = next((key for key in _HOLDERS if given.get(key)), None)
    if key is None:
        raise InputError(f"the image is missing: its object has none of {', '.join(_HOLDERS)}")
    value = given[key]
    is_bare_base64 = key in ("bytes", "base64", "data") and isinstance(value, str) and not value.startswith("data:")
    return f"data:image/*;base64,{value}" if is_bare_base64 else value


def _from_data_url(url: str) -> bytes:
    header, _, text = url.partition(",")
    if media := re.match(r"data:(video|audio)", header, re.IGNORECASE):
        raise InputError(f"{media[1].lower()} is not supported; only text and images are")
    try:
        return base64.b64decode(unquote(text).rstrip("=") + "==", altchars=b"-_")
    except ValueError:
        raise InputError("the image is damaged: its data: URL is not in base64") from None
