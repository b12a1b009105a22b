"""Building a prompt from a row's columns: an instruction and input, a question with context or choices, a history."""

import contextlib
import json
import re
import string
from typing import Any, NamedTuple

from megarl.data.cells import as_text, parse_if_json
from megarl.data.files.columns import VIDEO, ColumnMeanings, Record, plain_name
from megarl.data.images.records import with_images_placed
from megarl.data.messages import as_messages, read_prompt
from megarl.data.prompt_template import fill
from megarl.errors import InputError, WholeFileError
from megarl.trajectory import Messages

Choices = dict[str, str]  # texts by label
TRUTH_IN_PROMPT = "data.prompt_template writes the answer into the prompt. For a literal brace, write it twice"
_ANSWERS = ("ground_truth", "answer", "reference", "response")  # the meanings of the columns that hold an answer
_CHOICE_LISTS = ("choices", "options", "endings")
_LABEL = re.compile(r"\(?(?:[A-Za-z]|\d{1,2})\)?")
_LABELLED_TEXT = re.compile(r"\s*\(?[Aa1] ?[.):].*(?<!\w)[Bb2] ?[.):]", re.DOTALL)
_MEDIA = ("images", *VIDEO)
_PARTS = frozenset(("input", "context", "choices", "history", "system", *_MEDIA))


class BuiltPrompt(NamedTuple):
    """A prompt that was built from a row, with the multiple-choice options that it shows, if any."""

    prompt: str | Messages
    choices: Choices | None = None
    unused: tuple[str, ...] = ()  # meanings whose values had no place in the prompt


def build_prompt(
    record: Record, fields: Record, meanings: ColumnMeanings, template: str | None, source: str
) -> BuiltPrompt:
    """Build a row's prompt, from the template or from its prompt, context, choices, history and system columns.

    `fields` are the record's values by meaning, and `source` is the meaning that holds the prompt when there is no
    template. Raises InputError.
    """
    prompt: str | Messages
    if template:
        prompt, choices = _fill_template(template, record, meanings)
    else:
        prompt, choices = read_prompt(fields[source], source) if source in fields else "", None
    if _PARTS.isdisjoint(fields):
        return BuiltPrompt(prompt, choices)
    in_template = {meanings.of[name][0] for name in meanings.in_template.values() if name in meanings.of}
    parts = {name: value for name, value in fields.items() if name in _PARTS - in_template and not _is_blank(value)}
    doubtful: tuple[str, ...] = ()
    if isinstance(prompt, str):
        if not template:
            if any(outer == "choices" and inner for outer, inner in meanings.of.values()) and not _picks_one(fields):
                parts.pop("choices", None)
                doubtful = ("choices",)
            prompt, choices = _question(prompt, parts)
        if history := _history(parts.get("history")):
            prompt = [*history, *as_messages(prompt)]
            del parts["history"]
    if isinstance(parts.get("system"), str) and as_messages(prompt)[0]["role"] != "system":
        prompt = [{"role": "system", "content": parts.pop("system")}, *as_messages(prompt)]
    unused = (*doubtful, *(name for name in parts if name not in _MEDIA))
    return BuiltPrompt(with_images_placed(prompt, fields), choices, unused)


def answer_texts(value: Any) -> Any:
    """Return the list of accepted texts from a SQuAD `answers` value. Any other value is returned unchanged."""
    return value["text"] if isinstance(value, dict) and isinstance(value.get("text"), list) else value


def writes_the_answer(meanings: ColumnMeanings) -> bool:
    """Return whether `data.prompt_template` uses the column of the ground truth or the response."""
    return not set(meanings.in_template.values()).isdisjoint(meanings.columns_for(*_ANSWERS))


def check_zero_based_answer(answer: Any, choices: Choices) -> None:
    """Raise WholeFileError if an answer's index shows that the file counts choices from 1. MMLU counts from 0."""
    if (text := as_text(answer)) == str(len(choices)) and text not in (*choices, *choices.values()):
        raise WholeFileError(
            f"the answer is {text}, of {text} choices, so the file seems to count them from 1; "
            "write its answers as letters, or count from 0"
        )


def _picks_one(fields: Record) -> bool:
    """Return whether the answer names one of the columns `A`, `B`, ..., which shows them to be choices.

    Otherwise they might as well be the numbers of a sum.
    """
    answer = as_text(next((fields[name] for name in _ANSWERS if name in fields), None)).strip()
    choices = fields.get("choices", {})
    return answer.strip("().").upper() in choices or (answer in choices.values() and not re.match(r"\W*\d", answer))


