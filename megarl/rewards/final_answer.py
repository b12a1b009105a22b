"""Extracting a response's final answer: the value that it marks last, or else the value that it ends with."""

import itertools
import re
from typing import NamedTuple

from megarl.rewards.expressions import (
    IS_VALUE,
    UNITS,
    expressions_in,
    has_words,
    is_bound,
    list_items,
    normalised_latex,
    opens_with_words,
    values_in,
)
from megarl.rewards.marks import AnswerMark, by_precedence, is_called_final, listed_with, marks_in
from megarl.rewards.numbers import MAX_DIGITS, NUMBER_IN_TEXT, exact_value, with_plain_digits
from megarl.rewards.texts import HEDGE, first_sentence, without_reason

_OR = re.compile(rf"(?i)\(?\"?\b{HEDGE}\"?")
_AND = re.compile(r"\"?\b(?:and|to)\b\"?(?= *(?:[-\d\\(]|[a-z] ?=))")
# "18 eggs (9 x 2)" and "18 (in 3 days)" end in an aside. "2 (x + 1)" and "\cup (3, 4)" do not.
_ASIDE = re.compile(
    r"(?:(?<=[\d%}])|(?<=[\d}])(?: [a-z]+)+) \("
    r"(?=(?:[\d.\s+*/=%-]|\bx \d|\\times|\\cdot)+\)|[^()]*(?<![\\a-z])[a-z]{2})"
    r"|(?<=\d) - (?=[A-Za-z]{3})"
)
_METRES_OR_GRAMS = re.compile(r"(?<=\d)([mg])\b(?! ?[-+^=])")  # outside a box, the m of 5m is no variable
_BOLD = re.compile(r"\*\*([^*]*\d[^*]*)\*\*")
_CALCULATION = re.compile(r"\d[^=,]*=")
_CONCLUSION = re.compile(r"(?i)[,;] (?:and )?(?:so|therefore|thus|hence|giving|making|leaving)\b")
_MEASURE = (
    rf"{UNITS}|h|m|s|(?:year|month|week|day|hour|minute|second|dollar|euro|cent|pound|ounce|yard|mile|met(?:er|re))s?"
    r"|feet|foot|inch|inches"
)
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
# One quantity in two numbers, as in "2 hours 30 minutes" and "12 March 1990". Neither number alone is its value.
_TWO_PART_QUANTITY = re.compile(
    rf"(?i)(?<!\d)(\d+)(?: ?(?:{_MEASURE})\.?,? (?=\d+ ?(?:{_MEASURE}|in)\b)"
    rf"|(?:st|nd|rd|th)? (?:of )?{_MONTH}\.?,? (?=\d{{4}}))(\d+)"
)
# What stands between a result and its circumstances, as in "18 dollars for 9 eggs".
_BEFORE_A_CIRCUMSTANCE = re.compile(
    r"(?i)[,;:(]|\b(?:for|in|per|a|each|every|of|to|from|at|on|by|with|over|after|before|during|across|among|than"
    r"|if|when|while|and|but|so|that|using|including)\b"
)

_NUMBERED_ITEM = re.compile(r"(?m)^[ *]*\d{1,2}[.)][*]* +(?=\S)")
_HEADING = re.compile(r"(?im)^ {0,3}#{1,6} +(?=[*\d.): ]*[a-z]).*|\b(?:step|part|case) \d+\b")
# What shows a number to be only a part of an expression.
_BEFORE_A_PART = re.compile(
    r"(?:[\^_√/][{(]?|sqrt[ ({]?|\\[a-z]*frac\{?|\}\{|\\(?:log|ln|sin|cos|tan|pm)[ ({]?|\bnot )$"
)
_AFTER_A_PART = re.compile(r" ?(?:\^(?!\{?\\circ)|[²³π√]|\\(?:pi|sqrt)|[xyi]\b(?! ?\d))")
_BETWEEN_GUESSES = re.compile(rf"(?i)[$*%]*(?: [a-z]+)?[\s,.(]*(?:{HEDGE}[\s,]*)+[$*]*")
_BETWEEN_ITEMS = re.compile(r"[$*]*(?:[,;] ?|,? and | |\n\n?)[$*]*")
# A range up to its upper end, with # in the place of its lower end.
_RANGE = re.compile(r"(?i)(?:\bbetween \$?#\S?(?: [a-z]+)? and |(?<!from )(?<!from \$)#%? to |#-)\$?$")


