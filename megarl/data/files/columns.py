"""Mapping a data file's column names to their meanings (prompt, answer and so on), ignoring case and stray spaces."""

import functools
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from megarl.data.images.reader import ImageReader
from megarl.data.prompt_template import columns_in
from megarl.errors import InputError

Record = dict[str, Any]
VIDEO, AUDIO = ("videos", "video"), ("audios", "audio")
_IMAGES = ("images", "image")
CHOICE_COLUMNS = tuple("abcdefghij")
# The column names for each meaning. The first name wins. Without it, a file may have only one of the others.
_PROMPT = ("prompt", "question", "problem", "query", "instruction", "input")
_ANSWER = ("answer", "ground_truth", "final_answer", "solution", "target", "label")
_RESPONSE = ("response", "completion", "output", "solution", "answer")
# For these meanings, the first name that a file has is used.
_CONVERSATION = ("messages", "conversations", "conversation")
_ANSWER_KEYS = ("answerkey", "answer_key", "answers")  # of ARC and SQuAD
_BESIDE_A_PROMPT = {"system": ("system", "system_prompt"), "history": ("history",)}
_BESIDE_A_QUESTION = {"context": ("context", "passage", "article"), "choices": ("choices", "options")}
_FOR_RL = ("data_source", "agent_name", "reward_model", "extra_info", *VIDEO)
_FOR_SFT = ("tools", *VIDEO)
_SIDES = {
    "chosen": ("chosen", "chosen_response", "response_chosen", "text_chosen", "preferred"),
    "rejected": ("rejected", "rejected_response", "response_rejected", "text_rejected", "dispreferred"),
}
_KNOWN = {
    *(_PROMPT + _ANSWER + _RESPONSE + _CONVERSATION + _ANSWER_KEYS + _FOR_RL + _FOR_SFT),
    *(name for names in (_BESIDE_A_PROMPT | _BESIDE_A_QUESTION).values() for name in names),
}


def plain_name(name: str) -> str:
    """Normalise a column name: lower case, with underscores for spaces and dashes.

    What follows a dot is kept as it is.
    """
    head, dot, rest = name.replace("\ufeff", "").strip().partition(".")
    return re.sub(r"[\s-]+", "_", head.casefold()) + dot + rest


class ColumnMeanings(NamedTuple):
    """The meaning of each column in one header, such as "prompt" or "answer"."""

    # By column: its meaning, and the key after the dot in a name like `extra_info.level`.
    of: dict[str, tuple[str, str]]
    unused: tuple[str, ...]
    in_template: dict[str, str]  # the column for each name in `data.prompt_template`

    def fields(self, record: Record) -> Record:
        """Return a record's values keyed by meaning, without missing ones.

        `extra_info.level` goes inside `extra_info`.
        """
        found: Record = {}
        for name, (outer, inner) in self.of.items():
            value = record[name]
            if value is None or value != value:  # pandas writes a gap as NaN
                continue
            if inner:
                found.setdefault(outer, {})[inner] = value
            else:
                found[outer] = value
        return found

    def columns_for(self, *meanings: str) -> list[str]:
        """Return the names of the columns that have any of these meanings."""
        return [name for name, (outer, _) in self.of.items() if outer in meanings]


