"""Extracting the numbers and mathematical expressions from a short text, leaving out its words, units and style."""

import re

from megarl.rewards.numbers import MAX_DIGITS, exact_value, with_plain_digits
from megarl.rewards.texts import TEXT_COMMAND, plain_text, unstyled

UNITS = r"[ckm]m|[km]g|m[lL]|ft|lbs?|oz|hrs?|min|sec|mph|k?Hz|kW|[KMG]B|[ap]m"
_FUNCTIONS = {"sqrt", "sin", "cos", "tan", "cot", "sec", "csc", "log", "ln", "exp", "pi", "arcsin", "arccos", "arctan"}
_SUFFIXES = rf"{UNITS}|st|nd|rd|th"
_SHORT_WORDS = re.compile(rf"{UNITS}|a[nst]|b[ey]|i[fnst]|o[fn]|[dgnst]o|[hmw]e|up|sq|[A-Z][a-z]")
_COUNTING_WORDS = "zero one two three four five six seven eight nine ten eleven twelve"
_NUMBER_WORDS = {word: str(value) for value, word in enumerate(_COUNTING_WORDS.split())}
_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALED = re.compile(rf"(?<![\d.,])(\d[\d.,]{{0,20}}) ?\"?({'|'.join(_SCALES)})\b\"?")
_SYMBOLS = str.maketrans(
    {"\u00d7": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty ", "²": "^2", "³": "^3", "±": r"\pm "}
    | {"≤": r"\le ", "≥": r"\ge ", "≈": "="}
    | dict.fromkeys('€£¥₹"', "")
    | dict.fromkeys("\u2014✅✓✔\uff0c", " ")
)
_DEGREES = re.compile(r"(?:\^ ?\{? ?\\circ(?:(?<!\^\\circ) ?\})?|°|\\degree)(?: ?\"?[CF]\b\"?)?")
_ROOT = re.compile(r"(?:√|(?<![\\\w])sqrt) ?(?:\(([^()]*)\)|([\d.]+|[a-z]))")
# Commands come first, so that their names are not taken for words. Words from \text{} arrive in double quotes.
_LETTERS = re.compile(
    r"(?P<command>\\(?:begin|end|operatorname|mathbb)\{\w+\*?\}|\\[A-Za-z]+|\\\\)"
    r"|(?P<quoted>\"[^\"]*\")|(?P<bare>[ap]\.m\b\.?|[^\W\d_²³\u0370-\u03ff]+(?:'[a-z]+)?)"
)
_GAP = "\0"  # a placeholder where words have been removed
_UNIT_REMAINS = re.compile(rf"[/-]? ?{_GAP}(?:\^\{{?-?\d\}}?|/[a-z]\b|\\cdot(?= ?{_GAP})|[ /{_GAP}])*")
IS_VALUE = re.compile(r"\d|\\[A-Za-z]|[A-Za-z] ?[-+^=<>/] ?\w")
# "not 4", "half of 4", "4 squared" and "4 or more" name a number without giving it as the answer.
_BOUND = re.compile(
    r"(?i)(?:\bnot|n't(?: be)?|\b(?:less|more|greater|fewer) than|\bat (?:least|most)|\b(?:half|root) of) ?[-\d\\]"
    r"|\d(?: [a-z]+)? ?or (?:more|less|fewer|greater|higher|lower|above|below)\b"
    r"|\d ?(?:squared|cubed|factorial|(?:plus|times|divided by) \d)"
)
# GSM8K's calculator notes, end tokens that were decoded as text, closing marks, colours, and the suffix of 2^{nd}.
_CLUTTER = re.compile(
    r"<<[^<>]*>>|<\|\w+\|>|</s>|####|^<(?=[^<>]*>$)|(?<=\d)>$"
    r"|\\(?:text)?color\{\w+\}|\^\{(?:\\text\{)?(?:st|nd|rd|th)\}\}?"
)
_EQUATED_INTEGERS = re.compile(r"(?:[a-z] ?= ?)?(-?\d+(?: ?= ?-?\d+)+)")  # 4 = 5 is two answers, not a calculation
_MINUS = re.compile(r"\"?\b(?:minus|negative)\b\"? *(?=[\d\\])")


def values_in(latex: str) -> list[str]:
    r"""Return the values in a boxed answer or a ground truth, each as LaTeX.

    `5 \text{ cm}` gives `["5"]`, and `4 or 5` gives `["4", "5"]`.
    """
    if len(latex) > MAX_DIGITS:
        return []
    if exact_value(latex) is not None:
        return [latex.strip()]
    text = normalised_latex(latex)
    return [] if is_bound(text) else [item for found in expressions_in(text) for item in list_items(found)]


def is_bound(text: str) -> bool:
    """Return whether a text names a number without giving it as the answer, as "at least 4" does."""
    return _BOUND.search(" ".join(text.replace('"', " ").split())) is not None


def has_words(text: str) -> bool:
    """Return whether a text has words or units in it, as opposed to only numbers, variables and functions."""
    return _GAP in _LETTERS.sub(_gap_for_word, normalised_latex(text))


def opens_with_words(text: str) -> bool:
    return _LETTERS.sub(_gap_for_word, normalised_latex(text)).lstrip().startswith(_GAP)


def normalised_latex(text: str) -> str:
    r"""Normalise LaTeX: remove style, currency and degrees, and put each word of a `\text{}` in double quotes."""

    def unwrapped(command: re.Match[str]) -> str:
        inner, before = command[1], command.string[: command.start()]
        is_symbol = before.endswith(("_", "_{")) or inner in ("e", "i", "d") or "\\mathb" in command[0]
        return inner if is_symbol else re.sub(r"(?<![\\\w])[A-Za-z][A-Za-z.]*", r' "\g<0>" ', inner.replace('"', ""))

    if word := _NUMBER_WORDS.get(plain_text(text).lower()):
        return word
    text = with_plain_digits(_CLUTTER.sub("", text)).translate(_SYMBOLS)
    text = _ROOT.sub(lambda root: f"\\sqrt{{{root[1] or root[2]}}}", text)
    for _ in range(2):
        text = TEXT_COMMAND.sub(unwrapped, text)
    text = _DEGREES.sub("", unstyled(text)).replace("\\approx", "=").replace("**", "^")
    text = re.sub(r" ?\"?\bper ?cent\b\"?| %", "%", text)
    return _SCALED.sub(_multiplied_out, _MINUS.sub("-", text))


def expressions_in(text: str) -> list[str]:
    """Return the mathematical expressions between the words of a text that `normalised_latex` has returned."""
    spans = _UNIT_REMAINS.sub(_GAP, _LETTERS.sub(_gap_for_word, text)).split(_GAP)
    if chain := _EQUATED_INTEGERS.fullmatch(text):
        return [chain[1].replace("=", ", ")]
    trimmed = [_trimmed(span) for span in spans]
    return [span for span in trimmed if IS_VALUE.search(span) or (span and len(spans) == 1)]


def list_items(expression: str) -> list[str]:
    """Split a list with no brackets around it, such as `4, 5` or `4 5`, into its items. Anything else is one item."""
    if exact_value(expression.removesuffix("%")) is not None:
        return [expression]
    if re.fullmatch(r"-?[\d.]+(?: [\d.]+)+", expression):
        return expression.split()
    items, depth = [""], 0
    for token in re.findall(r"(?<![\d,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)|\\[lr]angle|.", expression):
        if token in ("(", "[", "{", "\\langle"):
            depth += 1
        elif token in (")", "]", "}", "\\rangle"):
            depth -= 1
        if token in (",", ";") and depth == 0:
            items.append("")
        else:
            items[-1] += token
    return [item.strip() for item in items if item.strip()]


def _multiplied_out(scaled: re.Match[str]) -> str:
    value = exact_value(scaled[1])
    return scaled[0] if value is None else str(value * _SCALES[scaled[2]])


def _gap_for_word(letters: re.Match[str]) -> str:
    """Return `_GAP` if the matched letters are a word or a unit, and keep them if they are variables or a function."""
    bare = letters["bare"]
    if bare is None:
        return letters["command"] or _GAP
    before = letters.string[max(letters.start() - 12, 0) : letters.start()]
    after = letters.string[letters.end() : letters.end() + 4]
    if re.fullmatch(_SUFFIXES, bare) and re.search(r"(?:[\d}] ?|[a-z\"]/)$", before):
        return _GAP
    if bare in _FUNCTIONS:
        return f"\\{bare} "
    return _GAP if _is_word(bare, before, after) else bare


def _is_word(letters: str, before: str, after: str) -> bool:
    """Return whether letters are a word, as in "5 men", and not a product of variables, as in `2ab`."""
    if not letters.isascii() or len(letters) > 3 or letters in ("or", "and", "not"):
        return True
    if re.search(r"(?:[\d{}]|[+*/^=_] ?|- |\\[a-z]+ )$", before) or re.match(r" ?[+*/^=_}]|[\d(]| - ", after):
        return letters in "mgshlLNJVWK" and re.search(r"\d $", before) is not None and after.startswith(("/", "^"))
    if len(letters) == 1:
        is_unit = letters in "mgshlLNJVWK" and re.search(r"\d $", before)
        return bool(is_unit or (letters in "aAI" and re.match(r" [a-z]{2}| \d", after)))
    return len(letters) == 3 or _SHORT_WORDS.fullmatch(letters) is not None


def _trimmed(span: str) -> str:
    """Strip the sentence's punctuation from around an expression.

    Of a calculation with numbers alone, keep the result.
    """
    span = re.sub(r"^(?:[\s,;:=*_')}]|\.(?!\d))+", "", span).rstrip(" ,;:.*_?'({")
    if span.count("(") + span.count("[") != span.count(")") + span.count("]"):
        span = span.removeprefix("(").removesuffix(")")
    if span.count("}") > span.count("{"):  # the end of a JSON object
        span = span.removesuffix("}").strip()
    left, _, result = span.rpartition("=")
    is_arithmetic = re.search(r"\d", left) and not re.search(r"(?<![\\A-Za-z])(?!x \d)[A-Za-z]|[<>]|, ", left)
    return result.strip() if is_arithmetic else span
