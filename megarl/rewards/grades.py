"""Parsing the grade in an LLM judge's reply, on the scale that the reply itself names if it names one."""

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
_RANGE = rf"\d ?(?:-|\u2013|to) ?({_NUMBER})"
_NAMED_SCALE = re.compile(
    rf"(?i)scale (?:of |from )?\(?{_RANGE}|\b{_RANGE} scale|({_NUMBER})[- ]point scale|scale of ({_NUMBER})"
)
# A scale without the word "scale" counts only right beside the label or the grade, so "steps (1-5)" is not one.
_BARE_SCALE = re.compile(
    rf"(?i) ?(?:\({_RANGE}(?! (?!points?|stars?)[a-z])|\(?(?:out of|max(?:imum)?:?|/) ?({_NUMBER}))"
)
_OTHER_GRADE = r"[ ,;(]{0,3}(?:(?:or|maybe|perhaps|possibly) ){1,2}\d"
_UNDECIDED = re.compile(rf"(?i)(?:[-\u2013]| ?to |e[-+]?|[.,])\d|{_OTHER_GRADE}| [-\u2013] \d+\W*(?:$|/)")


def grade_in(reply: str, max_score: float) -> float | None:
    """Return the grade in a judge's reply, scaled to the range 0 to 1, or None if there is no clear grade.

    The grade is the reply's last "Score: N", or the whole reply if that is only a grade. `4/5`, `4 out of 5` and `80%`
    are 0.8 whatever `max_score` is. A range such as `7-8` is no grade.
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
        scale = _scale_in(before, note.replace("[", "("), rest)
        if scale:
            top = _value(scale[scale.lastindex or 0])
        elif "%" in note:
            top = 100
        else:
            top = max_score
    if top <= 0 or re.match(rf"(?i) ?/\d|{_OTHER_GRADE}", rest) or (not labels and rest.strip(" .)")):
        return None
    grade = _value(found["grade"]) / top
    return grade if 0 <= grade <= 1 else None


def _scale_in(before: str, note: str, after: str) -> re.Match[str] | None:
    """Find the scale, such as "(1-5)", that a line names before its label, in the label's note, or after its grade."""
    last_brackets = re.search(r"\([^()]*\)[ *]*$", before)  # as in "Accuracy (1-5) score: 4"
    for beside in (note.strip(), after, last_brackets[0] if last_brackets else ""):
        if scale := _BARE_SCALE.match(beside):
            return scale
    return _NAMED_SCALE.search(note) or _NAMED_SCALE.search(after) or _NAMED_SCALE.search(before)


def _value(number: str) -> float:
    return float(number.replace(",", "."))
