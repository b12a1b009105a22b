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
from megarl.trajectory import Ints, Messages

_PLACEHOLDER = f"m{secrets.token_hex(8)}"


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

    def _from_end_token(self, text: str) -> str:
        """Return the rendered text from the end token that closes the placeholder turn onwards."""
        end = self._end.search(text, text.rindex(_PLACEHOLDER)) if _PLACEHOLDER in text else None
        if end is None:
            raise InputError(
                "the chat template does not close an assistant's message or tool call with one of the model's end "
                "tokens; list that token under eos_token_id in generation_config.json"
            )
        return text[end.start() :]