class FinalAnswer(NamedTuple):
    """The answer that was extracted from a response."""

    values: list[str]  # as LaTeX. There are several if the reply lists several, and none if it gives only words
    text: str = ""  # the marked text, or the whole response if nothing is marked
    is_marked: bool = False  # whether it has a stronger mark than the phrase "the answer is"
    is_hedged: bool = False  # its values are joined by "or"


def final_answer(reply: str, *, any_expression: bool) -> FinalAnswer:
    """Extract a response's answer: the last marked one, or else its last number.

    With `any_expression`, an unmarked answer may also be the response's last expression.
    """
    return _marked_answer(reply) or _unmarked_answer(reply, any_expression)


def last_number(reply: str) -> str | None:
    """Return the response's marked or last number. Return None if there is none, or if it hedges as in "4 or 5"."""
    answer = final_answer(reply, any_expression=False)
    is_several = len(answer.values) > 1 and (answer.is_hedged or answer.text != reply)
    return answer.values[-1] if answer.values and not is_several else None


def _marked_answer(reply: str) -> FinalAnswer | None:
    """Return the answer of the first mark, by precedence, that gives a value directly.

    Failing that, use a mark that is followed by a sentence which states the answer. Returns None if there is neither.
    """
    marks = marks_in(reply)
    in_a_sentence = None
    for index in by_precedence(reply, marks):
        mark = marks[index]
        values, is_direct = _read_mark(mark)
        if not is_direct and (in_a_sentence or not _states_final_answer(reply, mark, values)):
            continue
        texts = listed_with(reply, marks, index)
        if len(texts) > 1:
            values = [value for text in texts for value in _read_mark(mark._replace(text=text))[0]]
        is_hedged = len(values) > 1 and _OR.search(reply, marks[max(index - 1, 0)].start, mark.end + 20) is not None
        answer = FinalAnswer(list(dict.fromkeys(values)), ", ".join(texts), mark.kind != "phrase", is_hedged)
        if is_direct:
            return answer
        in_a_sentence = answer
    return in_a_sentence


def _unmarked_answer(reply: str, any_expression: bool) -> FinalAnswer:
    if exact_value(reply) is not None:
        return FinalAnswer([reply], reply)
    working = _without_markdown_numbers(with_plain_digits(reply))
    values = _last_numbers(working)
    if any_expression and len(values) < 2:
        values = _last_expressions(working) or values
    return FinalAnswer(values, reply, is_hedged=len(values) > 1 and _OR.search(working[-100:]) is not None)


def _read_mark(mark: AnswerMark) -> tuple[list[str], bool]:
    """Return a mark's values, and whether it gives them directly, not somewhere in a sentence or a calculation."""
    if mark.kind == "box":
        return values_in(mark.text), True
    if exact_value(mark.text) is not None:
        return [mark.text], True
    if mark.kind == "tag":
        return _read_sentence(mark.text[-MAX_DIGITS:])[0], True
    return _read_sentence(first_sentence(mark.text).rstrip("!"))


def _read_sentence(sentence: str) -> tuple[list[str], bool]:
    """Return the values of a sentence's clauses, which "or" or "and" join, and whether the first is a bare value."""
    text = normalised_latex(_METRES_OR_GRAMS.sub(r" \1", sentence))
    if is_bound(without_reason(text)):
        return [], False
    *working, conclusion = _CONCLUSION.split(without_reason(text))
    is_worked_out = len(expressions_in(" ".join(working))) > 1 and bool(expressions_in(conclusion))
    guesses = _OR.split(conclusion if is_worked_out else text)
    statements = [_ASIDE.split(without_reason(guess))[0] for guess in guesses]
    clauses = [clause for statement in statements for clause in _AND.split(statement)]
    values = [value for clause in clauses for value in _read_clause(clause, _BOLD.findall(sentence))]
    return values, not is_worked_out and len(expressions_in(clauses[0])) == 1 and _opens_with_result(clauses[0])


