"""Turning what a tool or an environment returns into the text of a message, with a mark for each image."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from megarl.data.images.reader import ImageReader, is_image_part, is_picture, mark_of


def observation_text(value: Any, reader: ImageReader | None, as_data: Callable[[Any], Any]) -> str:
    """Return text as it is, an image as its mark, a list of texts and images joined, and other data as JSON.

    `as_data` converts what JSON has no form for. Raises InputError for a bad image, or if the run takes none.
    """

    def is_image(item: Any) -> bool:
        return is_picture(item) or (reader is not None and is_image_part(item))

    def text_of(item: Any) -> Any:
        return item.get("text") if isinstance(item, Mapping) and item.get("type") == "text" else item

    def default(item: Any) -> Any:
        return mark_of(item, reader) if is_picture(item) else as_data(item)

    if isinstance(value, str):
        return str(value)
    items = value if isinstance(value, list | tuple) else [value]
    if any(map(is_image, items)) and all(is_image(item) or isinstance(text_of(item), str) for item in items):
        return "".join(mark_of(item, reader) if is_image(item) else text_of(item) for item in items)
    return json.dumps(value, ensure_ascii=False, default=default)


def marks_of(images: Iterable[Any], reader: ImageReader | None) -> str:
    """Store images, and return their marks as one text. Raises InputError."""
    return "".join(mark_of(image, reader) for image in ([images] if is_picture(images) else images))
