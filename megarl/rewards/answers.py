"""The built-in scorers that compare a response's answer with the ground truth, by value or as text.

Each returns a dict with `score` (0 or 1) and `pred` (the answer that it found). Most add `format`, which is 1 if the
response marked its answer, as with a box or `####`.
"""

import re
import string
from collections.abc import Callable, Mapping
from typing import Any

from megarl.errors import InputError
from megarl.rewards.choices import multiple_choice
from megarl.rewards.expressions import UNITS, has_words, opens_with_words, values_in
from megarl.rewards.final_answer import FinalAnswer, final_answer, last_number
from megarl.rewards.marks import by_precedence, listed_with, marks_in
from megarl.rewards.numbers import exact_value
from megarl.rewards.texts import first_sentence, plain_text, without_reason
from megarl.rewards.truths import accepted_answers, check_truth, is_squad
from megarl.rewards.values import same_value, value_key

_MOST_VALUES = 50  # a longer list is compared as text
_PUNCTUATION = re.compile(rf"(?![-./]\d)[{re.escape(string.punctuation)}]")  # a number keeps its sign and point
# Digits with dashes, slashes or colons alone are not enough: they may be a date, a time or an identifier.
_FORMULA = re.compile(r"[\\^=<>√π²³°€£]|^[-(\[{]|\d ?[+*]|\b\d*[a-z] ?[-+*/] ?\w|^\d+[a-z]$|\d, ?-?\d|sqrt")
_JOINER = re.compile(r"\\text\{ ?(?:or|and) ?\}| or | and ")
_CORRECTED_TAG = re.compile(r"<answer>[^<]*</answer> *(?=<answer>)")  # Search-R1 scores the last tag alone
_YES_OR_NO = {"yes": True, "true": True, "no": False, "false": False}
_UNIT = re.compile(rf"(?<=\d) ?({UNITS}|[mgshL]|(?i:[ap]\.?m))$")
_SAME_UNITS = {"hrs": "h", "hr": "h", "sec": "s", "lbs": "lb"}
_BARE_LIST = re.compile(r"(?!-0,)-?\d+(?:,(?!0\d)\d+)+")  # such as 1,2. No list has -0 or 05 in it
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?:,\d{3})+")


def sums(solution: str, ground_truth: Any) -> dict[str, Any]:
    """Score the quick start's sums: 1 if the marked number, or else the last number, equals the ground truth."""
    truths = _numbers(ground_truth)
    number = last_number(solution) if solution else None
    result = _by_value(FinalAnswer([] if number is None else [number]), truths)
    return {"score": result["score"], "pred": result["pred"]}


def gsm8k(solution: str, ground_truth: Any) -> dict[str, Any]:
    """Score GSM8K: 1 if the marked answer, or else the last number, equals the ground truth, which is a number.

    `format` says whether the answer was marked, so that learning the format does not pass for learning arithmetic.
    """
    truths = _numbers(ground_truth)
    return _by_value(final_answer(solution, any_expression=False), truths) if solution else _no_answer()


def math(solution: str, ground_truth: Any) -> dict[str, Any]:
    """Score a maths problem: 1 if the marked answer, or else the last expression, equals the ground truth."""
    if not solution:
        check_truth(ground_truth)
        return _no_answer()
    truths = accepted_answers(ground_truth)
    # A truth in words, such as \text{July 4}.
    if all(not values_in(truth) or opens_with_words(truth) for truth in truths):
        return _by_text(solution, truths, lambda text: _normalised(text).strip("()"))
    truths = [reading for truth in truths for reading in _with_commas_as_in_latex(truth)]
    return _by_value(final_answer(solution, any_expression=True), truths, in_any_order=True)


def plain_answer(solution: str, ground_truth: Any) -> dict[str, Any]:
    """Score a row that has no `data_source`: compare a number or a formula by value, and any other answer as text."""
    if not solution:
        check_truth(ground_truth)
        return _no_answer()
    truths = accepted_answers(ground_truth)
    if all(map(_is_number, truths)):
        result = _by_value(final_answer(solution, any_expression=False), truths)
    else:
        result = _by_text(solution, truths, _normalised)
        for truth in truths:
            if not result["score"]:
                result = _by_kind_of_truth(solution, truth) or result
                if result["score"]:  # so that all right answers count as one in a majority vote
                    result["pred"] = _normalised(truth)
    if not result["score"] and str(ground_truth).startswith("["):
        as_a_whole = _by_text(solution, [str(ground_truth)], _normalised)  # the list may itself be the answer
        return as_a_whole if as_a_whole["score"] else result
    return result


