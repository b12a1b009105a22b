"""Converting between messages and tokens in a multi-turn episode, without re-tokenising earlier turns."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from megarl.agents.parsers import find_parser, parser_for
from megarl.agents.records import Call, Message
from megarl.data.tokenizer import Tokenizer, Tools
from megarl.errors import InputError
from megarl.rollout.stop_strings import tokens_to_stop
from megarl.trajectory import Ints, Messages

_PLACEHOLDER = f"m{secrets.token_hex(8)}"
# Some parsers see a call only once it is closed, and Llama 3's has no tag.
_CALL_OPENING = re.compile(r'<[^<>\s]{0,20}(?:tool|function|invoke)|\A\s*\{\s*(?:"(?:name|type)"|"?\w{0,4}\Z)')
# The start of a tag or of a character, at the end of a text.
_OPEN_END = re.compile(r"(?:<[^<>\s]{0,40}|<\uff5c[^<>]{0,60}|\[/?[A-Z_]{0,20}|\ufffd+)\Z")
# By a mark in the template: the header of a turn's last message, while it does not yet say what kind of text follows.
_OPEN_HEADERS = {
    "<|message|>": re.compile(r"(?:\A|<\|start\|>)(?:(?!<\|message\|>).)*\Z", re.DOTALL),
    "<|content_invoke_tool_json|>": re.compile(r"(?:\A|<\|end_message\|>)(?:(?!<\|content_\w+\|>).)*\Z", re.DOTALL),
}


class ChatFormat:
    """Parses one model's sampled turns, and tokenises the messages between them with its chat template."""

    def __init__(self, tokenizer: Tokenizer, parser: str, end_tokens: Sequence[int]) -> None:
        if not tokenizer.templated:
            raise InputError("multi-turn episodes need a chat template, and the model has none")
        self.tokenizer, self._end_tokens = tokenizer, frozenset(end_tokens)
        self._endings = tokenizer.turns.endings
        self._parse = find_parser(parser_for(tokenizer.turns) if parser == "auto" else parser, tokenizer.turns.marks)
        ends = [*(tokenizer.decode(np.array([token]), special=True) for token in end_tokens), self._endings.in_history]
        self._end = re.compile("|".join(re.escape(end) for end in ends if end) or "(?!)")

    def opening(self, messages: Messages, tools: Tools) -> Ints:
        """Return the tokens of a conversation's first messages, up to where the model's first turn begins."""
        return self.tokenizer.encode_untrusted("the conversation", messages, tools)

    def continuation(self, last_token: int, turn: Message, new: Messages, tools: Tools) -> Ints:
        """Return the tokens between the model's turn `turn` and its next one, which hold the `new` messages.

        They start with an end token if the turn was cut short. The template is rendered with a placeholder for the
        turn, since a template may rewrite the real turn, and its text could split into other tokens than were sampled.
        """
        calls = tuple(Call(call.name, {"mark": _PLACEHOLDER}, id=call.id) for call in turn.calls)
        stand_in = [{"role": "user", "content": "?"}, Message("" if calls else _PLACEHOLDER, calls).as_dict()]
        tokens = self.tokenizer.encode_untrusted("the conversation", [*stand_in, *new], tools, self._from_end_token)
        # In some formats the end token also names the next role, and the model may have guessed the wrong one.
        ended = last_token == tokens[0] if self._endings.opens_next_message else last_token in self._end_tokens
        return tokens[1:] if ended else tokens

    def parse_turn(
        self, context: Ints, tokens: Ints, tools: Tools, errors_as_text: bool = False, prefill: str | None = None
    ) -> Message:
        """Decode a turn's sampled `tokens`, and parse them into content, reasoning and tool calls.

        `context` is the tokens that the model continued. It ends with `prefill`, if this turn began with one.
        """
        ended = len(tokens) > 0 and tokens[-1] in self._end_tokens
        text = self.tokenizer.turn_text(context, tokens[:-1] if ended else tokens, prefill)
        message = self._parse(text, tools)
        if any(not tools or (errors_as_text and call.error) for call in message.calls):
            message = Message(self.tokenizer.answer_and_reasoning(text)[0], (), message.reasoning)
        return replace(message, content=self.tokenizer.without_markup(message.content).strip())

    def settled_part(
        self, context: Ints, tools: Tools, stop: Sequence[str], prefill: str | None, tokens: Ints
    ) -> Message:
        """Return the reasoning and the content of an unfinished turn, as far as more tokens should not change them.

        That is up to its first tool call or stop string, and without an ending that could become one of those, a tag,
        or a whole character.
        """
        tokens = tokens[: tokens_to_stop(tokens, stop, self.tokenizer.decode)]  # a stop in the reasoning ends it too
        text = self.tokenizer.turn_text(context, tokens, prefill)
        if header := next(
            (pattern for mark, pattern in _OPEN_HEADERS.items() if mark in self.tokenizer.template), None
        ):
            text = header.sub("", text)
        marks = self.tokenizer.turns.marks
        message = self._parse(_without_open_end(text, (marks.opening, marks.closing)), tools)
        content = "" if message.calls else _CALL_OPENING.split(message.content, 1)[0]
        content = self.tokenizer.without_markup(content).lstrip()
        for stop_text in stop:
            content = content.partition(stop_text)[0]
        return Message(_without_open_end(content, stop), reasoning=_without_open_end(message.reasoning, stop))

    def _from_end_token(self, text: str) -> str:
        """Return the rendered text from the end token that closes the placeholder turn onwards."""
        end = self._end.search(text, text.rindex(_PLACEHOLDER)) if _PLACEHOLDER in text else None
        if end is None:
            raise InputError(
                "the chat template does not close an assistant's message or tool call with one of the model's end "
                "tokens; list that token under eos_token_id in generation_config.json"
            )
        return text[end.start() :]


def _without_open_end(text: str, openings: Sequence[str]) -> str:
    """Cut off an ending that is the start of one of these texts, of a tag or of a character, and white space."""
    text = _OPEN_END.sub("", text)
    begun = (
        size for whole in openings for size in range(1, min(len(whole), len(text) + 1)) if text.endswith(whole[:size])
    )
    return text[: len(text) - max(begun, default=0)].rstrip()
