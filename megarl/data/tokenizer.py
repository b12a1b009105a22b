"""The model's tokenizer and chat template. Text becomes tokens here, once, and only tokens travel on."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from megarl.data.rows import Row, as_messages
from megarl.errors import InputError
from megarl.trajectory import Ints, Prompt

_SURROGATE = re.compile(r"[\ud800-\udfff]")  # JSON can spell one, as when an emoji is cut in two
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


class Tokenizer:
    def __init__(self, folder: Path, template_args: Mapping[str, Any]) -> None:
        # Without this check transformers builds an empty tokenizer from config.json.
        if not any((folder / name).is_file() for name in _VOCABULARY_FILES):
            raise InputError(f"{folder} has no tokenizer; it needs one of {', '.join(_VOCABULARY_FILES)}")

        from transformers import AutoTokenizer

        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise InputError(f"cannot load the tokenizer in {folder}: {error}") from None
        self._template_args = template_args
        self._size = len(self._tokenizer)

    @property
    def eos_token(self) -> int | None:
        token: int | None = self._tokenizer.eos_token_id
        return token

    def has_the_vocabulary_of(self, folder: Path) -> bool:
        """Whether each of these tokens has the same id in another model's tokenizer."""
        return bool(self._tokenizer.get_vocab().items() <= Tokenizer(folder, {})._tokenizer.get_vocab().items())

    @property
    def templated(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def prompts(self, rows: Sequence[Row]) -> list[Prompt]:
        chats = [as_messages(row.prompt) for row in rows]
        texts = [self.render(row.origin, chat, for_generation=True) for row, chat in zip(rows, chats, strict=True)]
        prompts = []
        for row, chat, ids in zip(rows, chats, self._encode(texts)["input_ids"], strict=True):
            if not ids:
                raise InputError(f"{row.origin}: the prompt comes to no tokens")
            prompts.append(Prompt(np.array(ids, np.int32), row.data_source, row.ground_truth, row.extra_info, chat))
        return prompts

    def encode_with_offsets(self, origin: str, text: str) -> tuple[Ints, Ints]:
        """Rendered text as tokens [tokens], and the characters that each covers [tokens, 2]."""
        encoded = self._encode(text, return_offsets_mapping=True)
        if not encoded["input_ids"] or "offset_mapping" not in encoded:
            raise InputError(f"{origin}: the tokenizer gives no tokens with offsets for this text")
        return np.array(encoded["input_ids"], np.int32), np.array(encoded["offset_mapping"], np.int32)

    def decode(self, tokens: Ints, special: bool = False) -> str:
        """Some models have more logits than tokens. Such ids can be sampled, and decode to nothing."""
        text: str = self._tokenizer.decode(tokens[tokens < self._size].tolist(), skip_special_tokens=not special)
        return text

    def render(self, origin: str, messages: list[dict[str, Any]], for_generation: bool) -> str:
        """`for_generation` ends the text where the assistant's next message would begin."""
        text = self._template(origin, messages, for_generation) if self.templated else self._plain(origin, messages)
        if broken := _SURROGATE.search(text):
            raise InputError(f"{origin}: the text holds {broken[0]!a}, which is half of a character")
        return text

    def _encode(self, text: str | list[str], **options: bool) -> Any:
        # A template writes the special tokens itself; adding them again would double the BOS.
        return self._tokenizer(text, add_special_tokens=not self.templated, verbose=False, **options)

    def _template(self, origin: str, messages: list[dict[str, Any]], for_generation: bool) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=for_generation, **self._template_args
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"{origin}: the chat template failed: {error}") from None
        return text

    def _plain(self, origin: str, messages: list[dict[str, Any]]) -> str:
        """Without a template there is a prompt and, at most, its continuation."""
        if [message["role"] for message in messages] not in (["user"], ["user", "assistant"]):
            raise InputError(f"{origin}: the model has no chat template for messages; give `prompt` as text")
        ending = self._tokenizer.eos_token or "" if len(messages) == 2 else ""
        return "".join(message.get("content") or "" for message in messages) + ending
