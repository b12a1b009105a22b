"""Reading the grade in a judge's reply, on the scale that the reply itself names if it names one."""

import re

_NUMBER = r"\d{1,9}(?:[.,]\d{1,20})?(?!\d)"
_LABEL = re.compile(
    r"(?i)\b(?:score|rating|grade)(?P<note> *[(\[][^)\]\n]{0,40}[)\]]| out of \d+)?[ *\"]{0,9}:\s*+"
    r"(?=[-*\[\"$( ]{0,9}[\d.\\])"
)
_DECORATION = re.compile(r"\\(?:boxed|text|textbf)\b|\\[()]|[*\[\]\"${}`\\]")
_LATEX_FRACTION = re.compile(r"\\d?frac\{([\d.]+)\}\{([\d.]+)\}")
_GRADE = re.compile(rf"(?i)\s*\(?(?P<grade>-?(?:{_NUMBER}|\.\d+))(?: (?:points?|pts|stars?))?\s*")
_OUT_OF = re.compile(
    rf"(?i)[(,]? ?(?:/|\u2044|out of\b|of\b)\s*(?:an? )?(?:possible |max(?:imum)?(?: of)? )?(?P<top>{_NUMBER})?"
)
_PERCENT = re.compile(r"(?i)%|per ?cent\b")
_SCALE = re.compile(
    rf"(?i)(?:scale (?:of |from )?|\()\d ?(?:-|\u2013|to) ?({_NUMBER})|\b\d ?(?:-|\u2013|to) ?({_NUMBER}) scale"
    rf"|({_NUMBER})[- ]point scale|\((?:out of|max(?:imum)?:?|/) ?({_NUMBER})|(?:^ out of|scale of) ({_NUMBER})"
)
_UNDECIDED = re.compile(r"(?i)(?:[-\u2013]| ?(?:to|or) |e[-+]?|[.,])\d| [-\u2013] \d+\W*(?:$|/)")


def grade_in(reply: str, max_score: float) -> float | None:
    """The last "Score: N" of a reply, or a reply that is only a grade, from 0 to 1. None if there is no clear grade.

    `4/5`, `4 out of 5` and `80%` are 0.8 whatever `max_score` is. A range such as `7-8` is no grade.
    """
    labels = list(_LABEL.finditer(reply))
    statement = reply[labels[-1].end() :].partition("\n")[0] if labels else reply.strip()
    statement = _DECORATION.sub("", _LATEX_FRACTION.sub(r"\1/\2", statement[:300]))
    found = _GRADE.match(statement)
    if found is None or _UNDECIDED.match(statement, found.end("grade")):
        return None
    rest = statement[found.end() :]
    if stated := _OUT_OF.match(rest):
        top, rest = _value(stated["top"] or "0"), rest[stated.end() :]
    elif stated := _PERCENT.match(rest):
        top, rest = 100, rest[stated.end() :]
    else:
        before = reply[: labels[-1].start()].rpartition("\n")[2][-300:] if labels else ""
        note = (labels[-1]["note"] or "") if labels else ""
        scale = _SCALE.search(note.replace("[", "(")) or _SCALE.search(rest) or _SCALE.search(before)
        top = _value(scale[scale.lastindex or 0]) if scale else 100 if "%" in note else max_score
    if top <= 0 or re.match(r"(?i) ?(?:/|or )\d", rest) or (not labels and rest.strip(" .)")):
        return None
    grade = _value(found["grade"]) / top
    return grade if 0 <= grade <= 1 else None


def _value(number: str) -> float:
    return float(number.replace(",", "."))
