"""The built-in scorers, by `data_source`. Each returns the score, the answer that it found, and numbers to log."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any

from megarl.errors import InputError
from megarl.rewards.numbers import as_number, last_boxed, numbers_in

Scorer = Callable[[str, Any], dict[str, Any]]


def sums(solution: str, ground_truth: Any) -> dict[str, Any]:
    """Right when the last number is the answer."""
    return _judge_number(numbers_in(solution)[-1:], ground_truth)


def gsm8k(solution: str, ground_truth: Any) -> dict[str, Any]:
    """The answer is the number after the last `####`, else the last boxed one, else the last one.

    `format` says whether it was marked, so that learning the format does not pass for learning arithmetic.
    """
    marked = numbers_in(solution.rpartition("####")[2])[:1] if "####" in solution else []
    marked = marked or numbers_in(last_boxed(solution) or "")[-1:]
    answer = marked or numbers_in(solution)[-1:]
    return _judge_number(answer, ground_truth) | {"format": float(bool(marked))}


def plain_answer(solution: str, ground_truth: Any) -> dict[str, Any]:
    """For rows with no `data_source`: a number as in GSM8K, and any other answer by its text."""
    if as_number(_final_part(ground_truth)) is not None:
        return gsm8k(solution, ground_truth)
    boxed = last_boxed(solution)
    answer = _normalised(_final_part(solution if boxed is None else boxed))
    return {"score": float(answer == _normalised(_final_part(ground_truth))), "pred": answer or None}


SCORERS: dict[str, Scorer] = {"openai/gsm8k": gsm8k, "gsm8k": gsm8k, "sums": sums, "default": plain_answer}


def evaluate(*, data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> dict[str, Any]:
    if data_source not in SCORERS:
        raise InputError(
            f"no scorer is built in for data_source {data_source!r}; use one of {', '.join(SCORERS)}, "
            "or set reward.function"
        )
    if ground_truth is None or not str(ground_truth).strip():
        raise InputError("there is no `reward_model.ground_truth` or `answer` to score against")
    return SCORERS[data_source](solution_str, ground_truth)


def score(*, data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> float:
    """The built-in reward for an answer: 1.0 if it is right, else 0.0. It has the signature of a user's function."""
    return float(evaluate(data_source=data_source, solution_str=solution_str, ground_truth=ground_truth)["score"])


def _judge_number(found: list[Decimal], ground_truth: Any) -> dict[str, Any]:
    """`found` holds the answer, or nothing."""
    return {"score": float(found == [_expected_number(ground_truth)]), "pred": str(float(found[0])) if found else None}


def _final_part(value: Any) -> Any:
    return value.rpartition("####")[2] if isinstance(value, str) else value


def _expected_number(ground_truth: Any) -> Decimal:
    number = as_number(_final_part(ground_truth))
    if number is None:
        raise InputError(f"the ground truth {ground_truth!r} is not a number")
    return number


def _normalised(answer: Any) -> str:
    return " ".join(str(answer).strip().removesuffix(".").casefold().split())
