"""The model's tokenizer and chat template. Text becomes tokens here, once, and only tokens travel on."""

import contextlib
import datetime
import hashlib
import os
import re
import secrets
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from megarl.data.chat.endings import find_endings
from megarl.data.chat.reasoning import THINK, split_reasoning, with_think_tags
from megarl.data.chat.template import ChatTemplate
from megarl.data.chat.template import Tools as Tools
from megarl.data.chat.turns import TurnFormat, WrittenTurn
from megarl.data.messages import as_messages
from megarl.data.rows import Row
from megarl.data.tokenizer_files import load_tokenizer, read_template
from megarl.errors import InputError, located
from megarl.trajectory import Ints, Messages, Prompt, before_answer, prefill_of
from megarl.weights.files.folder import TokenizerChanges

_HIDDEN = f"x{secrets.token_hex(8)}y"  # a template that quotes or trims text leaves this as it is
_SURROGATE = re.compile(r"[\ud800-\udfff]")  # JSON can spell one, as when an emoji is cut in two
_ADDED_TOKENS = 4  # that a tokenizer may put around a text: its start and end marks, and a leading space
_PIECE_CHARS = 1 << 16
_TOKENS_OF_A_CUT = 64  # more than cutting a text in the middle of a word or a tag can add
_AWKWARD_TEXT = 'a "b" <c> & \\ \N{EURO SIGN}\n\td'
_TAIL_TOKENS = 32  # enough of a prompt's end to hold a mark that opens reasoning
_CALL_ENDS = ("<|call|>", "<|return|>", "<|eom_id|>")  # they end a turn, whether or not a template shows it
_TOKENIZER_FILES = ("token", "vocab", "merges", "tekken", "special_tokens", "added_tokens", "config.json")