def _read_clause(clause: str, bold: list[str]) -> list[str]:
    """Return the value that a clause states: the one in bold, the one that it opens with, or else its last."""
    found = expressions_in(clause)
    if len(found) < 2:
        return list_items(found[0]) if found else []
    if len(bold) == 1:
        return values_in(bold[0])
    gap = next((gap for gap in re.split(r"\d+", clause)[1:-1] if has_words(gap)), None)
    is_first = _opens_with_result(clause) and (gap is None or _BEFORE_A_CIRCUMSTANCE.search(gap) is not None)
    result = found[0] if is_first else found[-1]
    quantity = _TWO_PART_QUANTITY.search(" ".join(clause.replace('"', " ").split()))
    return list(quantity.groups()) if quantity and result in quantity.groups() else list_items(result)


def _opens_with_result(clause: str) -> bool:
    """Return whether a clause opens with its result: "18 dollars for 9 eggs" does, and "She makes 18" does not.

    Nor does a calculation such as "9 eggs * 2 = 18".
    """
    return not opens_with_words(clause) and _CALCULATION.search(clause) is None


def _states_final_answer(reply: str, mark: AnswerMark, values: list[str]) -> bool:
    """Return whether the sentence after a mark states the final answer. "Answer: First we add..." does not."""
    after = mark.text[len(first_sentence(mark.text)) :] + reply[mark.end :]
    if values:
        return is_called_final(reply, mark) or mark.kind == "phrase" or re.search(r"\d", after) is None
    return (mark.kind != "phrase" or is_bound(mark.text)) and re.search(r"\d", after) is None


def _without_markdown_numbers(reply: str) -> str:
    """Return the response without its headings, and without the numbers of its steps and lists."""
    items = _NUMBERED_ITEM.findall(reply)
    if len(items) > 1 or (items and items[0].strip(" *.)") == "1"):
        reply = _NUMBERED_ITEM.sub("", reply)
    return _HEADING.sub("", reply)


def _last_numbers(text: str) -> list[str]:
    """Return the text's last number, with any that are listed just before it.

    The list is empty if that number is only a part of an expression, as in `x^2`.
    """
    numbers = list(NUMBER_IN_TEXT.finditer(text))[-3:]
    if not numbers:
        return []
    last = numbers[-1]
    before = text[max(last.start() - 30, 0) : last.start()]
    if re.search(r"(?:[ckm]m|\bm|\bft|\bin|units?)\}?\^\{?$", before) and len(numbers) > 1:  # a unit such as cm^2
        last = numbers[-2]
        numbers, before = numbers[:-1], text[max(last.start() - 30, 0) : last.start()]
    if _BEFORE_A_PART.search(before) or _AFTER_A_PART.match(text, last.end()):
        return []
    values = [number[0] for number in numbers]
    if text.startswith("%", last.end()):
        values[-1] += "%"
    gaps = [text[left.end() : right.start()] for left, right in itertools.pairwise(numbers)]
    if gaps and _RANGE.search(f"{text[: numbers[-2].start()][-20:]}#{gaps[-1][:60]}"):
        return values[-2:]
    if gaps and _BETWEEN_GUESSES.fullmatch(gaps[-1][:60]) and not text.startswith((" =", "="), last.end()):
        return values[-2:]
    # Two numbers side by side are a list only if they are the whole reply: "On day 3, 12 remain" is not one.
    is_list = len(gaps) == 2 or not (text[: numbers[0].start()] + text[last.end() :]).strip(" \n.$*")
    return values if is_list and all(map(_BETWEEN_ITEMS.fullmatch, gaps)) else values[-1:]


def _last_expressions(text: str) -> list[str]:
    """Return the text's last expression, with any that "or" joins to it.

    The list is empty if the expression has only numbers, which `_last_numbers` reads.
    """
    line = next((line for line in reversed(text.split("\n")) if IS_VALUE.search(line)), "")
    guesses = [expressions_in(guess) for guess in _OR.split(normalised_latex(line[-MAX_DIGITS:]))]
    if not guesses[-1] or re.fullmatch(r"[-\d.,; %]+", guesses[-1][-1]):
        return []
    is_hedged = len(guesses) > 1 and len(guesses[-1]) == 1
    return [*(guesses[-2][-1:] if is_hedged else []), *list_items(guesses[-1][-1])]
