"""The built-in scorers, by `data_source`. Each returns the score, the answer that it found, and numbers to log."""

from collections.abc import Callable
from contextvars import ContextVar
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any

from megarl.config.agent import SandboxConfig
from megarl.errors import InputError
from megarl.rewards import answers, code
from megarl.rewards.numbers import as_number, last_boxed, numbers_in

Scorer = Callable[[str, Any], dict[str, Any]]
SANDBOX = ContextVar("sandbox", default=SandboxConfig())  # noqa: B039  (frozen). A scoring process sets the recipe's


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
    if isinstance(ground_truth, str) and "####" not in ground_truth:  # it may be a worked solution
        ground_truth = last_boxed(ground_truth) or ground_truth
    if as_number(_final_part(ground_truth)) is not None:
        return gsm8k(solution, ground_truth)
    boxed = last_boxed(solution)
    answer = _normalised(_final_part(solution if boxed is None else boxed))
    return {"score": float(answer == _normalised(_final_part(ground_truth))), "pred": answer or None}


_MATH = """
    math math_dapo math_dapo_reasoning aime* numina_* lighteval/MATH DigitalLearningGmbH/MATH-lighteval
    HuggingFaceH4/MATH-500
"""
# A name that ends in `*` stands for all that begin so.
SCORERS: dict[str, Scorer] = {
    "openai/gsm8k": gsm8k,
    "gsm8k": gsm8k,
    "sums": sums,
    "default": plain_answer,
    **dict.fromkeys(_MATH.split(), answers.math),
    **dict.fromkeys(("multiple_choice", "cais/mmlu", "TIGER-Lab/MMLU-Pro", "Idavidrein/gpqa"), answers.multiple_choice),
    **dict.fromkeys(("exact_match", "searchR1_*"), answers.exact_match),
}


def evaluate(*, data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> dict[str, Any]:
    runs_code = data_source in code.SOURCES
    scorer = partial(code.unit_tests, sandbox=SANDBOX.get()) if runs_code else _scorer_for(data_source)
    if ground_truth is None or not str(ground_truth).strip():
        raise InputError("there is no `reward_model.ground_truth` or `answer` to score against")
    return scorer(solution_str, ground_truth)


def score(*, data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> float:
    """The built-in reward for an answer: 1.0 if it is right, else 0.0. It has the signature of a user's function."""
    return float(evaluate(data_source=data_source, solution_str=solution_str, ground_truth=ground_truth)["score"])


@cache
def _scorer_for(data_source: str) -> Scorer:
    for pattern, scorer in SCORERS.items():
        if fnmatchcase(data_source, pattern):
            return scorer
    raise InputError(
        f"no scorer is built in for data_source {data_source!r}; use one of {', '.join([*SCORERS, *code.SOURCES])}, "
        "or set reward.function"
    )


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
