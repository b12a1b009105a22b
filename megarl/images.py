"""How an image is referred to in a text and among tokens. Its pixels stay in the image store, under its key.

In a text an image is a *mark*, such as `<image:640x480_5d41402abc4b2a76b9719d>`. Among tokens, each of its placeholders
is a negative number, and the first four spell its key. So sequences with different images are different sequences:
nothing that compares, caches, cuts or joins tokens has to know about images, or can lose one.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32] | NDArray[np.int64]

DIGEST_BYTES = 11
MAX_SIDE = 65_535  # pixels. A key has two bytes for each side
KEY_TOKENS, _BITS = 4, 30  # a key's 120 bits, in negative int32s with one bit to spare
_FILLER = -2
MARK = re.compile(rf"<image:(\d{{1,5}})x(\d{{1,5}})_([0-9a-f]{{{2 * DIGEST_BYTES}}})>", re.ASCII)


class ImageKey(NamedTuple):
    """The identity of an image: a digest of its file's bytes, and its size as a viewer shows it."""

    digest: bytes
    width: int
    height: int

    @classmethod
    def of_mark(cls, mark: re.Match[str]) -> "ImageKey":
        return cls(bytes.fromhex(mark[3]), int(mark[1]), int(mark[2]))

    @classmethod
    def of_tokens(cls, tokens: Tokens) -> "ImageKey":
        number = 0
        for token in tokens[:KEY_TOKENS].tolist():
            number = number << _BITS | ~token >> 1
        return cls((number >> 32).to_bytes(DIGEST_BYTES), number >> 16 & MAX_SIDE, number & MAX_SIDE)

    @property
    def name(self) -> str:
        return f"{self.width}x{self.height}_{self.digest.hex()}"

    @property
    def mark(self) -> str:
        return f"<image:{self.name}>"

    def tokens(self, count: int) -> NDArray[np.int32]:
        """Return the `count` numbers that stand for the image's placeholders. Only the first is odd."""
        number = int.from_bytes(self.digest) << 32 | self.width << 16 | self.height
        words = [number >> _BITS * place & (1 << _BITS) - 1 for place in reversed(range(KEY_TOKENS))]
        spelt = [~(word << 1 | (place > 0)) for place, word in enumerate(words)]
        return np.array(spelt + [_FILLER] * (count - KEY_TOKENS), np.int32)


class PlacedImage(NamedTuple):
    key: ImageKey
    rows: NDArray[np.int64]  # of its placeholders. Some processors put text between them


def has_images(tokens: Tokens) -> bool:
    return bool(tokens.min(initial=0) < 0)


def images_in(tokens: Tokens) -> Iterator[PlacedImage]:
    """Yield the images among these tokens, in order. The rest of one whose start was cut off is passed over."""
    placeholders = np.flatnonzero(tokens < 0)
    for rows in np.split(placeholders, np.flatnonzero(tokens[placeholders] % 2))[1:]:
        if len(rows) >= KEY_TOKENS:
            yield PlacedImage(ImageKey.of_tokens(tokens[rows]), rows)


def image_keys(tokens: Tokens) -> tuple[ImageKey, ...]:
    return tuple(image.key for image in images_in(tokens)) if has_images(tokens) else ()


def start_of_image_at(tokens: Tokens, position: int) -> int:
    """Return where the image begins that has a placeholder at `position`. At any other token, return `position`."""
    if position >= len(tokens) or tokens[position] >= 0:
        return position
    before = tokens[: position + 1]
    return int(np.flatnonzero((before < 0) & (before % 2 == 1)).max(initial=0))
