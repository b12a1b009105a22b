"""Turning an image file's bytes into the picture that a viewer would show, with Pillow."""

import base64
import contextlib
import io
import warnings
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from megarl.config.limits import MAX_IMAGE_PIXELS
from megarl.errors import InputError
from megarl.images import MAX_SIDE

# Pillow knows many more, and runs another program for some of them.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
THUMBNAIL_SIDE = 384
_CONVERTED = {"RGBX": "RGB", "HSV": "RGB", "PA": "RGBA", "RGBa": "RGBA", "La": "LA"}  # modes that no file format has
_OVER_THE_LIMIT = f"which is over the limit of {MAX_IMAGE_PIXELS:,} pixels, and of {MAX_SIDE:,} on a side"


def stored_size(content: bytes) -> tuple[int, int]:
    """Return the width and height in a file's header, before any rotation. Raises InputError."""
    with _opened(content) as image:
        return image.size


def decode(content: bytes) -> Image.Image:
    """Return the picture upright, in sRGB, and on white where it is transparent. Raises InputError."""
    with _opened(content) as image:
        if getattr(image, "is_animated", False) and image.format != "MPO":  # a camera's JPEG, with a preview in it
            raise InputError("the image has several frames or pages, and video is not supported; give one frame")
        if image.mode in ("F", "I"):
            raise InputError("the image's pixels are 32-bit numbers, which have no fixed white; convert it to 8 bits")
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith("I;16"):  # Pillow would clip it to white
            upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
        opacity = upright.convert("RGBA").getchannel("A") if upright.has_transparency_data else None
        picture = Image.new("RGB", upright.size, "white")
        picture.paste(_in_srgb(upright), mask=opacity)
        return picture


def encode(image: Image.Image) -> bytes:
    """Return a picture from Python as a file that loses nothing of it. Raises InputError."""
    _check_size(*image.size)
    if image.mode in _CONVERTED:
        image = image.convert(_CONVERTED[image.mode])
    file, kind = io.BytesIO(), "TIFF" if image.mode in ("CMYK", "F", "I", "LAB", "YCbCr") else "PNG"
    try:
        image.save(file, kind, compress_level=1, exif=image.getexif())
    except (OSError, ValueError) as error:
        raise InputError(f"the image cannot be read: {error}") from None
    return file.getvalue()


def thumbnail(picture: Image.Image) -> bytes:
    """Return a small JPEG of a picture, for people to look at."""
    small, file = picture.copy(), io.BytesIO()
    small.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    small.save(file, "JPEG", quality=80)
    return file.getvalue()


def thumbnail_url(picture: Image.Image) -> str:
    return as_data_url(thumbnail(picture), "jpeg")


def as_data_url(content: bytes, kind: str = "*") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


@contextlib.contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(content), formats=FORMATS) as image:
            _check_size(*image.size)
            yield image
    except Image.DecompressionBombError:
        raise InputError(
            f"the image has over {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels, {_OVER_THE_LIMIT}"
        ) from None
    except UnidentifiedImageError:
        raise InputError(f"the image is damaged, or is none of {', '.join(FORMATS)}") from None
    except InputError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InputError(f"the image is damaged: {error}") from None


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_IMAGE_PIXELS or max(width, height) > MAX_SIDE:
        raise InputError(f"the image has {width} x {height} pixels, {_OVER_THE_LIMIT}")


def _in_srgb(image: Image.Image) -> Image.Image:
    """Apply the file's colour profile. Like a viewer, it passes over one that is damaged or does not fit."""
    if profile := image.info.get("icc_profile"):
        with contextlib.suppress(ImageCms.PyCMSError):
            opaque = image if image.mode in ("CMYK", "L") else image.convert("RGB")
            converted = ImageCms.profileToProfile(
                opaque, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
            return converted or opaque
    return image.convert("RGB")
