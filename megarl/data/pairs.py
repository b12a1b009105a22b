"""Turning data records into preference pairs: two conversations that share a prompt, and end in different answers."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from megarl.data.cells import parse_if_json
from megarl.data.conversations import Conversation, answered, read_response, tools_of, trained_indexes
from megarl.data.files.columns import ColumnMeanings, Columns, Record
from megarl.data.files.sources import Split, find_files
from megarl.data.messages import as_messages, read_prompt
from megarl.data.reading import ReadStats
from megarl.data.rows import filled_column_names
from megarl.data.shapes import BuiltPrompt, build_prompt
from megarl.errors import InputError, located
from megarl.trajectory import Messages, before_answer, prefill_of

_SIDES = ("chosen", "rejected")
_HH_TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")  # Anthropic's HH-RLHF has whole dialogues as text
_IMPLICIT = "there is no prompt, so the words that both answers begin with are taken as one"
_REPLACED = "the two answers take the place of the assistant's last message"
_EQUAL = "the chosen and the rejected answer are the same, which teaches nothing"


@dataclass(frozen=True)
class ConversationPair:
    """One row of preference data. Only the messages after the shared prompt are trained."""

    origin: str
    chosen: Conversation
    rejected: Conversation
    unused: tuple[str, ...] = ()  # the names of the columns that were not used
    remark: str | None = None


def pairs_of(source: str, columns: Columns, split: Split, reading: ReadStats) -> Iterator[ConversationPair]:
    """Yield the pairs of one source. Bad rows are skipped, and counted in `reading`."""
    return reading.rows(find_files(source, split), columns, partial(_pair, columns=columns))


def _pair(origin: str, record: Record, columns: Columns) -> ConversationPair:
    with located(origin):
        meanings = columns.meanings(tuple(record))
        fields = meanings.fields(record)
        if not fields.keys() >= set(_SIDES):
            raise InputError(f"a row needs `chosen` and `rejected`; this one has {filled_column_names(record)}")
        prompt, answers, remark = _prompt_and_answers(record, fields, meanings, columns.template)
        conversations, asked = [], as_messages(prompt.prompt)
        for side, answer in zip(_SIDES, answers, strict=True):
            messages, first, prefill = answered(asked, read_response(answer, asked, prompt.choices, side))
            conversations.append(
                Conversation(origin, messages, trained_indexes(messages, first), tools_of(fields), prefill)
            )
        chosen, rejected = conversations
        unused = (*meanings.unused, *meanings.columns_for(*prompt.unused))
        return ConversationPair(origin, chosen, rejected, unused, _EQUAL if chosen == rejected else remark)


def _prompt_and_answers(
    record: Record, fields: Record, meanings: ColumnMeanings, template: str | None
) -> tuple[BuiltPrompt, list[Any], str | None]:
    """Return a row's prompt, its two answers, and any remark. The prompt may be a column, or begin both answers."""
    source = "messages" if "messages" in fields else "prompt"
    given, answers, remark = fields.get(source), [_side(fields[side], side) for side in _SIDES], None
    if _is_dialogue(given) and not template:
        dialogue = _dialogue(str(given))
        given = dialogue[:-1] if dialogue[-1] == {"role": "assistant", "content": ""} else dialogue
        answers = [answer.strip() if isinstance(answer, str) else answer for answer in answers]
    if all(isinstance(answer, list) and answer[0]["role"] != "assistant" for answer in answers):
        if template:
            raise InputError("data.prompt_template has no effect, since `chosen` and `rejected` hold the prompt too")
        shared, answers = _split_conversations(*answers)
        given = _with_stated_prompt(shared, given, fields, source)
    elif given is None and not template:
        if column := meanings.columns_for("prompt", "messages"):
            raise InputError(f"`{column[0]}` is empty")
        (given, answers), remark = _split_texts(*answers), _IMPLICIT
    elif source == "messages" and prefill_of(messages := as_messages(read_prompt(given, source))) is not None:
        given, remark = before_answer(messages), _REPLACED
    return build_prompt(record, fields | {source: given}, meanings, template, source), answers, remark


def _side(value: Any, column: str) -> Any:
    """Return a `chosen` or `rejected` cell as messages if it holds any, in whatever form, and otherwise as it is."""
    if _is_dialogue(value):
        return _dialogue(value)
    if isinstance(value, str):
        # A table holds messages as JSON text. Any other JSON is what the model should write.
        with contextlib.suppress(InputError):
            parsed = parse_if_json(value, column, "{")
            is_message = isinstance(parsed, dict) and parsed.keys() & {"content", "value"}
            return read_prompt([parsed] if is_message else value, column)
    if isinstance(value, dict) and value.keys() & {"role", "from"}:
        value = [value]
    return read_prompt(value, column) if isinstance(value, list) else value


def _is_dialogue(value: Any) -> bool:
    opening = _HH_TURN.match(value) if isinstance(value, str) else None
    return opening is not None and opening[1] == "Human" and "\n\nAssistant:" in value


def _dialogue(text: str) -> Messages:
    """Parse a dialogue in HH-RLHF's form. A speaker who goes on after a label of their own adds a paragraph."""
    _, *parts = _HH_TURN.split(text)
    messages = []
    for speaker, turns in itertools.groupby(zip(parts[::2], parts[1::2], strict=True), lambda turn: turn[0]):
        content = "\n\n".join(said.strip() for _, said in turns).strip()
        messages.append({"role": "user" if speaker == "Human" else "assistant", "content": content})
    return messages


def _split_conversations(chosen: Messages, rejected: Messages) -> tuple[Messages, list[Any]]:
    """Return the messages that two whole conversations begin with, and the rest of each."""
    last = min(len(chosen), len(rejected)) - 1
    count = next((index for index in range(last) if chosen[index] != rejected[index]), last)
    while count and chosen[count - 1]["role"] == "assistant":  # or it would be taken for the start of the next one
        count -= 1
    if not count or {chosen[count]["role"], rejected[count]["role"]} != {"assistant"}:
        raise InputError(
            f"`chosen` and `rejected` must be the same up to an answer, and they part at message {count + 1}"
        )
    return chosen[:count], [chosen[count:], rejected[count:]]


def _with_stated_prompt(shared: Messages, stated: Any, fields: Record, source: str) -> Messages:
    """Check that a prompt column repeats what the conversations share. A system message that they lack is added."""
    if stated is None or (source == "messages" and stated == fields["chosen"]):
        return shared
    messages = as_messages(read_prompt(stated, source))
    system = messages[:1] if messages[0]["role"] == "system" and shared[0]["role"] != "system" else []
    said = [str(message.get("content")).strip() for message in shared]
    asked = (message for message in messages[len(system) :] if message["role"] != "assistant")
    if any(str(message.get("content")).strip() not in said for message in asked):
        raise InputError(f"`{source}` differs from the prompt in `chosen` and `rejected`; remove one of the two")
    return [*system, *shared]


def _split_texts(chosen: Any, rejected: Any) -> tuple[str, list[Any]]:
    """Return the words that two texts begin with, as the prompt, and the rest of each."""
    common = os.path.commonprefix([chosen, rejected]) if isinstance(chosen, str) and isinstance(rejected, str) else ""  # noqa: RUF071
    words = list(re.finditer(r"\S(?=\s)", common))
    if not words:
        raise InputError("a row needs `prompt`, or a `chosen` and a `rejected` that both begin with it")
    end = words[-1].end()
    return common[:end], [chosen[end:], rejected[end:]]
