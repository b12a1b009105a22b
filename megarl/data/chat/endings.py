"""Finding the tokens with which a chat template ends an assistant's turn."""

from collections.abc import Callable
from dataclasses import dataclass

from megarl.data.chat import probes
from megarl.data.chat.probes import (
    ANSWER,
    ASSISTANT_MESSAGE,
    FOLLOW_UP_MESSAGE,
    TOOL_CALL_MESSAGE,
    TOOL_OUTPUT_MESSAGE,
    TOOLS,
    USER_MESSAGE,
)
from megarl.data.chat.reasoning import REASONING_FIELDS
from megarl.data.chat.template import ChatTemplate

TokensIn = Callable[[str], list[str]]  # returns the tokenizer's added tokens that occur in a text, in order


@dataclass(frozen=True)
class Endings:
    """How a chat template ends an assistant's turn, as token strings and not ids.

    A template that ends a turn with no token gets the tokenizer's EOS.
    """

    of_answers: tuple[str, ...] = ()  # generation stops at these tokens
    of_calls: tuple[str, ...] = ()  # and at these, when there are tools
    in_history: str | None = None  # the token that closes an answer once another message follows
    after_answer: str = ""  # what SFT adds to an answer that the template leaves open
    after_calls: str = ""  # the same, for a turn with tool calls
    opens_next_message: bool = False  # as with GLM, whose turn ends at the next role's token
    surplus: str = ""  # what the template writes after the last turn's end token, and no model should


def find_endings(template: ChatTemplate, tokens_in: TokensIn, eos: str) -> Endings:
    """Work out a template's end-of-turn tokens by rendering probe conversations with it."""
    last = template.probe([USER_MESSAGE, ASSISTANT_MESSAGE])
    if ANSWER not in last:
        return Endings(after_answer=eos, after_calls=eos)
    ending = last.rpartition(ANSWER)[2]
    to_user = _between(
        template.probe([USER_MESSAGE, ASSISTANT_MESSAGE, FOLLOW_UP_MESSAGE], True), ANSWER, probes.FOLLOW_UP
    )
    call_ending = template.probe([USER_MESSAGE, TOOL_CALL_MESSAGE], False, TOOLS).rpartition(probes.ARGUMENT)[2]
    to_output = _between(
        template.probe([USER_MESSAGE, TOOL_CALL_MESSAGE, TOOL_OUTPUT_MESSAGE], True, TOOLS),
        probes.ARGUMENT,
        probes.OUTPUT,
    )

    if not tokens_in(ending):
        before_user = _through_first_token(to_user, tokens_in)
        before_output = _through_first_token(to_output.removeprefix(call_ending), tokens_in) or before_user
        if not before_user:
            return Endings(after_answer=eos, after_calls=eos)
        return Endings(
            of_answers=(before_user.strip(),),
            of_calls=(before_output.strip(),),
            after_answer=before_user,
            after_calls=before_output,
            opens_next_message=True,
        )

    reasoned = template.probe([USER_MESSAGE, ASSISTANT_MESSAGE | dict.fromkeys(REASONING_FIELDS, probes.THOUGHT)])
    within_turns = set(tokens_in(_between(reasoned, probes.THOUGHT, ANSWER)))
    after_users = {eos, *tokens_in(_between(last, probes.QUESTION, ANSWER))[:1]} - within_turns
    end = next((token for token in tokens_in(ending) if token in after_users), tokens_in(ending)[-1])
    in_history = end if end in to_user else next(iter(tokens_in(to_user)), end)
    # OLMo 3 ends its last answer with EOS, and any other turn as it ends a user's.
    of_answers = tuple(dict.fromkeys([end, *({in_history} & after_users)]))
    surplus = ending.partition(end)[2].strip()
    return Endings(
        of_answers=of_answers,
        of_calls=() if any(token in call_ending for token in of_answers) else tuple(tokens_in(call_ending)[-1:]),
        in_history=in_history,
        after_answer=end,
        after_calls=end,
        surplus="" if surplus == eos else surplus,
    )


def _between(text: str, first: str, second: str) -> str:
    head, found, _ = text.rpartition(second)
    return head.rpartition(first)[2] if found and first in head else ""


def _through_first_token(text: str, tokens_in: TokensIn) -> str:
    """Return the text up to the end of its first token, or "" if it does not open with an added token."""
    token = next(iter(tokens_in(text)), None)
    return text[: text.index(token) + len(token)] if token and text.lstrip().startswith(token) else ""
