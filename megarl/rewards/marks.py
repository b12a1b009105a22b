r"""Finding a response's answer marks: `\boxed{}`, `<answer>` tags, `####`, "Answer:" and "the answer is"."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from megarl.rewards.texts import HEDGE, LONE_GUESS, first_sentence

_MOST_MARKS = 32  # of each kind, from the end of a reply
_LONGEST_LINE = 5000

_BOX_OR_BRACE = re.compile(r"(?P<box>(?:\\?boxed|\\fbox|\\framebox)\s{0,3}\{)|\\[{}\\]|[{}]")
_BOX_WITHOUT_BRACES = re.compile(r"\\boxed +([^\s${][^\s$]*)")
_TAG = re.compile(r"(?i)<(/?)(?:final[_ ]?)?answer>|<\|(?:begin|(end))_of_box\|>")
_HASHES = re.compile(r"####(?<!#####)(?!#)")
_ANSWER_WORD = re.compile(r"(?i)answer|答案")
# What follows the word "answer" in a label, as in "**Answer** (in km):", in a phrase, and in a heading.
_LABEL_END = re.compile(r"s?(?:[*_\"'} ]{0,4}(?:\([^()\n]{0,30}\))?[*_]{0,2}[:=\uff1a]| [-\u2013\u2014] )")
_PHRASE_END = re.compile(
    r"(?i)(?:s? (?:to (?:the|this|your) \w+ )?(?:is|are|(?:would|should|must|will) be)\b(?:,? (?:therefore|thus),?)?"
    r"|[是为])[*_ ]{0,3}[:\uff1a]?"
)
_HEADING_START = re.compile(r"(?i)[#*_ ]*(?:the )?(?:final |correct )?")
_HEADING_END = re.compile(r"[*_ \r]{0,4}(?=\n)")
# As in "if the answer is 3" and "let us check the answer:".
_NOT_ASSERTED = re.compile(r"(?i)\b(?:if|whether|suppose|assum\w+|check\w*|verif\w+|hope)(?: [a-z]+){0,3} $")
_CONDITION = re.compile(r"(?i)\b(?:if|had|otherwise)\b[^.]*$")  # before "the answer would be"
# Answers that a story or a warning speaks of, as in "each correct answer" and "a common wrong answer".
_SPOKEN_OF = re.compile(
    r"(?i)\b(?:(?:each|every|per|number of)(?: [a-z]+)?|an? (?:correct|right)"
    r"|wrong|incorrect|mistaken|tempting|naive|blank|other|previous)[*_]{0,2} $"
)
_TALLY = re.compile(r"(?i)(?<!the )\b(?:correct|right) $")  # before "answers", as in "Correct answers: 12"
_RETRACTION = re.compile(
    r"(?i)\W{0,12}(?:no\W{1,3}wait|wait\W{1,3}no(?=[.,!])|oops|scratch that"
    r"|(?:(?:wait|no|hmm|but|actually|sorry)\W{1,3}){1,3}"
    r"(?:(?:that|this|it)(?:['\u2019]s| is| was) (?:wrong|incorrect|not right|not correct)"
    r"|I made an? (?:mistake|error)))"
)
_SENTENCE_GOES_ON = re.compile(r"[$\\)\]*]{0,4},?(?: \w+){3}")
_STEP_HEADING = re.compile(
    r"(?i)[*_ ]*(?:(?:step|part|case|method|approach|option)\s+\w\b|\d+[.):][*_]* +[*_]*[^\W\d])"
)
_NUMBERED_SECTION = re.compile(r"(?m)^#### (\d{1,4})[ \r]*\n\n?(?=[*_]{0,2}[^\W\d])")
_SECOND_STEP = re.compile(r"\n[ *]{0,6}2[.)]")
_WORD = re.compile(r"(?<![\\\w{])[^\W\d_]{3,}")
_NUMBER_AND_UNIT = re.compile(r"[*$ ]*-?[\d.,/]+[*$]*(?: [a-z]+){1,2}[.*]*")
_LIST_ITEM = re.compile(r"\s*[-*•] +(.+)")
_DISPLAY_MATH = re.compile(r"\$\$.+?\$\$|\\\[.+?\\\]", re.DOTALL)
_LEADING_SPACE = re.compile(r"(?:[*_}]{1,2}(?=\s)|\n> |\s)*")

# Marks with nothing but layout and joining words between them are a list of answers, unless one corrects the other.
_LAYOUT = r"\\text\{|\\q?quad|\\[][(), ]|[\s$*.,;(){}/&-]"
_NUMBERING = r"\n[ *(]{0,6}(?:\d{1,2}|[a-j])[.)]|\b(?:option|choice|candidate|possibility|guess) \w{1,2}\b:?"
_BETWEEN_LISTED = re.compile(rf"(?i)(?:{_NUMBERING}|{_LAYOUT}|{HEDGE}|\b(?:and|also|the|final)\b|\b[a-z](?:_\w)? ?=)*+")
_ANOTHER_POSSIBILITY = re.compile(r"(?i)\b(?:is possible|so is|as is|another (?:possib\w+|option|candidate|guess))\b")
_CORRECTION = re.compile(r"(?i)\s(?:rather|no|wait|actually|wrong)\W*$")
_OR_IN_ONE_SENTENCE = re.compile(r"[^.\n]*\bor\b(?!,? (?:rather|equiv|approx|about|in\b))[^.\n]*")
_FIRST_GUESS = re.compile(r"(?:^|\b(?:either|be|[Aa]nswer(?: is|:)) )\$?([\d.]+|[A-J])\$? or [$\\( ]*$")
_SECOND_GUESS = re.compile(rf"(?i)(?:{_LAYOUT})*+(?:{HEDGE}[,\s}}]*)++(?P<guess>[^\s]{{1,30}}?)[.?!)$*]*[ \t]*(?:\n|$)")
_CONCEDED_GUESS = re.compile(
    r"(?i)(?:\b(?:(?:al)?though|but|and|however)|[.,;\n(]) ?(?!(?:it|that|this|which)\b)(?P<guess>[^\s,;]{1,30}) "
    r"(?:(?:is|(?:could|might|may|would) be) "
    r"(?:also (?:possible|correct|right)|(?:possible|correct|right) (?:too|as well))"
    r"|(?:could|might|may|would) also (?:work|be (?:possible|correct|right))|also works|works too)"
)
_GUESS_ON_NEXT_LINE = re.compile(rf"[ \r]*\n\s{{0,4}}(?:[-*•] )?{LONE_GUESS}\.?(?=[ \r]*(?:\n|$))")


class AnswerMark(NamedTuple):
    """One place where a response marks something as its answer, with the character span that the mark covers."""

    kind: Literal["box", "tag", "hashes", "label", "phrase"]  # "Answer:" is a label, and "the answer is" a phrase
    text: str  # what is enclosed, or the rest of the line
    start: int
    end: int


def marks_in(reply: str) -> list[AnswerMark]:
    r"""Return a response's answer marks in order.

    Of one mark inside another, as in "Answer: \boxed{4}", only the inner is returned. A mark that the response takes
    back at once, as with "Wait, that's wrong", is left out.
    """
    found = [*_boxes(reply), *_tags(reply), *_after_hashes(reply), *_after_the_word_answer(reply)]
    found = sorted((mark for mark in found if mark.text.strip()), key=lambda mark: mark.start)
    marks: list[AnswerMark] = []
    for mark in found:
        if marks and mark.start < marks[-1].end:
            outer = marks.pop()
            if outer.kind == mark.kind != "box":  # two on one line: the first ends where the second begins
                text = outer.text[: max(len(outer.text) - (outer.end - mark.start), 0)]
                text = re.sub(r"(?i)(?<=\s)(?:or )?(?:the )?(?:final )?$", "", text)
                marks.append(outer._replace(text=text, end=outer.end - len(outer.text) + len(text)))
            elif mark.kind == "phrase" and outer.kind == "box":
                mark = outer
        marks.append(mark)
    return [mark for mark in marks if not _is_retracted(reply, mark)]


def by_precedence(reply: str, marks: list[AnswerMark]) -> list[int]:
    """Return the indices of the marks, from the likeliest to be the response's answer to the least likely.

    A box, a tag, `####` and "final answer" come first, then "Answer:" and "the answer is". Among equals the later comes
    first. A box in the middle of a sentence may be a step of the working, so a later "Answer:" comes before it.
    """
    last_label = max((mark.start for mark in marks if mark.kind == "label"), default=-1)

    def is_firm(mark: AnswerMark) -> bool:
        if mark.kind in ("label", "phrase"):
            return is_called_final(reply, mark)
        return not (mark.kind == "box" and mark.start < last_label and _SENTENCE_GOES_ON.match(reply, mark.end))

    return sorted(range(len(marks)), key=lambda index: (is_firm(marks[index]), index), reverse=True)


def is_called_final(reply: str, mark: AnswerMark) -> bool:
    """Return whether the word "final" stands right before the mark, as in "Final answer:"."""
    return _line_before(reply, mark.start).lower().endswith(("final ", "final_"))


def listed_with(reply: str, marks: list[AnswerMark], index: int) -> list[str]:
    r"""Return the text of `marks[index]` and of all answers offered beside it, as in `\boxed{4} or \boxed{5}`."""
    first = last = index
    while first > 0 and _are_listed(reply, marks[first - 1], marks[first]):
        first -= 1
    while last + 1 < len(marks) and _are_listed(reply, marks[last], marks[last + 1]):
        last += 1
    texts = [mark.text for mark in marks[first : last + 1]]
    if guess := _FIRST_GUESS.search(_line_before(reply, marks[first].start)):
        texts.insert(0, guess[1])
    return texts + _guesses_after(reply, marks[last])


def final_part(truth: str) -> str:
    """Return the final answer in a ground truth that is a worked solution, or all of it if no answer is marked.

    Only the text after the last `####` is read. The marks, in order, are: the last box or closing `<answer>` tags, with
    any that are listed beside it; the first line after `####`; and "The answer is" opening any line but the first.
    """
    _, hashes, truth = truth.rpartition("####")
    enclosed = _boxes(truth) or (_tags(truth) if truth.endswith("</answer>") else None)
    if enclosed:
        return ", ".join(listed_with(truth, enclosed, len(enclosed) - 1))
    if hashes:
        return truth.strip().partition("\n")[0].strip()
    if "\nThe answer is" in truth:
        return truth.rpartition("\nThe answer is")[2].removeprefix(":").strip().removesuffix(".")
    return truth.strip()


def _is_retracted(reply: str, mark: AnswerMark) -> bool:
    is_enclosed = mark.kind in ("box", "tag")
    rest_of_line = 0 if is_enclosed else len(mark.text) - len(first_sentence(mark.text))
    return _RETRACTION.match(reply, mark.end - rest_of_line) is not None


def _guesses_after(reply: str, mark: AnswerMark) -> list[str]:
    """Return the unmarked guesses after a mark: "or 5", "though 5 is also possible", or a line that is only "5"."""
    after = reply[mark.end : mark.end + 200]
    found = [_SECOND_GUESS.match(after), _CONCEDED_GUESS.search(mark.text[-200:] + after)]
    position = 0
    while mark.kind not in ("box", "tag") and (line := _GUESS_ON_NEXT_LINE.match(after, position)):
        found.append(line)
        position = line.end()
    if position and after[position:].strip() and _WORD.search(after[:position].rpartition("\n")[2]):
        found.pop()  # words with text under them are a heading
    return [guess["guess"] for guess in found if guess]


def _are_listed(reply: str, first: AnswerMark, second: AnswerMark) -> bool:
    """Return whether two neighbouring marks belong to one list of answers, so that neither replaces the other."""
    between = reply[first.end : second.start]
    if len(between) > 60 or _CORRECTION.search(first.text[-20:]):
        return False
    if _ANOTHER_POSSIBILITY.search(between):
        return first.kind == second.kind
    if not _BETWEEN_LISTED.fullmatch(between):
        return first.kind == second.kind == "box" and _OR_IN_ONE_SENTENCE.fullmatch(between) is not None
    return first.kind == second.kind or re.search(rf"(?i)\b{HEDGE}", between) is not None


def _boxes(reply: str) -> list[AnswerMark]:
    if "box" not in reply:
        return []
    boxes, opened = list[AnswerMark](), list[re.Match[str]]()
    for token in _BOX_OR_BRACE.finditer(reply):
        if token["box"] or token[0] == "{":
            opened.append(token)
        elif token[0] == "}" and opened:
            opening = opened.pop()
            holds_a_box = bool(boxes) and boxes[-1].start > opening.start()
            if opening["box"] and not holds_a_box:
                boxes.append(AnswerMark("box", reply[opening.end() : token.start()], opening.start(), token.end()))
    boxes += [AnswerMark("box", found[1], *found.span()) for found in _BOX_WITHOUT_BRACES.finditer(reply)]
    return sorted(boxes, key=lambda box: box.start)[-_MOST_MARKS:]


def _tags(reply: str) -> list[AnswerMark]:
    if "<" not in reply:
        return []
    tags, opening = list[AnswerMark](), None
    for tag in _TAG.finditer(reply):
        if not (tag[1] or tag[2]):
            opening = tag
        elif opening is not None:
            tags.append(AnswerMark("tag", reply[opening.end() : tag.start()].strip(), opening.start(), tag.end()))
            opening = None
    return tags[-_MOST_MARKS:]


def _after_hashes(reply: str) -> Iterator[AnswerMark]:
    sections = _numbered_sections(reply)
    for hashes in list(_HASHES.finditer(reply))[-_MOST_MARKS:]:
        if hashes.start() in sections:
            continue
        text, end = _what_follows(reply, hashes.end())
        opens_a_line = not _line_before(reply, hashes.start()).strip()
        # GSM8K's mark is also Markdown's heading, which has words or numbering in it and text under it.
        heads_working = len(text.split()) > 2 and re.search(r"\d ?=", reply[end : end + _LONGEST_LINE])
        is_measure = _NUMBER_AND_UNIT.fullmatch(text) and not heads_working
        is_title = re.match(r"[1-9][.)](?!\d)", text) or (_WORD.search(text) and not is_measure)
        if not (_STEP_HEADING.match(text) or (opens_a_line and is_title and reply[end:].strip())):
            yield AnswerMark("hashes", text, hashes.start(), end)


def _numbered_sections(reply: str) -> set[int]:
    """Return the positions where `####` and a number are a Markdown heading, and not an answer.

    That is so for numbers that count up, and for years that come before any working.
    """
    headings = list(_NUMBERED_SECTION.finditer(reply)) if "####" in reply else []
    if not headings or not re.search(r"\d", reply[headings[-1].end() :]):
        return set()
    numbers = [int(heading[1]) for heading in headings]
    counts_up = len(numbers) > 1 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    are_years = all(1900 < number < 2100 for number in numbers) and not re.search(r"\d", reply[: headings[0].start()])
    return {heading.start() for heading in headings} if counts_up or are_years else set()


def _after_the_word_answer(reply: str) -> Iterator[AnswerMark]:
    if "answer" not in reply.lower() and "答案" not in reply:
        return
    for word in list(_ANSWER_WORD.finditer(reply))[-_MOST_MARKS:]:
        before = _line_before(reply, word.start())
        label = _LABEL_END.match(reply, word.end())
        if label is None and _HEADING_START.fullmatch(before):
            label = _HEADING_END.match(reply, word.end())
        opening = label or _PHRASE_END.match(reply, word.end())
        if opening is None or _NOT_ASSERTED.search(before) or _SPOKEN_OF.search(before):
            continue
        text, end = _what_follows(reply, opening.end())
        is_supposed = "would" in opening[0] and _CONDITION.search(before)
        is_tally = opening[0].startswith("s") and _TALLY.search(before) and re.search(r"\d", reply[end : end + 200])
        opens_steps = text.startswith("1") and _STEP_HEADING.match(text) and _SECOND_STEP.search(reply, end)
        if not (is_supposed or is_tally or opens_steps):
            yield AnswerMark("label" if label else "phrase", text, word.start(), end)


def _line_before(reply: str, position: int) -> str:
    return reply[max(position - 60, 0) : position].rpartition("\n")[2]


def _what_follows(reply: str, position: int) -> tuple[str, int]:
    """Return the next line, displayed formula or bulleted list from `position`, and the position where it ends."""
    window = reply[position : position + _LONGEST_LINE]
    rest = _LEADING_SPACE.sub("", window, count=1)
    skipped = window[: len(window) - len(rest)]
    start = position + len(skipped)
    if formula := _DISPLAY_MATH.match(rest):
        return formula[0], start + formula.end()
    lines, items = rest.split("\n"), list[str]()
    if "\n" in skipped:  # a list begins on a line of its own
        for line in lines:
            item = _LIST_ITEM.fullmatch(line)
            if item is None:
                break
            items.append(item[1])
    if items:
        return " or ".join(items), start + len("\n".join(lines[: len(items)]))
    line = lines[0].rstrip()
    return line, start + len(line)
