"""Images in a data record: storing those in its columns and messages, and putting their marks into its prompt."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import filetype

from megarl.config.references import leaves
from megarl.data.cells import parse_if_json
from megarl.data.files.columns import AUDIO, VIDEO, ColumnMeanings, Columns, Record, plain_name
from megarl.data.images.reader import NO_IMAGES, ImageReader, holds_an_image, is_image_part
from megarl.errors import InputError, located
from megarl.trajectory import Messages

PLACE = "<image>"  # in a row's text, where the next image of its image column goes
_WITH_MESSAGES = ("prompt", "messages", "history", "response", "chosen", "rejected")
_IMAGE_NAME = re.compile(r"data:image/.*|\S+\.(png|jpe?g|webp|gif|bmp|tiff?|avif)(\?\S*)?", re.IGNORECASE | re.DOTALL)
_UNSUPPORTED = {"video": VIDEO, "audio": AUDIO}


class Marks(list[str]):
    """The marks of the images in a row's image column."""

    need_places = True  # if not, and the text has no `<image>`, they go before the user's first message


def mentions_images(record: Record, columns: Columns) -> bool:
    """Return whether a record has an image, in an image column or in any messages."""
    in_columns = any(plain_name(name) in columns.image_names and not is_empty(cell) for name, cell in record.items())
    conversations = (messages for _, messages in _conversations(record, record))
    return in_columns or any(any(_image_parts(messages)) or any(_stray_keys(messages)) for messages in conversations)


def column_hinting_at_images(record: Record) -> str | None:
    """Return the name of a column whose value looks like an image or, failing that, has an `<image>` in its text."""
    for hints in (_is_like_an_image, lambda value: isinstance(value, str) and PLACE in value):
        for name, cell in record.items():
            if any(hints(value) for _, value in leaves(cell)):
                return name
    return None


def _is_like_an_image(value: Any) -> bool:
    if isinstance(value, bytes):
        return bool(filetype.is_image(value))
    return isinstance(value, str) and bool(_IMAGE_NAME.fullmatch(value[:1000]))


def with_marks(record: Record, meanings: ColumnMeanings, reader: ImageReader, image_column: str) -> Record:
    """Return the record with `Marks` in its image column, and a mark for each image in its messages.

    Raises InputError.
    """
    record, columns = dict(record), meanings.columns_for("images")
    for medium, names in _UNSUPPORTED.items():
        if any(plain_name(name) in names and not is_empty(value) for name, value in record.items()):
            raise InputError(not_supported(medium))
    filled = [name for name in columns if not is_empty(record[name])]
    if len(filled) > 1:
        raise InputError(f"both {filled[0]!r} and {filled[1]!r} have images; name one with data.image_column")
    for name, messages in _conversations(record, meanings.columns_for(*_WITH_MESSAGES)):
        if key := next(_stray_keys(messages), None):
            raise InputError(f"`{name}` has an image under `{key}`; give it as a part of type `image` in `content`")
        if any(_image_parts(messages)):
            with located(f"`{name}`"):
                record[name] = [_with_marks(message, reader, bool(columns)) for message in messages]
    name = (filled or columns or [image_column])[0]  # a row without the column gets it, so that its marks are counted
    return record | dict.fromkeys(columns) | {name: _marks(name, record.get(name), reader)}


def with_images_placed(prompt: str | Messages, fields: Record) -> str | Messages:
    """Replace each `<image>` in a prompt with the next mark of the row's image column. Raises InputError."""
    if any(not is_empty(fields.get(column)) for column in VIDEO):
        raise InputError(not_supported("video"))
    marks = fields.get("images")
    if not isinstance(marks, Marks):
        if not is_empty(marks):
            raise InputError(NO_IMAGES)
        return prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    shown = [index for index, message in enumerate(messages) if message["role"] != "assistant"]
    places = sum(messages[index]["content"].count(PLACE) for index in shown)
    first = next((index for index in shown if messages[index]["role"] == "user"), None)
    if not places and all(any(mark in messages[index]["content"] for index in shown) for mark in marks):
        return prompt  # a template or a message's own part has placed them
    if not places and not marks.need_places and first is not None:
        messages[first] = messages[first] | {"content": PLACE * len(marks) + messages[first]["content"]}
    elif places != len(marks):
        raise InputError(
            f"the row has {len(marks)} image(s), and its prompt has {places} {PLACE} mark(s) for them; it needs one "
            "for each, which data.prompt_template can write"
        )
    remaining = iter(marks)
    for index in shown:
        opening, *rest = messages[index]["content"].split(PLACE)
        messages[index] = messages[index] | {"content": opening + "".join(next(remaining) + text for text in rest)}
    return messages[0]["content"] if isinstance(prompt, str) else messages


def not_supported(medium: str) -> str:
    return f"the row has {medium}, which is not supported; only text and images are"


def is_empty(cell: Any) -> bool:
    return cell is None or cell != cell or (isinstance(cell, str | list) and cell in ("", "[]", []))  # NaN is a gap


def _marks(column: str, cell: Any, reader: ImageReader) -> Marks:
    cell = [] if is_empty(cell) else parse_if_json(cell, column, "[", "{")
    marks = Marks()
    marks.need_places = isinstance(cell, list)
    for number, image in enumerate(cell if isinstance(cell, list) else [cell], 1):
        with located(f"image {number} of `{column}`"):
            marks.append(reader.mark(image))
    return marks


def _conversations(record: Record, names: Iterable[str]) -> Iterator[tuple[str, list[Any]]]:
    """Yield each of these columns that may hold messages, with its list. A table has them as JSON text."""
    for name in names:
        value = record[name]
        if isinstance(value, str) and "image" in value:
            with contextlib.suppress(InputError):
                value = parse_if_json(value, name, "[")
        if isinstance(value, list):
            yield name, value


def _image_parts(messages: list[Any]) -> Iterator[Any]:
    for message in messages:
        if isinstance(message, dict) and "role" in message and isinstance(message.get("content"), list):
            yield from filter(is_image_part, message["content"])


def _stray_keys(messages: list[Any]) -> Iterator[str]:
    """Yield the keys under which a message, or a part of another type, has an image."""
    for message in (message for message in messages if isinstance(message, dict) and "role" in message):
        parts = message["content"] if isinstance(message.get("content"), list) else []
        for holder in (message, *(part for part in parts if isinstance(part, dict) and not is_image_part(part))):
            yield from (key for key in ("images", "image", "image_url") if not is_empty(holder.get(key)))


def _with_marks(message: Any, reader: ImageReader, has_column: bool) -> Any:
    def as_text(part: Any) -> Any:
        if not is_image_part(part):
            return part
        if message["role"] == "assistant":
            raise InputError("an assistant's message cannot have an image, since the model cannot make one")
        if not (holds_an_image(part) or has_column):
            raise InputError("a message's image is missing, and the row has no `images` column to take it from")
        return {"type": "text", "text": reader.mark(part) if holds_an_image(part) else PLACE}

    return message | {"content": list(map(as_text, message["content"]))} if any(_image_parts([message])) else message