def exact_match(solution: str, ground_truth: Any) -> dict[str, Any]:
    """Score question answering: 1 if the marked text, or else the whole response, is one of the accepted answers."""
    if isinstance(ground_truth, Mapping) and ground_truth.get("target") is None and not is_squad(ground_truth):
        raise InputError("the ground truth must be an answer, a list of them, or have such a `target`")
    if not solution:
        check_truth(ground_truth)
        return _no_answer()
    return _by_text(_CORRECTED_TAG.sub("", solution), accepted_answers(ground_truth), _bare_words)


def _no_answer() -> dict[str, Any]:
    return {"score": 0.0, "pred": None, "format": 0.0}


def _with_commas_as_in_latex(truth: str) -> list[str]:
    """Return the ways to read a LaTeX truth, in which a comma is never a decimal mark.

    `1,2` is a list, and `100,200` is either one number or a list.
    """
    if not _BARE_LIST.fullmatch(truth):
        return [truth]
    as_list = truth.replace(",", ", ")
    return [truth, as_list] if _THOUSANDS.fullmatch(truth) else [as_list]


def _numbers(ground_truth: Any) -> list[str]:
    truths = accepted_answers(ground_truth)
    if not all(map(_is_number, truths)):
        raise InputError(f"the ground truth {ground_truth!r} is not a number")
    return truths


def _is_number(truth: str) -> bool:
    return exact_value(truth.removesuffix("%")) is not None


def _by_kind_of_truth(solution: str, truth: str) -> dict[str, Any] | None:
    """Score against a truth that is yes or no, a choice's letter, a quantity with a unit, or a formula.

    Returns None if the truth is any other text, or if the response gives no answer of that kind.
    """
    if truth.casefold() in _YES_OR_NO:
        return _yes_or_no(solution, truth.casefold())
    if re.fullmatch("[A-J]", truth):
        result = multiple_choice(solution, truth)
        return result | {"pred": result["pred"].lower()} if result["pred"] else None
    is_measure = _unit_of_measure(truth) is not None and ":" not in truth
    if not (is_measure or _is_number(truth) or (_FORMULA.search(truth) and not has_words(_JOINER.sub(",", truth)))):
        return None
    answer = final_answer(solution, any_expression=not _is_number(truth))
    return _by_value(answer, [truth]) if answer.values else None


def _unit_of_measure(truth: str) -> str | None:
    """Return the unit of a truth such as `5 kg` or `4:30 p.m.`, or None, as for `2g + 2m`, which has variables."""
    number = _UNIT.sub("", plain_text(truth))
    return _last_unit(truth) if _is_number(number.replace(":", "")) else None


def _last_unit(text: str) -> str | None:
    found = _UNIT.search(plain_text(text))
    if found is None:
        return None
    unit = found[1].replace(".", "").lower()
    return _SAME_UNITS.get(unit, unit)


def _has_another_unit(answer: FinalAnswer, truth: str) -> bool:
    unit = None if _is_number(truth) else _unit_of_measure(truth)
    return unit is not None and _last_unit(answer.text) not in (None, unit)


def _yes_or_no(solution: str, truth: str) -> dict[str, Any] | None:
    """Return a full score if the response opens with the right one of yes and no, and otherwise None.

    "Yes, it is." matches BoolQ's `True`. A response that offers both words matches neither.
    """
    marks = marks_in(solution)
    text = " or ".join(listed_with(solution, marks, by_precedence(solution, marks)[0])) if marks else solution
    opening = re.match(r"(yes|no|true|false)(?:[.,!:;]|$)", text := _normalised(text))
    offered = re.findall(r"\b(yes|no|true|false)(?=[.,!:;?]|$| or\b)", text)
    if opening is None or {_YES_OR_NO[word] for word in offered} != {_YES_OR_NO[truth]}:
        return None
    return {"score": 1.0, "pred": truth, "format": float(any(mark.kind != "phrase" for mark in marks))}


