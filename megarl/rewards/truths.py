"""Reading the accepted answers out of a ground truth, in the shapes in which data sets store them."""

import json
import re
from collections.abc import Mapping
from typing import Any

from megarl.errors import InputError
from megarl.rewards.marks import final_part

_QUOTED = re.compile(r"\"(?:[^\"\\]|\\.)*+\"|'(?:[^'\\]|\\.)*+'")
_LIST_OF_QUOTED = re.compile(rf"\[\s*+(?:(?:{_QUOTED.pattern}),?\s*+)++\]")


def accepted_answers(ground_truth: Any) -> list[str]:
    """Return the accepted answers of a ground truth, as text.

    The ground truth may be one answer, a list of them, `{"target": ...}` or SQuAD's `{"text": ...}`. A worked solution
    gives its final answer.
    """
    if isinstance(ground_truth, int):
        return [str(ground_truth)]
    if isinstance(ground_truth, str):
        if not ground_truth.startswith(("[", "{")):
            return [final_part(after_reasoning(ground_truth))]
        ground_truth = _decoded(ground_truth.strip())
    if isinstance(ground_truth, Mapping):
        ground_truth = ground_truth["text"] if is_squad(ground_truth) else ground_truth.get("target", ground_truth)
    truths = ground_truth if isinstance(ground_truth, list | tuple) else [ground_truth]
    # A float is printed without the noise of its last digits: 0.1 + 0.2 is 0.3.
    texts = [f"{one:.15g}" if isinstance(one, float) and one % 1 else str(one) for one in truths if one is not None]
    if not texts:
        raise InputError("the ground truth is a list with no answer in it")
    return [final_part(after_reasoning(text)) for text in texts]


def check_truth(ground_truth: Any) -> None:
    """Raise InputError if a ground truth holds no answer.

    This is faster than `accepted_answers`, which matters because every row is checked at start-up.
    """
    if not isinstance(ground_truth, str) or "</think>" in ground_truth or "answer_start" in ground_truth:
        accepted_answers(ground_truth)


def after_reasoning(truth: str) -> str:
    """Return what follows a ground truth's opening `<think>` block, or all of it if it opens with none."""
    if "</think>" not in truth or not truth.lstrip().startswith("<think>"):
        return truth
    answer = truth.partition("</think>")[2].strip()
    if not answer:
        raise InputError("the ground truth has no answer after its `</think>`")
    return answer


def is_squad(ground_truth: Mapping[str, Any]) -> bool:
    return "text" in ground_truth and "answer_start" in ground_truth


def _decoded(text: str) -> Any:
    """Decode a list of quoted strings or a SQuAD record from a CSV cell. Other text, such as `[1, 2]`, is unchanged."""
    is_list = _LIST_OF_QUOTED.fullmatch(text) is not None
    if not is_list and "answer_start" not in text:
        return text
    try:
        decoded = json.loads(text)
    except ValueError:  # not JSON, so read it as Python or NumPy prints a list
        return [re.sub(r"\\([\\'\"])", r"\1", item[1:-1]) for item in _QUOTED.findall(text)] if is_list else text
    return decoded if is_list or (isinstance(decoded, dict) and is_squad(decoded)) else text