def _question(text: str, parts: Record) -> tuple[str, Choices | None]:
    """Add the context, input and choices to a question's text, and return it with the choices.

    Each part that is written is removed from `parts`.
    """
    if context := _paragraphs(parts.get("context")):
        text = f"{context}\n\n{text}"
        del parts["context"]
    if "input" in parts:
        text = f"{text}\n\n{_as_written('', parts.pop('input'))}"
    given = parts.get("choices")
    if isinstance(given, str) and _LABELLED_TEXT.match(given):
        return f"{text}\n\n{parts.pop('choices')}", None
    if (choices := _choices(given)) is None:
        return text, None
    del parts["choices"]
    listed = all(
        re.search(rf"\b{re.escape(label)}[.):]\s*{re.escape(choice)}", text) for label, choice in choices.items()
    )
    return text if listed else f"{text}\n\n{_lines(choices)}", choices


def _paragraphs(value: Any) -> str | None:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    return value if isinstance(value, str) else None


def _choices(given: Any) -> Choices | None:
    """Parse multiple-choice options into texts by label, or return None if `given` is not such options.

    It may be a list of texts, an object of texts by label, or ARC's object of two lists.
    """
    given = parse_if_json(given, "choices", "{", "[")
    if isinstance(given, dict) and isinstance(given.get("text"), list) and isinstance(given.get("label"), list):
        labels, texts = given["label"], given["text"]
    elif isinstance(given, dict):
        labels, texts = list(given), list(given.values())
    elif isinstance(given, list) and all(isinstance(item, dict) and {"label", "text"} <= item.keys() for item in given):
        labels, texts = [item["label"] for item in given], [item["text"] for item in given]
    else:
        texts = given if isinstance(given, list) else []
        labels = list(string.ascii_uppercase[: len(texts)])
    if len(texts) < 2 or len(set(map(as_text, labels))) != len(texts) or any(isinstance(t, list | dict) for t in texts):
        return None
    if not all(_LABEL.fullmatch(as_text(label)) for label in labels):
        return None
    choices = dict(zip(map(as_text, labels), map(as_text, texts), strict=True))
    label_prefixes = {label: re.match(rf"\(?{re.escape(label)}[.):]\s*", text) for label, text in choices.items()}
    if all(label_prefixes.values()):  # as in AQuA: "A)21"
        return {label: choices[label][found.end() :] for label, found in label_prefixes.items() if found}
    return choices


def _lines(choices: Choices) -> str:
    return "\n".join(f"{label}. {text}" for label, text in choices.items())


def _history(given: Any) -> Messages | None:
    """Parse earlier turns, given as messages or as LLaMA-Factory's pairs.

    Returns None for any other value, since a column called `history` may also hold a patient's history.
    """
    with contextlib.suppress(InputError):  # text may open with a bracket
        given = parse_if_json(given, "history", "[")
    if not isinstance(given, list):
        return None
    if all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in given):
        turns = ((role, text) for pair in given for role, text in zip(("user", "assistant"), pair, strict=True))
        given = [{"role": role, "content": text} for role, text in turns]
    if not all(isinstance(item, dict) and ("role" in item or "from" in item) for item in given):
        return None
    return as_messages(read_prompt(given, "history"))


def _fill_template(template: str, record: Record, meanings: ColumnMeanings) -> tuple[str, Choices | None]:
    values = {name: record[column] for name, column in meanings.in_template.items()}
    text = fill(template, values, _as_written)
    if all(map(_is_blank, values.values())):
        raise InputError(f"data.prompt_template has nothing to write: {', '.join(values)} is empty")
    return text, next(filter(None, (_shown_choices(template, name, value) for name, value in values.items())), None)


def _shown_choices(template: str, column: str, value: Any) -> Choices | None:
    """Return the choices that a template shows for a column, or None if it shows none.

    A template shows them as `{choices}`, or one by one after labels, as in `A) {endings[0]}`.
    """
    if f"{{{column}}}" in template:
        return _choices(value) if plain_name(column) in _CHOICE_LISTS else None
    found = re.findall(rf"(?<!\w)(\w)[.):] *\{{{re.escape(column)}\[(\d+)]}}", template)
    in_order = isinstance(value, list) and [int(index) for _, index in found] == list(range(len(value)))
    return _choices({label: value[int(index)] for label, index in found}) if in_order else None


def _as_written(column: str, value: Any) -> str:
    """Return a column's value as the text that goes into a prompt."""
    if plain_name(column) in _CHOICE_LISTS and (choices := _choices(value)):
        return _lines(choices)
    if isinstance(value, list) and value and isinstance(value[0], dict) and {"role", "content"} <= value[0].keys():
        raise InputError(
            f"data.prompt_template takes text, and `{column}` holds messages; "
            f"write {{{column}[0][content]}} for the first"
        )
    if isinstance(value, list | dict):
        return _paragraphs(value) or json.dumps(value, ensure_ascii=False, default=str)
    return as_text(value)


def _is_blank(value: Any) -> bool:
    return value in ([], {}) or as_text(value).strip() in ("", "[]")
