"""The model's tokenizer and chat template. Text becomes tokens here, once, and only tokens travel on."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from megarl.data.rows import Row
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

    def prompts(self, rows: Sequence[Row]) -> list[Prompt]:
        templated = bool(self._tokenizer.chat_template)
        texts = [self._render(row) if templated else self._plain_text(row) for row in rows]
        for row, text in zip(rows, texts, strict=True):
            if broken := _SURROGATE.search(text):
                raise InputError(f"{row.origin}: the prompt holds {broken[0]!a}, which is half of a character")
        # A template writes the special tokens itself; adding them again would double the BOS.
        encoded = self._tokenizer(texts, add_special_tokens=not templated, verbose=False)["input_ids"]
        prompts = []
        for row, ids in zip(rows, encoded, strict=True):
            if not ids:
                raise InputError(f"{row.origin}: the prompt comes to no tokens")
            prompts.append(Prompt(np.array(ids, np.int32), row.data_source, row.ground_truth, row.extra_info))
        return prompts

    def decode(self, tokens: Ints, special: bool = False) -> str:
        """Some models have more logits than tokens. Such ids can be sampled, and decode to nothing."""
        text: str = self._tokenizer.decode(tokens[tokens < self._size].tolist(), skip_special_tokens=not special)
        return text

    def _render(self, row: Row) -> str:
        messages = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **self._template_args
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"{row.origin}: the chat template failed: {error}") from None
        return text

    @staticmethod
    def _plain_text(row: Row) -> str:
        if not isinstance(row.prompt, str):
            raise InputError(f"{row.origin}: the model has no chat template for messages; give `prompt` as text")
        return row.prompt