class Tokenizer:
    def __init__(self, folder: Path, template_args: Mapping[str, Any], template_file: str | None = None) -> None:
        """`template_file` holds a chat template to use in place of the folder's. Raises InputError."""
        self._own_template = None if template_file is None else read_template(Path(template_file))
        self._tokenizer, self._class_misreads = load_tokenizer(folder)
        if self._own_template is not None:
            self._tokenizer.chat_template = self._own_template
        self._folder, self._template_args = folder, template_args
        self.size = len(self._tokenizer)
        self._frames: dict[tuple[Any, ...], int | None] = {}
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)")
        if template_file is not None and not self.turns.template.probe([{"role": "user", "content": "?"}], True):
            opened = [{"role": "system", "content": "?"}, {"role": "user", "content": "?"}]
            self.render(f"model.chat_template={template_file}", opened, True)  # raises, unless it needs that opening

    @cached_property
    def turns(self) -> TurnFormat:
        """Only for a model with a chat template."""
        template, eos = ChatTemplate(self._tokenizer, self._template_args), self._tokenizer.eos_token or ""
        return TurnFormat(template, find_endings(template, self._added_tokens_in, eos), eos)

    def end_tokens(self, with_calls: bool) -> set[int]:
        """The tokenizer's EOS, and the tokens with which the chat template ends an answer or, if asked, a tool call."""
        texts = [*_CALL_ENDS] if with_calls else []
        if self.templated:
            texts += self.turns.endings.of_answers + (self.turns.endings.of_calls if with_calls else ())
        return {token for token in (self._tokenizer.eos_token_id, *map(self.token, texts)) if token is not None}

    def changes(self) -> TokenizerChanges:
        """What an export must say for another program to read and stop as this tokenizer does."""
        special = {name: str(token) for name, token in self._tokenizer.special_tokens_map.items()}
        ends = tuple(sorted(self.end_tokens(with_calls=True)))
        return TokenizerChanges(ends, self._own_template, special if self._class_misreads else None)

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
        chats = [as_messages(row.prompt) for row in rows]
        if self.templated and rows and not tools and all(chat[-1]["role"] != "assistant" for chat in chats):
            with contextlib.suppress(InputError):  # one by one, the row that fails is named
                texts = self.turns.template.render_prompts(chats)
                if not any(not text.isascii() and _SURROGATE.search(text) for text in texts):
                    return texts
        return [
            self.prompt_text(row.origin, chat, tools if row.loop else ()) for row, chat in zip(rows, chats, strict=True)
        ]

    def prompt_text(self, origin: str, messages: Messages, tools: Tools = ()) -> str:
        """The text that the model continues. A last message of the assistant's is left open."""
        with located(origin):
            if self.templated:
                return _whole_characters(self.turns.prompt(messages, tools))
            return _whole_characters(_plain(before_answer(messages)) + (prefill_of(messages) or ""))

    def written_turn(self, origin: str, history: Messages, message: dict[str, Any], tools: Tools = ()) -> WrittenTurn:
        """An assistant's message as the model should generate it, after what it then reads."""
        with located(origin):
            if self.templated:
                turn = self.turns.written(history, message, tools)
            else:
                answer = with_think_tags(message).get("content") or ""
                turn = WrittenTurn(_plain(history), answer + (self._tokenizer.eos_token or ""))
            return WrittenTurn(*map(_whole_characters, turn))

    def turn_text(self, context: Ints, tokens: Ints, prefill: str | None = None) -> str:
        """A generated turn with its special tokens, from where it began: the prompt may hold its first part."""
        end = self.decode(context[-_TAIL_TOKENS:], special=True)
        if self.templated:
            begun = self.turns.begun(end, prefill)
        else:
            begun = prefill or (THINK.opening if end.rstrip().endswith(THINK.opening) else "")
        if not prefill:
            return begun + self.decode(tokens, special=True)
        # Decoded alone, the first token would lose its leading space with a SentencePiece tokenizer.
        joined = self.decode(np.append(context[-_TAIL_TOKENS:], tokens), special=True)
        return begun + joined[len(os.path.commonprefix([end, joined])) :]  # noqa: RUF071  (they are not paths)

    def answer_and_reasoning(self, turn: str) -> tuple[str, str]:
        """Both parts of `turn_text`, as a reader would be shown them."""
        said, thought = split_reasoning(turn, self.turns.marks if self.templated else THINK)
        answer = self.without_markup(said)
        return answer.lstrip() if said != turn else answer, self._special.sub("", thought)

    def encoded(self, rows: Sequence[Row], texts: list[str]) -> list[Prompt]:
        prompts = []
        for row, ids in zip(rows, self._encode_many(texts), strict=True):
            if not ids:
                raise InputError(f"{row.origin}: the prompt comes to no tokens")
            prompts.append(row.as_prompt(np.array(ids, np.int32)))
        return prompts

    def tokens_past(self, text: str, limit: int) -> int | None:
        """A number of tokens over `limit` that a very long text has at least. None if it has to be tokenised to tell.

        Tokenising takes 200 bytes for each character, so this goes a piece at a time, and stops at the limit.
        """
        count = 0
        for start in range(0, len(text), _PIECE_CHARS) if len(text) > _PIECE_CHARS else ():
            count += len(self._encode(text[start : start + _PIECE_CHARS])["input_ids"]) - _TOKENS_OF_A_CUT
            if count > limit:
                return count
        return None

    def most_tokens(self, row: Row, tools: Tools = ()) -> int | None:
        """A bound that costs no rendering or tokenising, if there is one: each token takes a byte or more."""
        messages = as_messages(row.prompt)
        if any(len(message) > 2 or "content" not in message for message in messages):
            return None
        said = [message for message in messages if message["role"] == "assistant"]
        if said and (messages[-1]["role"] == "assistant" or any("</think>" in message["content"] for message in said)):
            return None  # reasoning may be written in longer marks than it came in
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

    def without_markup(self, text: str) -> str:
        """Generated text without special tokens, or what else the template puts around an answer."""
        return self._special.sub("", self.turns.without_frame(text) if self.templated else text)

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
        with located(origin):
            if self.templated:
                return _whole_characters(self.turns.template.render(messages, for_generation, tools))
            answer = prefill_of(messages)
            ending = "" if answer is None else answer + (self._tokenizer.eos_token or "")
            return _whole_characters(_plain(before_answer(messages)) + ending)

    def _added_tokens_in(self, text: str) -> list[str]:
        added = self._tokenizer.added_tokens_decoder
        found = (added[token].content for token in self.encode(text).tolist() if token in added)
        return [token for token in found if token.strip() and token in text]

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


def _plain(messages: Messages) -> str:
    """Without a template, a prompt is one text."""
    if [message["role"] for message in messages] != ["user"]:
        raise InputError(
            "the model has no chat template for messages; give `prompt` as text, or set model.chat_template"
        )
    return str(messages[0]["content"])


def _whole_characters(text: str) -> str:
    if broken := _SURROGATE.search(text):
        raise InputError(f"the text holds {broken[0]!a}, which is half of a character")
    return text
