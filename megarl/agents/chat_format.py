"""A model's way of conversing: reading its turns, and writing what follows one without touching what came before."""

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

_MARK = f"m{secrets.token_hex(8)}"


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, parser: str, end_tokens: Sequence[int]) -> None:
        if not tokenizer.templated:
            raise InputError("multi-turn episodes need a chat template, and the model has none")
        self.tokenizer, self._end_tokens = tokenizer, frozenset(end_tokens)
        self._endings = tokenizer.turns.endings
        self._parse = find_parser(parser_for(tokenizer.turns) if parser == "auto" else parser, tokenizer.turns.marks)
        ends = [*(tokenizer.decode(np.array([token]), special=True) for token in end_tokens), self._endings.in_history]
        self._end = re.compile("|".join(re.escape(end) for end in ends if end) or "(?!)")

    def opening(self, messages: Messages, tools: Tools) -> Ints:
        return self.tokenizer.encode_untrusted("the conversation", messages, tools)

    def continuation(self, last_token: int, said: Message, new: Messages, tools: Tools) -> Ints:
        """What the template puts between a turn and the model's next, with the end token if the turn was cut short.

        Only a stand-in for the turn is rendered, since a template may rewrite the real one, and its text could split
        into other tokens than were sampled.
        """
        calls = tuple(Call(call.name, {"mark": _MARK}, id=call.id) for call in said.calls)
        stand_in = [{"role": "user", "content": "?"}, Message("" if calls else _MARK, calls).as_dict()]
        tokens = self.tokenizer.encode_untrusted("the conversation", [*stand_in, *new], tools, self._from_end_token)
        # Where the end token names the next role, the model may have guessed another than follows.
        ended = last_token == tokens[0] if self._endings.opens_next_message else last_token in self._end_tokens
        return tokens[1:] if ended else tokens

    def read(
        self, context: Ints, tokens: Ints, tools: Tools, errors_as_text: bool = False, prefill: str | None = None
    ) -> Message:
        """`context` is what the model continued. It ends with `prefill`, if that began this turn."""
        ended = len(tokens) > 0 and tokens[-1] in self._end_tokens
        text = self.tokenizer.turn_text(context, tokens[:-1] if ended else tokens, prefill)
        message = self._parse(text, tools)
        if any(not tools or (errors_as_text and call.error) for call in message.calls):
            message = Message(self.tokenizer.answer_and_reasoning(text)[0], (), message.reasoning)
        return replace(message, content=self.tokenizer.without_markup(message.content).strip())

    def _from_end_token(self, text: str) -> str:
        end = self._end.search(text, text.rindex(_MARK)) if _MARK in text else None
        if end is None:
            raise InputError(
                "the chat template does not close an assistant's message or tool call with one of the model's end "
                "tokens; list that token under eos_token_id in generation_config.json"
            )
        return text[end.start() :]
