"""The table of built-in scorers by `data_source`. Each returns the score, the answer that it found, and metrics."""

from collections.abc import Callable
from contextvars import ContextVar
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any

from megarl.config.agent import SandboxConfig
from megarl.data.generated.reasoning_gym import SOURCE_PREFIX
from megarl.errors import InputError
from megarl.rewards import answers, code
from megarl.rewards.answers import sums as sums  # the benchmarks import it from here
from megarl.rewards.choices import has_choices, multiple_choice
from megarl.rewards.reasoning_gym import reasoning_gym

Scorer = Callable[[str, Any], dict[str, Any]]
SANDBOX = ContextVar("sandbox", default=SandboxConfig())  # noqa: B039  (frozen). A scoring process sets the recipe's

_MATH = """
    math math_dapo math_dapo_reasoning aime* numina_* lighteval/MATH DigitalLearningGmbH/MATH-lighteval
    HuggingFaceH4/MATH-500 hiyouga/geometry3k
"""
# A name that ends in `*` matches every data source with that prefix.
SCORERS: dict[str, Scorer] = {
    "openai/gsm8k": answers.gsm8k,
    "gsm8k": answers.gsm8k,
    "sums": sums,
    "default": answers.plain_answer,
    **dict.fromkeys(_MATH.split(), answers.math),
    **dict.fromkeys(("multiple_choice", "cais/mmlu", "TIGER-Lab/MMLU-Pro", "Idavidrein/gpqa"), multiple_choice),
    **dict.fromkeys(("exact_match", "searchR1_*"), answers.exact_match),
}


def evaluate(*, data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> dict[str, Any]:
    """Run the built-in scorer for `data_source`, and return its dict: `score`, and usually `pred` and `format`."""
    if data_source.startswith(SOURCE_PREFIX):
        return reasoning_gym(data_source, solution_str, ground_truth, extra_info)
    runs_code = data_source in code.SOURCES
    scorer = partial(code.unit_tests, sandbox=SANDBOX.get()) if runs_code else _scorer_for(data_source)
    if ground_truth is None or not str(ground_truth).strip():
        raise InputError("there is no `reward_model.ground_truth` or `answer` to score against")
    if scorer in (multiple_choice, answers.plain_answer) and has_choices(extra_info):
        return multiple_choice(solution_str, ground_truth, extra_info)
    return scorer(solution_str, ground_truth)


def score(*, data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> float:
    """Return the built-in reward for a response: 1.0 if it is right, else 0.0 or reasoning-gym's partial credit.

    The signature is that of verl's `compute_score`, so a user's reward function can call this one.
    """
    result = evaluate(
        data_source=data_source, solution_str=solution_str, ground_truth=ground_truth, extra_info=extra_info
    )
    return float(result["score"])


@cache
def _scorer_for(data_source: str) -> Scorer:
    for pattern, scorer in SCORERS.items():
        if fnmatchcase(data_source, pattern):
            return scorer
    raise InputError(
        f"no scorer is built in for data_source {data_source!r}; use one of {', '.join([*SCORERS, *code.SOURCES])}, "
        "or set reward.function"
    )
