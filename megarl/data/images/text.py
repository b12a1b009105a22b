"""Taking images' marks through a chat template and a tokenizer, so that the result is what the processor would give."""

import secrets
from collections.abc import Callable
from typing import Any

import numpy as np

from megarl.config.references import leaves, with_leaves
from megarl.data.images.processor import ImageProcessor
from megarl.errors import InputError
from megarl.images import images_in
from megarl.trajectory import Ints, Messages

_HIDDEN = f"x{secrets.token_hex(8)}y"  # text that looks like what the template writes for an image


class ImageText:
    """The steps of rendering, tokenising and decoding that concern images."""

    def __init__(self, processor: ImageProcessor, tokenizer: Any) -> None:
        """`tokenizer` is a transformers tokenizer. Raises InputError if its template cannot write images."""
        self._processor, self._tokenizer, self._written = processor, tokenizer, processor.written_by(tokenizer)
        self._marks_in = processor.reader.store.marks_in

    def render(self, messages: Messages, apply: Callable[[Messages], str]) -> str:
        """Give the template each mark as a part of type `image`. Return its text, with the marks in those places."""
        marks: list[str] = []
        in_parts = [self._in_parts(message, marks) for message in messages]
        if not marks:
            return apply(messages)
        texts = ((place, text) for place, text in leaves(in_parts) if isinstance(text, str))
        hidden = {place: text.replace(self._written, _HIDDEN) for place, text in texts if self._written in text}
        opening, *rest = apply(with_leaves(in_parts, hidden)).split(self._written)
        if len(rest) != len(marks):
            roles = sorted({old["role"] for old, new in zip(messages, in_parts, strict=True) if old is not new})
            raise InputError(
                f"the chat template writes {len(rest)} of the {len(marks)} image(s) in the messages of the "
                f"{' and the '.join(roles)}; give another template with model.chat_template"
            )
        return (opening + "".join(map(str.__add__, marks, rest))).replace(_HIDDEN, self._written)

    def encode(self, text: str, **options: Any) -> dict[str, Any]:
        """Tokenise a text with marks. Return its `input_ids`, and an `offset_mapping` into that text."""
        parts, images, done, length = [], [], 0, 0
        for start, stop, key in self._marks_in(text):
            parts += [text[done:start], self._processor.text_of(key)]
            length += len(parts[-2]) + len(parts[-1])
            images.append((key, (start, stop), (length - len(parts[-1]), length)))
            done = stop
        encoded = self._tokenizer("".join(parts) + text[done:], **options | {"return_offsets_mapping": True})
        tokens, expanded = np.array(encoded["input_ids"], np.int32), np.array(encoded["offset_mapping"]).reshape(-1, 2)
        offsets = expanded.copy()
        for key, mark, (start, stop) in images:
            inside = (expanded[:, 1] > start) & (expanded[:, 0] < stop)
            placeholders = inside & (tokens == self._processor.placeholder)
            tokens[placeholders] = key.tokens(int(placeholders.sum()))
            offsets[inside] = mark
            later = expanded[:, 0] >= stop
            offsets[later] = expanded[later] + mark[1] - stop
        return {"input_ids": tokens.tolist(), "offset_mapping": offsets.tolist()}

    def _in_parts(self, message: dict[str, Any], marks: list[str]) -> dict[str, Any]:
        """Cut a message's text at its marks, which are added to `marks`."""
        content = message.get("content") or ""
        text, parts, done = content if isinstance(content, str) else content[0]["text"], [], 0
        for start, stop, _ in self._marks_in(text) if message["role"] != "assistant" else ():
            parts += [{"type": "text", "text": text[done:start]}, {"type": "image"}]
            marks.append(text[start:stop])
            done = stop
        if not parts:
            return message
        parts.append({"type": "text", "text": text[done:]})
        return message | {"content": [part for part in parts if part.get("text") != ""]}


def decode_with_marks(tokens: Ints, decode: Callable[[Ints], str]) -> str:
    """Decode tokens, with one mark in the place of each image's placeholders."""
    texts, done = [], 0
    for key, rows in images_in(tokens):
        texts += [decode(tokens[done : rows[0]]), key.mark]
        done = rows[-1] + 1
    return "".join(texts) + decode(tokens[done:])
