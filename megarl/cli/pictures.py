"""Drawing a picture in a terminal, with two pixels in each character."""

import base64
from collections.abc import Iterator

_COLUMNS, _LINES = 48, 16


def picture_lines(data_url: str) -> Iterator[str]:
    """Yield lines of coloured half blocks. They hold only numbers from the picture, so they are safe to print."""
    import numpy as np

    from megarl.data.images.decoding import decode

    picture = decode(base64.b64decode(data_url.partition(",")[2]))
    picture.thumbnail((_COLUMNS, 2 * _LINES))
    pixels = np.asarray(picture).tolist()
    for upper, lower in zip(pixels[::2], [*pixels[1::2], pixels[-1]], strict=False):
        cells = (
            "\x1b[38;2;{};{};{};48;2;{};{};{}m\N{UPPER HALF BLOCK}".format(*a, *b)
            for a, b in zip(upper, lower, strict=True)
        )
        yield "".join(cells) + "\x1b[0m"
