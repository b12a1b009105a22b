"""Scorers for answers that are not plain numbers: expressions, choices and short texts."""

import logging
import re
import string
from collections.abc import Mapping
from typing import Any

from megarl.errors import InputError
from megarl.rewards.numbers import last_boxed

_MATH_TIMEOUT_S = 5
_ANSWER_LINE = re.compile(r"(?i)\banswer\W{0,3}:[\s*]*(?:\$\$\s*|\\\[\s*)?([^\n]+)")
_PROSE = re.compile(r"(?<![\\\w{])[A-Za-z]{2,} +[A-Za-z]{2,}\b")
_LETTERS = "ABCDEFGHIJ"
# "A" and "I" are words too.
_CHOICE = r"(?i:\s+is)?[\s:*$]*(?i:option\s+)?[(\[]?([B-HJ]|[AI](?! (?!because|since|as\b)[a-z]))(?![\w'])"
_STATED_CHOICES = [re.compile(word + _CHOICE) for word in ("(?i:answer)", "(?i:option|choice)")]
_LONE_CHOICE = re.compile(r"[\s*$(\[]*(?:\\text(?:bf)?\{)?\(?([A-Ja-j])(?:[.):\]}*$](?![a-z]).*|\s*)", re.DOTALL)
_PUNCTUATION = re.compile(rf"(?![-./]\d)[{re.escape(string.punctuation)}]")  # a number keeps its sign and point


def math(solution: str, ground_truth: Any) -> dict[str, Any]:
    """The last boxed expression, else the last `Answer:` line, else the last expression, is equal by math-verify."""
    boxed = last_boxed(solution)
    marked = boxed or next(reversed(_ANSWER_LINE.findall(solution)), "").strip().removesuffix("\\]").strip("*. ")
    if not solution.strip():
        return {"score": 0.0, "format": 0.0}

    from math_verify import parse, verify

    logging.getLogger("math_verify").setLevel(logging.CRITICAL)  # it would print the model's text

    def expression(text: str) -> list[Any]:
        bare = text.strip().removesuffix(".").replace("\\$", "").replace("$", "")
        found: list[Any] = parse(f"\\boxed{{{bare}}}", parsing_timeout=_MATH_TIMEOUT_S)
        return found

    truths = ground_truth if isinstance(ground_truth, list) else [ground_truth]
    expected = [own for truth in truths for own in expression(last_boxed(str(truth)) or str(truth))]
    is_expression = boxed or (marked and not _PROSE.search(marked))
    answer = expression(marked) if is_expression else parse(marked or solution, parsing_timeout=_MATH_TIMEOUT_S)
    right = verify(expected, answer, timeout_seconds=_MATH_TIMEOUT_S)
    return {"score": float(right), "pred": str(answer[-1]) if answer else None, "format": float(bool(marked))}


def multiple_choice(solution: str, ground_truth: Any) -> dict[str, Any]:
    """The ground truth is a letter from A to J, or its number counted from 0."""
    truth = str(ground_truth).strip("() .").upper()
    truth = _LETTERS[int(truth)] if truth in set(string.digits) else truth
    if truth not in set(_LETTERS):
        raise InputError(f"the ground truth {ground_truth!r} is not a letter from A to J, or a number from 0 to 9")
    boxed, stated = last_boxed(solution), next(filter(None, (own.findall(solution) for own in _STATED_CHOICES)), None)
    lone = _LONE_CHOICE.fullmatch(boxed or solution)
    answer = stated[-1] if stated and not boxed else lone[1].upper() if lone else None
    return {"score": float(answer == truth), "pred": answer, "format": float(answer is not None)}


def exact_match(solution: str, ground_truth: Any) -> dict[str, Any]:
    """The text in the last `<answer>`, else the boxed text, else the reply, is one of the accepted answers."""
    accepted = ground_truth.get("target") if isinstance(ground_truth, Mapping) else ground_truth
    if accepted is None or accepted == []:
        raise InputError("the ground truth must be an answer, a list of them, or have such a `target`")
    head, closed, _ = solution.rpartition("</answer>")
    marked = head.rpartition("<answer>")[2] if closed and "<answer>" in head else last_boxed(solution)
    answer = _bare_words(solution if marked is None else marked)
    right = answer in map(_bare_words, accepted if isinstance(accepted, list) else [accepted])
    return {"score": float(right and bool(answer)), "pred": answer or None, "format": float(marked is not None)}


def _bare_words(value: Any) -> str:
    """Without case, punctuation or articles, as question answering is usually scored, unless nothing would be left."""
    text = str(value).casefold().strip()
    return " ".join(word for word in _PUNCTUATION.sub("", text).split() if word not in ("a", "an", "the")) or text
