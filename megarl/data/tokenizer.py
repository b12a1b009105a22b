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
import tokenizers

from megarl.data.chat.endings import find_endings
from megarl.data.chat.reasoning import THINK, split_reasoning, with_think_tags
from megarl.data.chat.template import ChatTemplate
from megarl.data.chat.template import Tools as Tools
from megarl.data.chat.turns import TurnFormat, WrittenTurn
from megarl.data.images.processor import ImageProcessor
from megarl.data.images.reader import ImageReader
from megarl.data.images.text import ImageText, decode_with_marks
from megarl.data.messages import as_messages
from megarl.data.rows import Row
from megarl.data.tokenizer_files import load_tokenizer, read_template
from megarl.errors import InputError, located
from megarl.images import MARK
from megarl.trajectory import Ints, Messages, Prompt, before_answer, prefill_of
from megarl.weights.files.folder import TokenizerChanges

_HIDDEN = f"x{secrets.token_hex(8)}y"  # a placeholder that survives a template's quoting and trimming
_SURROGATE = re.compile(r"[\ud800-\udfff]")  # JSON can spell one, as when an emoji is cut in two
_ADDED_TOKENS = 4  # the most that a tokenizer puts around a text: its start and end tokens, and a leading space
_PIECE_CHARS = 1 << 16
_TOKENS_OF_A_CUT = 64  # more than cutting a text in the middle of a word or a tag can add
_AWKWARD_TEXT = 'a "b" <c> & \\ \N{EURO SIGN}\n\td'
_TAIL_TOKENS = 32  # enough of a prompt's end to hold a mark that opens reasoning
_CALL_ENDS = ("<|call|>", "<|return|>", "<|eom_id|>")  # they end a turn, whether or not a template shows it
_TOKENIZER_FILES = ("token", "tiktoken", "vocab", "merges", "tekken", "special_tokens", "added_tokens", "config.json")


