"""Finding and comparing numbers in a model's text."""

import re
from decimal import Decimal
from typing import Any

# A minus counts as a sign only where it cannot be a subtraction. Commas count only between groups of three digits.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)", re.ASCII)
_EXPONENT = re.compile(r"-?\d+(\.\d+)?[eE][-+]\d{1,3}", re.ASCII)  # as spreadsheets write large and small ones
_LATEX_SPACING = {"{,}": ",", "\\,": ",", "\\!": "", "\\$": "$", "\N{MINUS SIGN}": "-"}


def numbers_in(text: str) -> list[Decimal]:
    for latex, plain in _LATEX_SPACING.items():
        text = text.replace(latex, plain)
    return [_value(match) for match in _NUMBER.findall(text)]


def as_number(value: Any) -> Decimal | None:
    """The value of a ground truth that is one number and nothing else."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return Decimal(str(value))
    text = str(value).strip().removeprefix("$")
    return _value(text) if _NUMBER.fullmatch(text) or _EXPONENT.fullmatch(text) else None


def last_boxed(text: str) -> str | None:
    """What stands inside the last `\\boxed{...}`, with any nested braces."""
    _, marker, rest = text.rpartition("\\boxed{")
    depth = 1
    for index, character in enumerate(rest if marker else ""):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if not depth:
            return rest[:index]
    return None


def _value(text: str) -> Decimal:
    return Decimal(text.replace(",", "").replace("$", ""))
