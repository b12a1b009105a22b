"""Testing whether two numbers or expressions have the same value, with math-verify.

Plain numbers are compared exactly without it, because math-verify takes a second to import and rounds to six decimals.
"""

import cmath
import logging
import re
import threading
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any, TypeVar

from megarl.errors import InputError
from megarl.rewards.numbers import exact_value, number_key

# An expression past any of these limits equals only its own spelling.
MAX_CHARACTERS = 500
MAX_NESTING = 8
MAX_EXPONENT = 10_000  # also of the number of digits in a value, and of the argument of a factorial
MAX_POLYNOMIAL_EXPONENT = 100
TIMEOUT_S = 5

_CLOSE = 1e-4  # numbers that differ by more than this share are not roundings of each other
_GROWS_FAST = ("factorial", "factorial2", "gamma", "binomial", "exp")
# Notations that math-verify would read as arithmetic, or in part: a date, a time of day, and digits in another base.
_DATE = re.compile(r"\d{4}([-/])\d\d?\1\d\d?|\d\d?([-/])\d\d?\2\d{4}")
_TIME_OR_NUMERAL = re.compile(r"[0-2]?\d(?::[0-5]\d){1,2}|\d[\dA-F]*_\{?\d+\}?")
_Result = TypeVar("_Result")


def same_value(answer: str, truth: str) -> bool:
    """Return whether two LaTeX expressions have the same value.

    A percentage such as `50%` equals both 0.5 and 50, since questions ask for either. A whole number is never asked for
    as a percentage, so the answer `1800%` is not 18.
    """
    if answer == truth:
        return True
    if _DATE.fullmatch(answer) or _DATE.fullmatch(truth) or all(map(_TIME_OR_NUMERAL.fullmatch, (answer, truth))):
        return _notation_key(answer) == _notation_key(truth)
    if answer.endswith("%") and truth.endswith("%"):
        return _equal(answer[:-1], truth[:-1])
    return any(_equal(left, right) for left in _readings_of_answer(answer) for right in _readings(truth))


def value_key(expression: str) -> str:
    r"""Return a canonical spelling of an expression's value for majority votes, such as `0.25` for `\frac{2}{8}`."""
    if _DATE.fullmatch(expression) or _TIME_OR_NUMERAL.fullmatch(expression):
        return _notation_key(expression)
    expression = _readings_of_answer(expression)[0]
    value = exact_value(expression)
    if value is not None:
        return number_key(value)
    parsed = _parsed(expression)
    simplified = _within_time(lambda: _simplified(parsed[0])) if parsed else None
    return simplified or "".join(expression.split())


def _notation_key(expression: str) -> str:
    """Return a date, a time or a numeral in another base without its braces and leading zeros."""
    return re.sub(r"[{}]|(?<![\dA-F])0+(?=\d)", "", expression).replace("/", "-")


def _readings_of_answer(expression: str) -> list[str]:
    percentage = exact_value(expression[:-1]) if expression.endswith("%") else None
    return [expression[:-1]] if percentage is not None and percentage % 100 == 0 else _readings(expression)


def _readings(expression: str) -> list[str]:
    """Return the values that an expression may mean: `50%` gives 0.5 and 50, and anything else only itself."""
    if not expression.endswith("%"):
        return [expression]
    number = expression[:-1]
    value = exact_value(number)
    return [f"\\frac{{{number}}}{{100}}" if value is None else _as_latex(value / 100), number]


def _equal(answer: str, truth: str) -> bool:
    given, expected = exact_value(answer), exact_value(truth)
    if given is not None and expected is not None:
        if given == expected or abs(given - expected) > abs(expected) * Fraction(_CLOSE):
            return given == expected
        if _is_decimal(given) == _is_decimal(expected):  # only 0.333333 for 1/3 is left to math-verify
            return False
    elif answer.replace(" ", "") == truth.replace(" ", ""):
        return True
    left, right = _parsed(answer), _parsed(truth)
    if not left or not right:
        return False
    is_equal = _library().verify(list(right), list(left), allow_set_relation_comp=True, timeout_seconds=_timeout_s())
    return bool(is_equal) and not _within_time(lambda: _are_far_apart(left[0], right[0]))


def _is_decimal(value: Fraction) -> bool:
    """Return whether a fraction has a finite decimal expansion."""
    return pow(10, value.denominator.bit_length(), value.denominator) == 0


def _as_latex(value: Fraction) -> str:
    if value.denominator > 1 and _is_decimal(value):
        return f"{Decimal(value.numerator) / value.denominator:f}"
    return str(value)


def _are_far_apart(left: Any, right: Any) -> bool:
    """Return whether two sympy numbers clearly differ.

    math-verify 0.9 rounds to six decimals, and so takes all numbers below 1e-6 for equal.
    """
    return not cmath.isclose(complex(left.doit()), complex(right.doit()), rel_tol=_CLOSE, abs_tol=1e-100)