class Tokenizer:
    """A model's tokenizer and chat template: renders messages, tokenises them, and decodes what the model generates."""

    def __init__(
        self,
        folder: Path,
        template_args: Mapping[str, Any],
        template_file: str | None = None,
        images: ImageProcessor | None = None,
    ) -> None:
        """Load the tokenizer in `folder`. `template_file` replaces its chat template. Raises InputError.

        With `images`, an image's mark in a text becomes that image's tokens.
        """
        self._custom_template = None if template_file is None else read_template(Path(template_file))
        self._tokenizer, self._class_misreads = load_tokenizer(folder)
        if self._custom_template is not None:
            self._tokenizer.chat_template = self._custom_template
        elif images and images.chat_template:
            self._tokenizer.chat_template = images.chat_template
        self.images, self._image_text = images, ImageText(images, self._tokenizer) if images else None
        self._folder, self._template_args = folder, template_args
        self.size = len(self._tokenizer)
        self._template_overheads: dict[tuple[Any, ...], int | None] = {}
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)")
        if template_file is not None and not self.turns.template.probe([{"role": "user", "content": "?"}], True):
            opened = [{"role": "system", "content": "?"}, {"role": "user", "content": "?"}]
            # Raises the template's error, unless the template merely needs a system message.
            self.render(f"model.chat_template={template_file}", opened, True)

    @cached_property
    def turns(self) -> TurnFormat:
        """The format of the assistant's turns. Use this only if the model has a chat template."""
        template = ChatTemplate(self._tokenizer, self._template_args, self._image_text)
        eos = self._tokenizer.eos_token or ""
        return TurnFormat(template, find_endings(template, self._added_tokens_in, eos), eos)

    def end_tokens(self, with_calls: bool) -> set[int]:
        """Return the ids of the tokens that end generation: EOS, and those with which the template ends an answer.

        `with_calls` adds those that end a tool call.
        """
        texts = [*_CALL_ENDS] if with_calls else []
        if self.templated:
            texts += self.turns.endings.of_answers + (self.turns.endings.of_calls if with_calls else ())
        return {token for token in (self._tokenizer.eos_token_id, *map(self.token, texts)) if token is not None}

    def changes(self) -> TokenizerChanges:
        """Return what an exported model's files must change so that other programs tokenise and stop as megarl does."""
        special = {name: str(token) for name, token in self._tokenizer.special_tokens_map.items()}
        ends = tuple(sorted(self.end_tokens(with_calls=True)))
        return TokenizerChanges(ends, self._custom_template, special if self._class_misreads else None)

    def has_the_vocabulary_of(self, folder: Path) -> bool:
        """Return whether every token of this tokenizer has the same id in the tokenizer in `folder`."""
        return bool(self._tokenizer.get_vocab().items() <= Tokenizer(folder, {})._tokenizer.get_vocab().items())

    def vocabulary_difference(self, folder: Path) -> str | None:
        """Describe one way in which the tokenizer in `folder` numbers its tokens differently, or return None."""
        ours, theirs = self._stored_vocabulary(), Tokenizer(folder, {})._stored_vocabulary()
        if len(ours) != len(theirs):
            return f"it has {len(theirs)} tokens in the place of {len(ours)}"
        differing = min(
            ((number, token) for token, number in ours.items() if theirs.get(token) != number), default=None
        )
        return None if differing is None else f"its token {differing[0]} is not {differing[1]!r}"

    @property
    def image_reader(self) -> ImageReader | None:
        """What stores the images that turn up during the run, or None if it takes no images."""
        return self.images.reader if self.images else None

    @property
    def templated(self) -> bool:
        return bool(self._tokenizer.chat_template)

    @property
    def template(self) -> str:
        return str(self._tokenizer.chat_template or "")

    def token(self, text: str) -> int | None:
        """Return the id of an added token such as `<|call|>`, or None if the model lacks it."""
        found: int | None = self._tokenizer.get_added_vocab().get(text)
        return found

    def prompts(self, rows: Sequence[Row], tools: Tools = ()) -> list[Prompt]:
        """Render and tokenise rows, and return their prompts."""
        return self.encoded(rows, self.rendered(rows, tools))

    def rendered(self, rows: Sequence[Row], tools: Tools = ()) -> list[str]:
        """Return each row's prompt as text. Only rows that name an agent loop are offered the tools."""
        texts = self._rendered(rows, tools)
        if self.images:  # the processor may refuse an image, which makes that row a bad one
            for row, text in zip(rows, texts, strict=True):
                with located(row.origin):
                    for _, _, key in self.images.reader.store.marks_in(text):
                        self.images.text_of(key)
        return texts

    def _rendered(self, rows: Sequence[Row], tools: Tools) -> list[str]:
        chats = [as_messages(row.prompt) for row in rows]
        if self.templated and rows and not tools and all(chat[-1]["role"] != "assistant" for chat in chats):
            # On an error, fall back to one row at a time, which names the row that fails.
            with contextlib.suppress(InputError):
                texts = self.turns.template.render_prompts(chats)
                if not any(not text.isascii() and _SURROGATE.search(text) for text in texts):
                    return texts
        return [
            self.prompt_text(row.origin, chat, tools if row.loop else ()) for row, chat in zip(rows, chats, strict=True)
        ]

    def prompt_text(self, origin: str, messages: Messages, tools: Tools = ()) -> str:
        """Render the prompt that the model continues. A last assistant message is left open, as a prefill."""
        with located(origin):
            if self.templated:
                return _whole_characters(self.turns.prompt(messages, tools))
            return _whole_characters(_plain(before_answer(messages)) + (prefill_of(messages) or ""))

    def written_turn(self, origin: str, history: Messages, message: dict[str, Any], tools: Tools = ()) -> WrittenTurn:
        """Render an assistant's message as an SFT target, together with the context that the model reads before it."""
        with located(origin):
            if self.templated:
                turn = self.turns.written(history, message, tools)
            else:
                answer = with_think_tags(message).get("content") or ""
                turn = WrittenTurn(_plain(history), answer + (self._tokenizer.eos_token or ""))
            return WrittenTurn(*map(_whole_characters, turn))

    def turn_text(self, context: Ints, tokens: Ints, prefill: str | None = None) -> str:
        """Decode a generated turn with its special tokens, including any start of it that was in the prompt.

        That start is a prefill or an opening `<think>`. `context` is the prompt's tokens.
        """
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
        """Split a turn's text, from `turn_text`, into its answer and its reasoning, both without special tokens."""
        without_reasoning, thought = split_reasoning(turn, self.turns.marks if self.templated else THINK)
        answer = self.without_markup(without_reasoning)
        return answer.lstrip() if without_reasoning != turn else answer, self._special.sub("", thought)

    def encoded(self, rows: Sequence[Row], texts: list[str]) -> list[Prompt]:
        """Tokenise the rows' rendered `texts`, and return their prompts. Raises InputError if one has no tokens."""
        prompts = []
        for row, ids in zip(rows, self._encode_many(texts), strict=True):
            if not ids:
                raise InputError(f"{row.origin}: the prompt comes to no tokens")
            prompts.append(row.as_prompt(np.array(ids, np.int32)))
        return prompts

    def tokens_past(self, text: str, limit: int) -> int | None:
        """Cheaply detect a text that is far over `limit` tokens, and return a lower bound on its token count.

        Returns None if the text must be tokenised in full to tell. Tokenising takes 200 bytes for each character, so
        this goes a piece at a time, and stops at the limit.
        """
        if len(text) <= _PIECE_CHARS:
            return None
        count = 0
        for start in range(0, len(text), _PIECE_CHARS):
            count += len(self._encode(text[start : start + _PIECE_CHARS])["input_ids"]) - _TOKENS_OF_A_CUT
            if count > limit:
                return count
        return None

    def token_upper_bound(self, row: Row, tools: Tools = ()) -> int | None:
        """Return an upper bound on a row's prompt tokens without rendering or tokenising it, or None if there is none.

        The bound counts bytes, since each token covers at least one.
        """
        messages = as_messages(row.prompt)
        if self.images or any(len(message) > 2 or "content" not in message for message in messages):
            return None
        answers = [message for message in messages if message["role"] == "assistant"]
        if answers and (
            messages[-1]["role"] == "assistant" or any("</think>" in message["content"] for message in answers)
        ):
            return None  # reasoning may be written in longer marks than it came in
        key = row.loop is not None, tuple(message["role"] for message in messages)
        if key not in self._template_overheads:
            self._template_overheads[key] = self._template_overhead(row.origin, key[1], tools if row.loop else ())
        text, overhead = "".join(message["content"] for message in messages), self._template_overheads[key]
        if overhead is None or not text.strip() or (not text.isascii() and _SURROGATE.search(text)):
            return None
        forms = () if text.isascii() else (text, unicodedata.normalize("NFKC", text))
        return overhead + max((len(form.encode()) for form in forms), default=len(text))

    def _template_overhead(self, origin: str, roles: Sequence[str], tools: Tools) -> int | None:
        """Return the most tokens that the template adds around messages with these roles, counted as bytes.

        Returns None if the template refuses them, or repeats or escapes their text.
        """
        sizes = []
        for content in ("a", _AWKWARD_TEXT):
            try:
                text = self.render(origin, [{"role": role, "content": content} for role in roles], True, tools)
            except InputError:
                return None
            sizes.append(len(text.encode()) - len(roles) * len(content.encode()))
        return sizes[0] + _ADDED_TOKENS if sizes[0] == sizes[1] else None

    def fingerprint(self) -> bytes:
        """Return a hash of all that affects a prompt's tokens, including today's date if the template writes it."""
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
        """Render and tokenise messages so that no text from a user or a tool can become a special token.

        `cut` selects the part of the rendered text to tokenise.
        """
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
                tokens += self._encode(text, add_special_tokens=False, split_special_tokens=literal)["input_ids"]
        return np.array(tokens, np.int32)

    def encode(self, text: str) -> Ints:
        """Tokenise text as it stands, with no chat template and no special token added."""
        return np.array(self._encode(_SURROGATE.sub("\ufffd", text), add_special_tokens=False)["input_ids"], np.int32)

    def without_markup(self, text: str) -> str:
        """Return generated text without special tokens, or the other markup that the template puts around an answer."""
        return self._special.sub("", self.turns.without_frame(text) if self.templated else text)

    def encode_with_offsets(self, origin: str, text: str) -> tuple[Ints, Ints]:
        """Tokenise rendered text. Return the ids [tokens], and the character span that each covers [tokens, 2]."""
        with located(origin):
            encoded = self._encode(text, return_offsets_mapping=True)
        if not encoded["input_ids"] or "offset_mapping" not in encoded:
            raise InputError(f"{origin}: the tokenizer gives no tokens with offsets for this text")
        return np.array(encoded["input_ids"], np.int32), np.array(encoded["offset_mapping"], np.int32)

    def decode(self, tokens: Ints, special: bool = False) -> str:
        """Decode tokens to text, keeping special tokens only if `special`.

        Some models have more logits than tokens. Ids past the vocabulary can be sampled, and decode to nothing. An
        image counts as a special token, and decodes to its mark.
        """

        def plain(part: Ints) -> str:
            known = part[(part >= 0) & (part < self.size)]
            return str(self._tokenizer.decode(known.tolist(), skip_special_tokens=not special))

        return decode_with_marks(tokens, plain) if special and self.images else plain(tokens)

    def render(self, origin: str, messages: Messages, for_generation: bool, tools: Tools = ()) -> str:
        """Render messages as text. With `for_generation`, add the generation prompt. `origin` begins any error."""
        with located(origin):
            if self.templated:
                return _whole_characters(self.turns.template.render(messages, for_generation, tools))
            answer = prefill_of(messages)
            ending = "" if answer is None else answer + (self._tokenizer.eos_token or "")
            return _whole_characters(_plain(before_answer(messages)) + ending)

    def _stored_vocabulary(self) -> dict[str, int]:
        """Return the tokens' ids, without a special token that only the family's class adds, as Qwen2's does."""
        file, vocabulary = self._folder / "tokenizer.json", self._tokenizer.get_vocab()
        if not file.is_file():
            return dict(vocabulary)
        stored = tokenizers.Tokenizer.from_file(str(file)).get_vocab()
        unstored = set(self._tokenizer.all_special_tokens) - stored.keys()
        return {token: number for token, number in vocabulary.items() if token not in unstored}

    def _added_tokens_in(self, text: str) -> list[str]:
        added = self._tokenizer.added_tokens_decoder
        found = (added[token].content for token in self.encode(text).tolist() if token in added)
        return [token for token in found if token.strip() and token in text]

    def _encode(self, text: str, **options: bool) -> Any:
        # A template writes the special tokens itself; adding them again would double the BOS.
        options = {"add_special_tokens": not self.templated, "verbose": False} | options
        encode = self._image_text.encode if self._image_text and MARK.search(text) else self._tokenizer
        return encode(text, **options)

    def _encode_many(self, texts: list[str]) -> list[list[int]]:
        """Tokenise many texts quickly: without offsets, and with their common prefix tokenised only once.

        The prefix is cut at a special token, which is safe because no other token spans one.
        """
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        if len(texts) < 2 or backend is None or self.images:
            return [self._encode(text)["input_ids"] for text in texts]
        first = self._encode(texts[0])["input_ids"]  # which also turns the back end's truncation and padding off
        shared = os.path.commonprefix(texts) if self.templated else ""  # noqa: RUF071  (they are not paths)
        cut = max((match.start() for match in self._special.finditer(shared)), default=0)
        opening = self._encode(shared[:cut])["input_ids"] if cut else []
        # The special token absorbs a space before it.
        if cut and opening + self._encode(texts[0][cut:])["input_ids"] != first:
            cut, opening = 0, []
        rests = backend.encode_batch_fast([text[cut:] for text in texts], add_special_tokens=not self.templated)
        return [opening + rest.ids for rest in rests]


def _plain(messages: Messages) -> str:
    """Return the prompt for a model with no chat template, which must be a single user message."""
    if [message["role"] for message in messages] != ["user"]:
        raise InputError(
            "the model has no chat template for messages; give `prompt` as text, or set model.chat_template"
        )
    return str(messages[0]["content"])


def _whole_characters(text: str) -> str:
    """Return the text, or raise InputError if it holds half of a surrogate pair."""
    if broken := _SURROGATE.search(text):
        raise InputError(f"the text holds {broken[0]!a}, which is half of a character")
    return text
