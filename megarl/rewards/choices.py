"""The scorer for multiple-choice questions: which choice the ground truth names, and which one the response picks."""

import re
import string
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from megarl.errors import InputError
from megarl.rewards.marks import by_precedence, listed_with, marks_in
from megarl.rewards.numbers import vote_key
from megarl.rewards.texts import HEDGE, first_sentence, plain_text, without_reason
from megarl.rewards.truths import after_reasoning

_LETTERS = tuple("ABCDEFGHIJ")
_LONGEST_CHOICE = 5000
# Phrases such as "I choose B". They are weaker than an answer mark, so they count only if no mark names a choice.
_ANNOUNCED = re.compile(
    r"(?i:\b(?:option|choice|letter)(?: is\b|:)|\b(?:choose|select|pick|go with|answer)\b)[ :*]*(?=(.{1,200}))"
    r"|(?<![^\s*])(\(?\w\)?)\** is (?:the )?(?:correct|right|best|answer)\b"
)
_MENTIONED = re.compile(r"\b(?i:option|choice) \(?(\w)\b(?!\)? is (?:not|wrong|incorrect))")
# Words that may follow a label, but not the article "A" or the pronoun "I".
_AFTER_A_LABEL = r"because|since|as|given|rather|instead|which|where|or|and|is|for|based on|due to|according|but|here"
_PREAMBLE = r"(?:I(?: would|'d)? (?:think|believe|guess|say) (?:that )?(?:it(?: is|'s) )?)?"
# Capitals that open the text of a choice, as in "B. E. coli" and "A) B cells".
_INITIALS = re.compile(rf" (?:[A-Z]\.? ){{1,2}}(?!(?i:{HEDGE}|(?:{_AFTER_A_LABEL}|also|too)\b))(?=[^\W\d]{{2}})")


class _Choices(NamedTuple):
    """One question's choices: their labels, and their texts if the row gives them."""

    labels: tuple[str, ...]
    texts: tuple[str, ...] = ()  # as `_comparable` normalises them. Empty if the row does not give them
    written: Sequence[Any] = ()  # the texts as the row gives them


def has_choices(extra_info: Any) -> bool:
    """Return whether a row's `extra_info` has `choice_labels`, which megarl adds when it lists a prompt's choices."""
    return isinstance(extra_info, Mapping) and extra_info.get("choice_labels") is not None


def multiple_choice(solution: str, ground_truth: Any, extra_info: Any = None) -> dict[str, Any]:
    """Score a multiple-choice question: 1 if the response picks the right choice and no other.

    It may pick by label or, if the row has the choices' texts, by text.
    """
    if isinstance(ground_truth, str):
        ground_truth = after_reasoning(ground_truth)
    if has_choices(extra_info):
        choices = _choices_of(extra_info)
        right = _right_labels(ground_truth, choices)
    else:
        choices, right = _Choices(_LETTERS), {_letter_of(ground_truth)}
    picked = _picked_labels(solution, choices) if solution else set()
    answer = picked.pop() if len(picked) == 1 else None
    return {"score": float(answer in right), "pred": answer, "format": float(answer is not None)}


def _choices_of(extra_info: Mapping[str, Any]) -> _Choices:
    labels, texts = extra_info["choice_labels"], extra_info.get("choices")
    if not (isinstance(labels, list | tuple) and isinstance(texts, list | tuple) and len(labels) == len(texts) > 0):
        raise InputError("`extra_info.choice_labels` and `extra_info.choices` must be lists of the same length")
    return _Choices(tuple(map(str, labels)), tuple(_comparable(str(text)) for text in texts), texts)


def _letter_of(ground_truth: Any) -> str:
    truth = str(ground_truth).strip("() .\n").upper()
    truth = _LETTERS[int(truth)] if truth in set(string.digits) else truth
    if truth not in _LETTERS:
        raise InputError(f"the ground truth {ground_truth!r} is not a letter from A to J, or a number from 0 to 9")
    return truth


def _right_labels(ground_truth: Any, choices: _Choices) -> set[str]:
    """Return the labels of the choices that the ground truth names, by label, index or text. Raises InputError.

    There are several only if they have the same text.
    """
    truth = str(ground_truth).strip()
    if truth in choices.labels:
        return {truth}
    by_text = {label for label, text in zip(choices.labels, choices.written, strict=True) if str(text).strip() == truth}
    by_text = by_text or _labels_with_text(truth, choices)
    if re.fullmatch(r"[0-9]{1,3}(?:\.0)?", truth) and int(float(truth)) < len(choices.labels):
        by_index = choices.labels[int(float(truth))]
        is_surely_an_index = isinstance(ground_truth, int) and all(isinstance(text, str) for text in choices.written)
        if by_text and by_index not in by_text and not is_surely_an_index:
            raise InputError(
                f"the ground truth {ground_truth!r} could be choice {by_index}, counted from 0, or the text of "
                f"choice {min(by_text)}; write the label of the right choice"
            )
        return {by_index}
    right = by_text or _labels_named_in(truth, choices)
    if not right or (len(right) > 1 and not by_text):
        message = (
            f"the ground truth {ground_truth!r} is not one of the labels {', '.join(choices.labels)}, an index from 0 "
            f"to {len(choices.labels) - 1}, or the text of a choice"
        )
        if truth.removesuffix(".0") == str(len(choices.labels)):
            message += (
                f". The file seems to count from 1: rewrite the ground truth of every row as a letter (1 as "
                f"{choices.labels[0]}). Do not just drop this row, since each of the others would be read as the "
                "choice after the right one"
            )
        raise InputError(message)
    return right