def _by_value(answer: FinalAnswer, truths: list[str], in_any_order: bool = False) -> dict[str, Any]:
    """Score an extracted answer by comparing its values with each accepted truth."""
    if not answer.text and not answer.values:
        return _no_answer()
    comparable = [truth for truth in truths if not _has_another_unit(answer, truth)]
    matched = next((truth for truth in comparable if _matches_truth(answer, truth, in_any_order)), None)
    # A right answer's `pred` is the truth's, so that right answers agree in a majority vote: math-verify knows more
    # ways to be equal than `value_key` can express.
    values = answer.values if matched is None else values_in(matched)
    if values and comparable:
        keys = list(dict.fromkeys(map(value_key, values[:_MOST_VALUES])))
        is_guess = matched is None and answer.is_hedged
        pred = (" or " if is_guess else ", ").join(sorted(keys) if in_any_order or is_guess else keys)
    else:
        pred = _normalised(answer.text) if answer.is_marked else ""
    return {"score": float(matched is not None), "pred": pred or None, "format": float(answer.is_marked)}


def _matches_truth(answer: FinalAnswer, truth: str, in_any_order: bool) -> bool:
    """Return whether every value in the answer equals the truth, or the truth is a list and the answer is that list."""
    given, expected = answer.values, values_in(truth)
    if not given or not expected or len(given) > _MOST_VALUES:
        return _normalised(answer.text).strip("()") == _normalised(truth).strip("()") != ""
    # Several spellings of one value, as in "0.6 or 60%", are one answer.
    if len(expected) == 1 and same_value(given[-1], expected[0]) and all(same_value(given[-1], one) for one in given):
        return True
    if _BARE_LIST.fullmatch(truth) and not _THOUSANDS.fullmatch(truth):
        expected = truth.split(",")  # read `2,3` as the list 2 and 3, not as the decimal 2.3
    is_collection = re.search(r",|\\pm|\\cup|\\mp", expected[0]) and exact_value(expected[0]) is None
    if (len(expected) > 1 or is_collection) and len(given) == 1 and _BARE_LIST.fullmatch(given[0]):
        given = given[0].split(",")
    if len(expected) == 1:  # several values are right only as the members of a set or a tuple, or for `\pm 2`
        is_guess = answer.is_hedged and expected[0].startswith(("(", "[")) and "\\cup" not in expected[0]
        return bool(is_collection) and len(given) > 1 and not is_guess and same_value(", ".join(given), expected[0])
    if in_any_order or " or " in truth or "=" in truth:
        return same_value(", ".join(given), ", ".join(expected))
    if len(given) == 1 and given[0].startswith(("(", "[", "\\{")):
        given = values_in(given[0].strip("([\\{}])"))
    return not answer.is_hedged and len(given) == len(expected) and all(map(same_value, given, expected))


def _by_text(reply: str, truths: list[str], normalise: Callable[[str], str]) -> dict[str, Any]:
    """Score by comparing text: the marked answer, with or without the reason that follows it, or the whole response."""
    marks = marks_in(reply)
    # "The answer is" is as often followed by a remark as by an answer, so every other mark comes first.
    firm = [index for index in by_precedence(reply, marks) if marks[index].kind != "phrase"]
    readings = [normalise(reply)]
    if marks:
        index = firm[0] if firm else len(marks) - 1
        listed = list({normalise(text): text for text in listed_with(reply, marks, index)}.values())
        readings.append(normalise(" or ".join(listed)))
        if len(listed) == 1 and marks[index].kind not in ("box", "tag"):
            sentence = first_sentence(listed[0])
            readings.append(normalise(sentence))
            if not re.search(r"\bor\b", sentence):
                readings.append(normalise(without_reason(sentence).rstrip("!")))
    accepted = set(map(normalise, truths)) - {""}
    matched = next((reading for reading in readings if reading in accepted), None)
    return {"score": float(matched is not None), "pred": matched or readings[-1] or None, "format": float(bool(firm))}


def _normalised(text: str) -> str:
    return (plain_text(text) or text.strip()).casefold()


def _bare_words(text: str) -> str:
    """Remove case, punctuation and articles, as question answering metrics do, unless nothing would be left."""
    text = _normalised(text)
    return " ".join(word for word in _PUNCTUATION.sub("", text).split() if word not in ("a", "an", "the")) or text