def _simplified(expression: Any) -> str:
    if expression.is_Equality and expression.lhs.is_Symbol:
        expression = expression.rhs
    if re.search(r"Sum|Product|Integral|Limit", str(expression)):  # too slow to work out for a mere vote
        return str(expression)
    expression = expression.doit()
    if expression.is_number and expression.is_extended_real and expression.is_finite:
        return number_key(Fraction(str(expression if expression.is_Rational else expression.evalf(15))))
    return str(expression.expand() if hasattr(expression, "expand") else expression)


@lru_cache(maxsize=1024)
def _parsed(expression: str) -> tuple[Any, ...]:
    """Parse a whole expression with math-verify, into sympy and text. The result is empty if it exceeds a limit."""
    if len(expression) > MAX_CHARACTERS or _nesting(expression) > MAX_NESTING or _looks_huge(expression):
        return ()
    value = exact_value(expression)
    latex = expression.replace("%", "\\%") if value is None else _as_latex(value)
    # latex2sympy2_extended 1.11 adds a whole number to a rational that follows it, so that it reads 2(3) as 5.
    latex = re.sub(r"(?<![\w^_.])(\d+) ?(?=(?:\\left)?\([-\d\\])(?![^()]*\([^()]*,)", r"\1 \\cdot ", latex)
    found = _library().parse(
        f"\\boxed{{{latex}}}", [_extraction_config()], extraction_mode="first_match", parsing_timeout=_timeout_s()
    )
    if found and not isinstance(found[0], str) and not _within_time(lambda: _is_small(found[0])):
        return ()
    return tuple(found)


def _nesting(expression: str) -> int:
    depth = deepest = 0
    for character in expression:
        if character in "({[":
            depth += 1
        elif character in ")}]":
            depth = max(depth - 1, 0)
        deepest = max(deepest, depth)
    return deepest


def _looks_huge(expression: str) -> bool:
    """Return whether an expression's text shows a huge power or binomial.

    These must be caught before parsing, which already works out binomials, and the powers in a set or an equation.
    """
    towers = re.findall(r"\^ ?[{(]?(\d+) ?\^ ?[{(]?(\d+)( ?\^)?", expression)
    if any(higher or int(base) ** min(int(exponent), 20) > MAX_EXPONENT for base, exponent, higher in towers):
        return True
    return re.search(r"\^ ?[{(]?\d{6}|(?:binom|[gG]amma)[{(][^{}()]*(?:\d{6}|\d[!^])", expression) is not None


def _is_small(expression: Any) -> bool:
    """Return whether sympy can evaluate an expression quickly. Parts are checked first, so each estimate is cheap."""
    parts = list(expression) if getattr(expression, "is_Matrix", False) else getattr(expression, "args", ())
    if not all(map(_is_small, parts)):
        return False
    if type(expression).__name__ in _GROWS_FAST:
        return all(_size(part) <= MAX_EXPONENT for part in parts)
    if getattr(expression, "is_Pow", False):
        base, exponent = expression.args
        limit = MAX_EXPONENT if base.is_number or base.is_Symbol else MAX_POLYNOMIAL_EXPONENT
        return bool(_size(exponent) <= limit and _size(expression) <= 10**MAX_EXPONENT)
    return True


def _size(expression: Any) -> Any:
    """Return the approximate absolute value of a sympy number, or 0 for an expression with a variable in it."""
    size = abs(expression.evalf(5)) if expression.is_number else None
    return size if size is not None and size.is_Float else 0


def _within_time(compute: Callable[[], _Result]) -> _Result | None:
    """Return the result of a sympy computation, or None if it fails or takes too long."""
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    try:
        result: _Result = timeout(_timeout_s())(compute)()
    except (Exception, TimeoutException):  # sympy raises all kinds of error on what is no number
        return None
    return result


def _timeout_s() -> int | None:
    """Return the timeout for math-verify, or None off the main thread, where its alarm signal cannot be set."""
    return TIMEOUT_S if threading.current_thread() is threading.main_thread() else None


@cache
def _extraction_config() -> Any:
    """Return math-verify's settings for parsing a whole boxed expression.

    Its removal of units is off, since that reads `2t` and `2ab` as 2.
    """
    library = _library()
    tidying = library.LatexNormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="all")
    return library.LatexExtractionConfig(boxed_match_priority=0, normalization_config=tidying)


@cache
def _library() -> Any:
    try:
        import math_verify
    except ImportError:
        raise InputError("comparing an answer that is not a plain number needs `pip install math-verify`") from None
    logging.getLogger("math_verify").setLevel(logging.CRITICAL)  # it would print the model's text
    return math_verify
