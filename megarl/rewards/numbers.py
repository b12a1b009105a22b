r"""Parsing plain numbers without sympy, in spellings such as `1,234.5`, `1.234,5`, `3/4`, `\frac{3}{4}`, `1e-3`."""

import re
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any

MAX_DIGITS = 4000  # Python refuses to print an integer of over 4,300 digits

# A comma before exactly three digits groups thousands. Any other single comma is a decimal mark.
_WITH_POINT = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_WITH_COMMA = r"[1-9]\d{0,2}(?:(?:\.\d{3})+,\d+|(?:\.\d{3}){2,})|(?![1-9]\d{0,2},\d{3}(?!\d))\d+,\d+"
_EXPONENT = r"(?:[eE][-+]?\d{1,3}(?!\d))?"
_POINT_NUMBER = re.compile(rf"[-+]?(?:{_WITH_POINT}){_EXPONENT}", re.ASCII)
_COMMA_NUMBER = re.compile(rf"[-+]?(?:{_WITH_COMMA}){_EXPONENT}", re.ASCII)
_GROUPED_BY_SPACES = re.compile(r"[-+]?[1-9]\d{0,2}(?:[ ']\d{3})+(?:[.,]\d+)?", re.ASCII)
_FRACTION = re.compile(
    r"(?P<sign>[-+]?) ?(?:(?P<whole>\d+)(?: |(?=\\)))?"
    r"(?:\\[dtc]?frac ?(?:\{([^{}]+)\}|(\d)) ?(?:\{([^{}]+)\}|(\d))|([\d.,]+) ?/ ?(-?[\d.,]+))",
    re.ASCII,
)
_REPEATING = re.compile(r"([-+]?)(\d*)\.(\d*) ?\\(?:overline|bar|dot) ?(?:\{(\d+)\}|(\d))", re.ASCII)
_DECIMAL_IN_TEXT = rf"(?:(?<![\d,.])(?:{_WITH_COMMA})(?!\d|[,.]\d)|{_WITH_POINT}){_EXPONENT}"
# A minus counts as a sign only where it cannot be a subtraction.
NUMBER_IN_TEXT = re.compile(
    r"(?=[-\\\d.])(?:(?<![\w)])-\$?)?"
    rf"(?:(?:\d{{1,9}} ?)?\\[dtc]?frac\{{-?[\d.]+\}}\{{[\d.]+\}}"
    r"|\d{0,9}\.\d{0,9}\\(?:overline|bar|dot)\{\d+\}"
    rf"|\d{{1,9}} \d/\d+|{_DECIMAL_IN_TEXT}(?: ?/ ?\d+(?:\.\d+)?)?)",
    re.ASCII,
)
_VULGAR_FRACTIONS = {"½": "1/2", "⅓": "1/3", "⅔": "2/3", "¼": "1/4", "¾": "3/4", "⅕": "1/5", "⅛": "1/8"}
_SPELLINGS = {
    "{,}": ",",
    "\\!": "",
    "\\%": "%",
    "\\$": "$",
    "\N{MINUS SIGN}": "-",
    "\N{EN DASH}": "-",
    "\N{FIGURE DASH}": "-",
    "\N{NON-BREAKING HYPHEN}": "-",
    "\N{FULLWIDTH HYPHEN-MINUS}": "-",
    "\N{NO-BREAK SPACE}": " ",
    "\N{NARROW NO-BREAK SPACE}": " ",
    "\N{THIN SPACE}": " ",
    **{character: f" {fraction}" for character, fraction in _VULGAR_FRACTIONS.items()},
}
_SPELLING = re.compile("|".join(map(re.escape, _SPELLINGS)))
_THIN_SPACE_IN_NUMBER = re.compile(r"(?<=\d)\\,(?=\d{3}(?!\d))")


def with_plain_digits(text: str) -> str:
    """Return the text with LaTeX's and Unicode's signs, separators and fraction characters replaced by ASCII."""
    if text.isascii() and "\\" not in text and "{" not in text:
        return text
    return _SPELLING.sub(lambda found: _SPELLINGS[found[0]], _THIN_SPACE_IN_NUMBER.sub("", text))


def as_number(value: Any) -> Decimal | None:
    """Parse `value` as one decimal number with a point as its decimal mark. Return None for anything else."""
    text = str(value).strip().removeprefix("$")
    return Decimal(text.replace(",", "")) if len(text) <= MAX_DIGITS and _POINT_NUMBER.fullmatch(text) else None


@lru_cache(maxsize=256)
def exact_value(text: str) -> Fraction | None:
    """Parse a text as one decimal number or fraction, and return its exact value. Return None for anything else."""
    if len(text) > MAX_DIGITS:
        return None
    if text.isascii() and text.isdigit():
        return Fraction(int(text))
    text = " ".join(with_plain_digits(text).replace("$", "").split())
    decimal = _decimal(text)
    if decimal is not None:
        return decimal
    return _repeating_decimal(text) if "." in text and "\\" in text and "frac" not in text else _fraction(text)


def number_key(value: Fraction) -> str:
    """Return a number's canonical spelling, such as `72` or `0.25`, so that equal answers agree in a majority vote."""
    numerator = Decimal(value.numerator)
    return str(numerator) if value.denominator == 1 else f"{(numerator / value.denominator).normalize():.15g}"


def vote_key(answer: str) -> str:
    """Return what a scorer's `pred` counts as in a majority vote: its canonical spelling if a number, else itself."""
    value = exact_value(answer)
    return answer if value is None else number_key(value)


def _decimal(text: str) -> Fraction | None:
    if _GROUPED_BY_SPACES.fullmatch(text):
        return Fraction(Decimal(re.sub("[ ']", "", text).replace(",", ".")))
    if _POINT_NUMBER.fullmatch(text):
        return Fraction(Decimal(text.replace(",", "")))
    if _COMMA_NUMBER.fullmatch(text):
        return Fraction(Decimal(text.replace(".", "").replace(",", ".")))
    return None


def _repeating_decimal(text: str) -> Fraction | None:
    r"""Parse a repeating decimal such as `0.1\overline{6}`, or return None."""
    found = _REPEATING.fullmatch(text)
    if found is None:
        return None
    sign, whole, fixed, repeated = found[1], found[2], found[3], found[4] or found[5]
    value = (int(whole + fixed or 0) + Fraction(int(repeated), 10 ** len(repeated) - 1)) / int(10 ** len(fixed))
    return -value if sign == "-" else value


def _fraction(text: str) -> Fraction | None:
    """Parse a fraction, or a mixed number such as `2 1/2`. Return None for anything else."""
    found = _FRACTION.fullmatch(text)
    if found is None:
        return None
    numerator, denominator = (_decimal(part.strip()) for part in found.groups()[2:] if part is not None)
    if numerator is None or not denominator:
        return None
    value = int(found["whole"] or 0) + numerator / denominator
    return -value if found["sign"] == "-" else value
