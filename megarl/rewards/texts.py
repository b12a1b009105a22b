"""Cleaning up an answer's text: removing Markdown and LaTeX that only style it, and the reason that follows it."""

import re

HEDGE = r"(?:or|maybe|perhaps|possibly|alternatively|(?:(?:it|that) )?(?:could|might|may) (?:also )?be)\b"
# A number or a name that stands as a sentence of its own. After an answer it is one more guess, not a remark.
LONE_GUESS = (
    r"(?!(?:Thank|Done|Correct|Explanation|Reason|Solution|Check|Verif|Note|Step|End|QED|OK)\w*\b)"
    r"[*$(]{0,3}(?P<guess>-?\d(?:[\d,/]|\.\d){0,30}%?|[A-Z][\w'-]{0,30}(?: [A-Z][\w'-]{1,30}){0,2})[*$)]{0,3}"
)
TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm|tt|sf|normal)?|mbox|math(?:rm|bf|it|sf)|boldsymbol)\s*\{([^{}]*)\}")
_STYLE = re.compile(r"(?<![\w)])\*\*|\*\*(?![\w(])|`|(?<!\\)\\[][()]|\\(?:displaystyle|[lL]arge|bf|rm)\b")
_LATEX_SPACE = re.compile(r"(?<!\\)\\(?:[ ,;:]|q?quad)|~")
_SENTENCE_END = re.compile(rf"(?i:(?<![ap]\.m))[.!?][*\"]*\s++(?!(?i:{HEDGE})|{LONE_GUESS}(?:\.(?!\S)|$))|。")
_REASON = re.compile(
    r"(?i)[,;(]?\s*\b(?:because|since|(?<!well )as(?! well)|which|where|given|rather than|instead of)\b|[,;(] ?not\b"
)


def unstyled(text: str) -> str:
    """Return the text on one line, without bold, code marks or the delimiters of formulas."""
    text = _LATEX_SPACE.sub(" ", _STYLE.sub("", text))
    return " ".join(text.replace("\\$", "").replace("$", "").split())


def plain_text(text: str) -> str:
    r"""Return the text unstyled, and also without `\text{}`, italics, surrounding quotes or a final full stop."""
    for _ in range(2):  # twice, for nested commands such as \textbf{\text{A}}
        text = TEXT_COMMAND.sub(r"\1", text)
    text = unstyled(text).removesuffix(".").strip()
    quoted = re.fullmatch(r"([\"'*_])(.+?)\.?\1[,} ]*|“(.+?)\.?”", text)
    return quoted[2] or quoted[3] if quoted else text


def first_sentence(text: str) -> str:
    """Return the text's first sentence. It runs on through a hedge such as "Or maybe", or through another guess."""
    return _SENTENCE_END.split(text, maxsplit=1)[0]


def without_reason(text: str) -> str:
    """Cut the text before its reason or contrast: "4, because 2 + 2 = 4" and "4, not 5" both give "4"."""
    reason = _REASON.search(text, 1)
    return text[: reason.start()] if reason else text
