"""The model's tokenizer and chat template. Text becomes tokens here, once, and only tokens travel on."""

import contextlib
import datetime
import hashlib
import os
import re
import secrets
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from megarl.data.rows import Row, as_messages
from megarl.data.tool_text import takes_tools, with_tools_as_text
from megarl.errors import InputError
from megarl.trajectory import Ints, Messages, Prompt

Tools = Sequence[dict[str, Any]]  # schemas, as OpenAI writes them
_HIDDEN = f"x{secrets.token_hex(8)}y"  # a template that quotes or trims text leaves this as it is
_SURROGATE = re.compile(r"[\ud800-\udfff]")  # JSON can spell one, as when an emoji is cut in two
_ADDED_TOKENS = 4  # that a tokenizer may put around a text: its start and end marks, and a leading space
_AWKWARD_TEXT = 'a "b" <c> & \\ \N{EURO SIGN}\n\td'
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_TOKENIZER_FILES = ("token", "vocab", "merges", "tekken", "special_tokens", "added_tokens", "config.json")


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
        self._folder, self._template_args = folder, template_args
        self.size = len(self._tokenizer)
        self._frames: dict[tuple[Any, ...], int | None] = {}
        self._takes_tools = takes_tools(self.template)
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)")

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

    @property
    def template(self) -> str:
        return str(self._tokenizer.chat_template or "")

    def token(self, text: str) -> int | None:
        """The id of a token such as `<|call|>`, if the model has it."""
        found: int | None = self._tokenizer.get_added_vocab().get(text)
        return found

    def prompts(self, rows: Sequence[Row], tools: Tools = ()) -> list[Prompt]:
        return self.encoded(rows, self.rendered(rows, tools))

    def rendered(self, rows: Sequence[Row], tools: Tools = ()) -> list[str]:
        """Rows that name a loop are offered the tools."""
        if self.templated and rows and not tools:
            with contextlib.suppress(Exception):  # one by one, the row that fails is named
                chats, options = [as_messages(row.prompt) for row in rows], {"tokenize": False, **self._template_args}
                texts: list[str] = self._tokenizer.apply_chat_template(chats, add_generation_prompt=True, **options)
                if not any(not text.isascii() and _SURROGATE.search(text) for text in texts):
                    return texts
        return [self.render(row.origin, as_messages(row.prompt), True, tools if row.loop else ()) for row in rows]

    def encoded(self, rows: Sequence[Row], texts: list[str]) -> list[Prompt]:
        prompts = []
        for row, ids in zip(rows, self._encode_many(texts), strict=True):
            if not ids:
                raise InputError(f"{row.origin}: the prompt comes to no tokens")
            prompts.append(row.as_prompt(np.array(ids, np.int32)))
        return prompts

    def most_tokens(self, row: Row, tools: Tools = ()) -> int | None:
        """A bound that costs no rendering or tokenising, if there is one: each token takes a byte or more."""
        messages = as_messages(row.prompt)
        if any(len(message) > 2 or "content" not in message for message in messages):
            return None
        key = row.loop is not None, tuple(message["role"] for message in messages)
        if key not in self._frames:
            self._frames[key] = self._frame(row.origin, key[1], tools if row.loop else ())
        text, frame = "".join(message["content"] for message in messages), self._frames[key]
        if frame is None or not text.strip() or (not text.isascii() and _SURROGATE.search(text)):
            return None
        forms = () if text.isascii() else (text, unicodedata.normalize("NFKC", text))
        return frame + max((len(form.encode()) for form in forms), default=len(text))

    def _frame(self, origin: str, roles: Sequence[str], tools: Tools) -> int | None:
        """The bytes that the template puts around such messages, unless it repeats or escapes their text."""
        sizes = []
        for content in ("a", _AWKWARD_TEXT):
            try:
                text = self.render(origin, [{"role": role, "content": content} for role in roles], True, tools)
            except InputError:
                return None
            sizes.append(len(text.encode()) - len(roles) * len(content.encode()))
        return sizes[0] + _ADDED_TOKENS if sizes[0] == sizes[1] else None

    def fingerprint(self) -> bytes:
        """It changes with anything that changes a prompt's tokens. Some templates write the date."""
        import transformers

        dated = datetime.date.today() if "strftime_now" in self.template else None
        digest = hashlib.sha256(repr((transformers.__version__, self.template, self._template_args, dated)).encode())
        for file in sorted(self._folder.iterdir()):
            if file.is_file() and file.name.startswith(_TOKENIZER_FILES):
                digest.update(file.name.encode() + file.read_bytes())
        return digest.digest()

    def encode_untrusted(
        self, origin: str, messages: Messages, tools: Tools = (), cut: Callable[[str], str] = lambda text: text
    ) -> Ints:
        """The rendered messages, or `cut` of them, where a user's or tool's text cannot pass for a special token."""
        spelt: list[str] = []

        def hide(match: re.Match[str]) -> str:
            spelt.append(match[0])
            return f"{_HIDDEN}{len(spelt) - 1}{_HIDDEN}"

        def guarded(message: dict[str, Any]) -> dict[str, Any]:
            if message["role"] not in ("user", "tool") or not isinstance(content := message.get("content"), str):
                return message
            return message | {"content": self._special.sub(hide, _SURROGATE.sub("\ufffd", content))}

        first, *rest = cut(self.render(origin, list(map(guarded, messages)), True, tools)).split(_HIDDEN)
        tokens = self._encode(first)["input_ids"]
        for number, after in zip(rest[::2], rest[1::2], strict=True):
            for text, literal in ((spelt[int(number)], True), (after, False)):
                tokens += self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=literal)
        return np.array(tokens, np.int32)

    def encode(self, text: str) -> Ints:
        """As it stands, with no template and no token added."""
        return np.array(self._tokenizer.encode(_SURROGATE.sub("\ufffd", text), add_special_tokens=False), np.int32)

    def without_special(self, text: str) -> str:
        return self._special.sub("", text)

    def encode_with_offsets(self, origin: str, text: str) -> tuple[Ints, Ints]:
        """Rendered text as tokens [tokens], and the characters that each covers [tokens, 2]."""
        encoded = self._encode(text, return_offsets_mapping=True)
        if not encoded["input_ids"] or "offset_mapping" not in encoded:
            raise InputError(f"{origin}: the tokenizer gives no tokens with offsets for this text")
        return np.array(encoded["input_ids"], np.int32), np.array(encoded["offset_mapping"], np.int32)

    def decode(self, tokens: Ints, special: bool = False) -> str:
        """Some models have more logits than tokens. Such ids can be sampled, and decode to nothing."""
        text: str = self._tokenizer.decode(tokens[tokens < self.size].tolist(), skip_special_tokens=not special)
        return text

    def render(self, origin: str, messages: Messages, for_generation: bool, tools: Tools = ()) -> str:
        """`for_generation` ends the text where the assistant's next message would begin."""
        text = (
            self._template(origin, messages, for_generation, tools) if self.templated else self._plain(origin, messages)
        )
        if broken := _SURROGATE.search(text):
            raise InputError(f"{origin}: the text holds {broken[0]!a}, which is half of a character")
        return text

    def _encode(self, text: str | list[str], **options: bool) -> Any:
        # A template writes the special tokens itself; adding them again would double the BOS.
        return self._tokenizer(text, add_special_tokens=not self.templated, verbose=False, **options)

    def _encode_many(self, texts: list[str]) -> list[list[int]]:
        """Without offsets, and with the opening that all share tokenised once. No token spans a special one."""
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        if len(texts) < 2 or backend is None:
            return [self._encode(text)["input_ids"] for text in texts]
        first = self._encode(texts[0])["input_ids"]  # which also turns the back end's truncation and padding off
        shared = os.path.commonprefix(texts) if self.templated else ""  # noqa: RUF071  (they are not paths)
        cut = max((match.start() for match in self._special.finditer(shared)), default=0)
        opening = self._encode(shared[:cut])["input_ids"] if cut else []
        if cut and opening + self._encode(texts[0][cut:])["input_ids"] != first:  # the token takes in a space before it
            cut, opening = 0, []
        rests = backend.encode_batch_fast([text[cut:] for text in texts], add_special_tokens=not self.templated)
        return [opening + rest.ids for rest in rests]

    def _template(self, origin: str, messages: Messages, for_generation: bool, tools: Tools) -> str:
        arguments = dict(self._template_args)
        try:
            if tools and self._takes_tools:
                arguments["tools"] = list(tools)
            elif tools:
                messages = with_tools_as_text(messages, tools)
            text: str = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=for_generation, **arguments
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"{origin}: the chat template failed: {error}") from None
        return text

    def _plain(self, origin: str, messages: Messages) -> str:
        """Without a template there is a prompt and, at most, its continuation."""
        if [message["role"] for message in messages] not in (["user"], ["user", "assistant"]):
            raise InputError(f"{origin}: the model has no chat template for messages; give `prompt` as text")
        ending = self._tokenizer.eos_token or "" if len(messages) == 2 else ""
        return "".join(message.get("content") or "" for message in messages) + ending
