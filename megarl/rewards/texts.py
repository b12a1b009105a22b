"""An answer as text: without the Markdown and LaTeX that only style it, and without the reason that follows it."""

import re

from megarl.rewards.marks import HEDGE

TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm|tt|sf|normal)?|mbox|math(?:rm|bf|it|sf)|boldsymbol)\s*\{([^{}]*)\}")
_STYLE = re.compile(r"(?<![\w)])\*\*|\*\*(?![\w(])|`|(?<!\\)\\[][()]|\\(?:displaystyle|[lL]arge|bf|rm)\b")
_LATEX_SPACE = re.compile(r"(?<!\\)\\(?:[ ,;:]|q?quad)|~")
_SENTENCE_END = re.compile(rf"(?i)(?<![ap]\.m)[.!?][*\"]*\s++(?!{HEDGE})|。")
_REASON = re.compile(r"(?i)[,;(]?\s*\b(?:because|since|as|which|where|given|rather than|instead of)\b|[,;(] ?not\b")


def unstyled(text: str) -> str:
    """The text without bold, code marks and the delimiters of formulas, on one line."""
    text = _LATEX_SPACE.sub(" ", _STYLE.sub("", text))
    return " ".join(text.replace("\\$", "").replace("$", "").split())


def plain_text(text: str) -> str:
    """The unstyled text, also without `\\text{}`, italics, the quotes around it and its full stop."""
    for _ in range(2):  # as in \textbf{\text{A}}
        text = TEXT_COMMAND.sub(r"\1", text)
    text = unstyled(text).removesuffix(".").strip()
    quoted = re.fullmatch(r"([\"'*_])(.+?)\.?\1[,} ]*|“(.+?)\.?”", text)
    return quoted[2] or quoted[3] if quoted else text


def first_sentence(text: str) -> str:
    """Up to the first full stop that no hedge such as "Or maybe" follows."""
    return _SENTENCE_END.split(text, maxsplit=1)[0]


def without_reason(text: str) -> str:
    """The text up to its reason or contrast: "4" of "4, because 2 + 2 = 4" and of "4, not 5"."""
    reason = _REASON.search(text, 1)
    return text[: reason.start()] if reason else text