@dataclass(frozen=True)
class Columns:
    """The recipe's settings for reading columns: the prompt's and the answer's names, or a prompt template.

    In supervised data, `answer` names the response's column.
    """

    prompt: str | None = None
    answer: str | None = None
    supervised: bool = False
    template: str | None = None
    default_source: str = "default"  # the `data_source` of rows that have none
    pairs: bool = False  # supervised data with a chosen and a rejected answer in the place of the response
    prompt_is_optional: bool = False  # an environment gives the first message, so a row without one has an empty text
    image: str | None = None
    reader: ImageReader | None = None  # of images, if the run takes any

    @property
    def image_names(self) -> tuple[str, ...]:
        """The names, as `plain_name` normalises them, of the columns that may hold a row's images."""
        return (plain_name(self.image),) if self.image else _IMAGES

    def knows(self, name: str) -> bool:
        """Return whether a column name is one that megarl recognises, or that the recipe names."""
        return plain_name(name).partition(".")[0] in self._known or plain_name(name) in self._known

    @functools.cached_property
    def _known(self) -> set[str]:
        given = (self.prompt, self.answer, *columns_in(self.template or ""))
        sides = {name for names in _SIDES.values() for name in names} if self.pairs else set()
        seed = {"seed"} if self.prompt_is_optional else set()
        media = {*self.image_names, *(AUDIO if self.reader else ())}
        return _KNOWN | sides | seed | media | {plain_name(name) for name in given if name}

    @functools.lru_cache(64)  # noqa: B019  (it has no state, and few instances)
    def meanings(self, names: tuple[str, ...]) -> ColumnMeanings:
        """Decide what each of a header's columns means. Raises InputError if one is missing or ambiguous."""
        header = _Header(names, self)
        in_template = {name: header.named(name, "data.prompt_template") for name in columns_in(self.template or "")}
        chosen = self._for_sft(header) if self.supervised else self._for_rl(header)
        chosen |= {meaning: header.first(usual) for meaning, usual in _BESIDE_A_PROMPT.items()}
        found = header.groups(_FOR_SFT if self.supervised else _FOR_RL)
        found |= {header.plain[name]: ("images", "") for name in self.image_names if name in header.plain}
        # A column called `prompt`, or one that the recipe names, is the whole prompt.
        if chosen.get("prompt") not in (None, header.first(("prompt",))) and not self.prompt:
            chosen |= {meaning: header.first(usual) for meaning, usual in _BESIDE_A_QUESTION.items()}
            if chosen["choices"] is None and header.first(("a",)) and header.first(("b",)):
                found |= {
                    header.plain[name]: ("choices", name.upper()) for name in CHOICE_COLUMNS if name in header.plain
                }
        for meaning, name in chosen.items():
            if name is not None and name not in found:
                found[name] = meaning, ""
        unused = tuple(name for name in names if name not in found and name not in in_template.values())
        return ColumnMeanings(found, unused, in_template)

    def _for_sft(self, header: "_Header") -> dict[str, str | None]:
        """Choose the columns of SFT data, by meaning.

        In a file with `messages`, a row of the other kind is read only from columns named `prompt` and `response`.
        """
        if self.pairs:
            return self._prompt(header) | {side: header.first(names) for side, names in _SIDES.items()}
        pair = header.first(_PROMPT) and header.first(_RESPONSE)
        messages = None if self.prompt or self.template else header.first(_CONVERSATION[:1] if pair else _CONVERSATION)
        if messages:
            response = header.choose("answer", self.answer, _RESPONSE[:1])
            return {"messages": messages, "prompt": header.first(_PROMPT[:1]), "response": response}
        response = header.choose("answer", self.answer, _RESPONSE) or header.first((*_ANSWER_KEYS, "target"))
        return self._prompt(header) | {"response": response}

    def _for_rl(self, header: "_Header") -> dict[str, str | None]:
        """Choose the columns of RL data, by meaning.

        For the ground truth, the column that the recipe names wins over `reward_model.ground_truth`, that over
        `answer`, and that over the rest.
        """
        prompt = self._prompt(header)
        if self.answer and not self.answer.startswith("reward_model."):
            return {"ground_truth": header.choose("answer", self.answer, ())} | prompt
        if any(name.startswith("reward_model") for name in header.plain):
            return {"answer": header.first(_ANSWER)} | prompt
        both = header.plain.keys() >= set(_ANSWER[:2])  # a file with both `answer` and `ground_truth` is ambiguous
        if answer := header.choose("answer", None, ("", *_ANSWER[:2]) if both else _ANSWER):
            return {"answer": answer} | prompt
        conversation = () if "messages" in prompt else _CONVERSATION
        return prompt | {"reference": header.first(_ANSWER_KEYS + _RESPONSE + conversation)}

    def _prompt(self, header: "_Header") -> dict[str, str | None]:
        if self.template:
            return {}
        asked = [name for name in _PROMPT if name in header.plain]
        if not self.prompt and asked == ["instruction", "input"]:
            return {"prompt": header.plain["instruction"], "input": header.plain["input"]}
        name = header.choose("prompt", self.prompt, _PROMPT) or header.first(_CONVERSATION)
        return {"messages" if name and plain_name(name) in _CONVERSATION else "prompt": name}


class _Header:
    """A file's column names, for looking up by their normalised form."""

    def __init__(self, names: tuple[str, ...], columns: Columns) -> None:
        self._names, self.plain = names, dict[str, str]()
        for name in names:
            first = self.plain.setdefault(plain_name(name), name)
            if first != name and columns.knows(name):
                raise InputError(f"the columns {first!r} and {name!r} have the same name")

    def first(self, usual: tuple[str, ...]) -> str | None:
        """Return the file's own name for the first of these columns that it has, or None."""
        return next((self.plain[name] for name in usual if name in self.plain), None)

    def named(self, name: str, key: str) -> str:
        """Return the file's own name for a column that the recipe's `key` names. Raises InputError if it is missing."""
        if plain_name(name) not in self.plain:
            literal = ". For a literal brace, write it twice" if key == "data.prompt_template" else ""
            raise InputError(
                f"there is no column {name!r}, which {key} names; the row has {', '.join(self._names)}{literal}"
            )
        return self.plain[plain_name(name)]

    def choose(self, what: str, given: str | None, usual: tuple[str, ...]) -> str | None:
        """Return the column that the recipe gives, or else a usual one. Raises InputError if that is ambiguous."""
        if given:
            return self.named(given, f"data.{what}_column")
        found = [self.plain[name] for name in usual if name in self.plain]
        if len(found) > 1 and usual[0] not in self.plain:
            joining = ", or join them with data.prompt_template" if what == "prompt" else ""
            raise InputError(
                f"{found[0]!r} and {found[1]!r} could each be the {what}; name one with data.{what}_column{joining}"
            )
        return found[0] if found else None

    def groups(self, outer_names: tuple[str, ...]) -> dict[str, tuple[str, str]]:
        """Return the columns with these names or with parts of them, such as `extra_info.level`, as (name, part)."""
        found = {}
        for plain, name in self.plain.items():
            outer, _, inner = plain.partition(".")
            if outer in outer_names:
                if inner and outer in self.plain:
                    raise InputError(f"the column {name!r} stands beside {self.plain[outer]!r}; keep one")
                found[name] = outer, inner
        return found