def _picked_labels(reply: str, choices: _Choices) -> set[str]:
    """Return the labels of the choices that the response offers as its answer."""
    marks = marks_in(reply)
    for index in by_precedence(reply, marks):
        if _labels_named_in(marks[index].text, choices):
            return {label for text in listed_with(reply, marks, index) for label in _labels_named_in(text, choices)}
    for announced in reversed(_ANNOUNCED.findall(reply)[-8:]):
        if named := _labels_named_in("".join(announced), choices):
            return named
    lines = [line for line in reply.split("\n") if line.strip()]
    for ends in (lines[:2], lines[:-3:-1]):  # the reply opens or closes with a choice
        named_by_line = [_labels_named_in(line, choices, is_unmarked=True) for line in ends]
        if named_by_line and named_by_line[0]:
            return set().union(*named_by_line)
    return set(_MENTIONED.findall(reply)) & set(choices.labels)


def _labels_named_in(text: str, choices: _Choices, is_unmarked: bool = False) -> set[str]:
    """Return the label that a text opens with and any listed beside it, or else the label of the choice with this text.

    With `is_unmarked`, for a line that nothing marks as the answer, a label counts only if punctuation sets it off.
    """
    text = plain_text(text[:_LONGEST_CHOICE]).lstrip("*_ ")
    patterns, labels = _patterns(choices.labels), {label.upper(): label for label in choices.labels}
    by_text = _labels_with_text(text, choices) or _labels_with_text(without_reason(first_sentence(text)), choices)
    opening = patterns.opening.match(text)
    if opening is None:
        return set(sorted(by_text)[:1])
    label, rest = labels[(opening["label"] or opening["lower"]).upper()], text[opening.end() :]
    if not rest or label in _labels_with_text(rest.lstrip(" .:-"), choices):
        return {label}
    if by_text:  # such as the choice "B cells"
        return set(sorted(by_text)[:1])
    if patterns.only_labels.fullmatch(text):
        return {labels[found.upper()] for found in re.findall(r"\w+", text) if found.upper() in labels}
    if re.match(r" is (?:not|wrong|incorrect)", rest):
        return set()
    if is_unmarked and opening[0][-1].isalnum() and rest[0] not in ".:":
        return set()
    is_set_off = rest.startswith(".") or opening[0].endswith(")")
    rest = rest.removeprefix(".")
    if is_set_off and (initials := _INITIALS.match(rest)):
        rest = rest[initials.end() :]
    others = patterns.listed.findall(without_reason(first_sentence(rest) + ". "))
    if is_unmarked:
        others += [other for other in _MENTIONED.findall(rest) if other in choices.labels]
    return {label, *("".join(other) for other in others)}


def _labels_with_text(text: str, choices: _Choices) -> set[str]:
    """Return the labels of the choices that have this text.

    Case counts only where it tells choices apart, as with `Aa` and `aa`.
    """
    wanted = _comparable(text)
    found = [index for index, choice in enumerate(choices.texts) if choice == wanted]
    if len(found) > 1:
        spellings = {index: plain_text(str(choices.written[index])) for index in found}
        if len(set(spellings.values())) > 1:
            found = [index for index in found if spellings[index] == plain_text(text)]
    return {choices.labels[index] for index in found}


def _comparable(text: str) -> str:
    # A fast path for the common case, since every row is checked at start-up.
    is_plain = text.replace(" ", "").isalpha()
    return " ".join(text.casefold().split()) if is_plain else vote_key(plain_text(text).casefold())


class _Patterns(NamedTuple):
    """Regular expressions that find one set of choice labels in a text."""

    opening: re.Pattern[str]  # a label at the start of a text
    listed: re.Pattern[str]  # a further label that is offered after the first
    only_labels: re.Pattern[str]


@lru_cache(maxsize=64)
def _patterns(labels: tuple[str, ...]) -> _Patterns:
    any_label = "|".join(map(re.escape, labels))
    in_lower_case = "|".join(re.escape(label.lower()) for label in labels if label.isascii()) or any_label
    # "A" and "I" are words too, and a label such as "2" may begin a number.
    label = rf"(?![AI] (?!(?:{_AFTER_A_LABEL})\b)[a-z])(?:{any_label})(?![\w'^#♯♭]|[.,/]\d| ?[=<>+\\]|-\w)"
    option = r"(?i:(?:option|choice|letter) )?"
    return _Patterns(
        re.compile(
            rf"{_PREAMBLE}(?i:(?:either|both|clearly|probably|likely) )?{option}[(\[*]*"
            rf"(?:(?P<label>{label})|(?P<lower>{any_label}|{in_lower_case})(?=[)\]]|\.(?!\w)|,| or |$))[)\]*]*"
        ),
        re.compile(
            rf"(?:^(?:[\s,;/&]|(?:and|also|plus|as well as)\b)+{option}\(?({label})(?! is\b)"
            rf"|(?i:\b{HEDGE}) {option}\(?({label})|(?<!\w)(?<!\w\()({any_label})\)|[,;] ({any_label})[.:] )"
        ),
        re.compile(rf"(?i)(?:(?:{any_label}|or|and)\b|\W)++"),
    )
