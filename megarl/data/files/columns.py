"""Which of a file's columns holds what. Case, stray spaces and the usual other names make no difference."""

import functools
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from megarl.data.prompt_template import columns_in
from megarl.errors import InputError

Record = dict[str, Any]
VISUAL = ("images", "videos", "image", "video")
CHOICE_COLUMNS = tuple("abcdefghij")
# For each meaning: the name that wins, and then others of which a file may have one.
_PROMPT = ("prompt", "question", "problem", "query", "instruction", "input")
_ANSWER = ("answer", "ground_truth", "final_answer", "solution", "target", "label")
_RESPONSE = ("response", "completion", "output", "solution", "answer")
# For each meaning, the first of these that a file has.
_CONVERSATION = ("messages", "conversations", "conversation")
_ANSWER_KEYS = ("answerkey", "answer_key", "answers")  # of ARC and SQuAD
_BESIDE_A_PROMPT = {"system": ("system", "system_prompt"), "history": ("history",)}
_BESIDE_A_QUESTION = {"context": ("context", "passage", "article"), "choices": ("choices", "options")}
_FOR_RL = ("data_source", "agent_name", "reward_model", "extra_info", *VISUAL)
_FOR_SFT = ("tools", *VISUAL)
_KNOWN = {
    *(_PROMPT + _ANSWER + _RESPONSE + _CONVERSATION + _ANSWER_KEYS + _FOR_RL + _FOR_SFT),
    *(name for names in (_BESIDE_A_PROMPT | _BESIDE_A_QUESTION).values() for name in names),
}


def plain_name(name: str) -> str:
    head, dot, rest = name.replace("\ufeff", "").strip().partition(".")
    return re.sub(r"[\s-]+", "_", head.casefold()) + dot + rest


class Meanings(NamedTuple):
    """What the columns of one header are for."""

    of: dict[str, tuple[str, str]]  # by column: its meaning, and its key within that if it is one part
    unused: tuple[str, ...]
    in_template: dict[str, str]  # the column for each name in `data.prompt_template`

    def fields(self, record: Record) -> Record:
        """The values that have a meaning, under that meaning. `extra_info.level` goes inside `extra_info`."""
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
        return [name for name, (outer, _) in self.of.items() if outer in meanings]


@dataclass(frozen=True)
class Columns:
    """The names that the recipe gives, if any. In supervised data, `answer` names the response."""

    prompt: str | None = None
    answer: str | None = None
    supervised: bool = False
    template: str | None = None

    def knows(self, name: str) -> bool:
        return plain_name(name).partition(".")[0] in self._known or plain_name(name) in self._known

    @functools.cached_property
    def _known(self) -> set[str]:
        given = (self.prompt, self.answer, *columns_in(self.template or ""))
        return _KNOWN | {plain_name(name) for name in given if name}

    @functools.lru_cache(64)  # noqa: B019  (it has no state, and few instances)
    def meanings(self, names: tuple[str, ...]) -> Meanings:
        """Raises InputError."""
        header = _Header(names, self)
        in_template = {name: header.named(name, "data.prompt_template") for name in columns_in(self.template or "")}
        chosen = self._for_sft(header) if self.supervised else self._for_rl(header)
        chosen |= {meaning: header.first(usual) for meaning, usual in _BESIDE_A_PROMPT.items()}
        found = header.groups(_FOR_SFT if self.supervised else _FOR_RL)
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
        return Meanings(found, unused, in_template)

    def _for_sft(self, header: "_Header") -> dict[str, str | None]:
        """Beside `messages`, only the columns `prompt` and `response` can hold another kind of row."""
        pair = header.first(_PROMPT) and header.first(_RESPONSE)
        messages = None if self.prompt or self.template else header.first(_CONVERSATION[:1] if pair else _CONVERSATION)
        if messages:
            response = header.choose("answer", self.answer, _RESPONSE[:1])
            return {"messages": messages, "prompt": header.first(_PROMPT[:1]), "response": response}
        response = header.choose("answer", self.answer, _RESPONSE) or header.first((*_ANSWER_KEYS, "target"))
        return self._prompt(header) | {"response": response}

    def _for_rl(self, header: "_Header") -> dict[str, str | None]:
        """A row's `ground_truth` wins over `reward_model.ground_truth`, that over `answer`, and that over the rest."""
        prompt = self._prompt(header)
        if self.answer and not self.answer.startswith("reward_model."):
            return {"ground_truth": header.choose("answer", self.answer, ())} | prompt
        if any(name.startswith("reward_model") for name in header.plain):
            return {"answer": header.first(_ANSWER)} | prompt
        both = header.plain.keys() >= set(_ANSWER[:2])  # of those two, neither wins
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
    def __init__(self, names: tuple[str, ...], columns: Columns) -> None:
        self._names, self.plain = names, dict[str, str]()
        for name in names:
            first = self.plain.setdefault(plain_name(name), name)
            if first != name and columns.knows(name):
                raise InputError(f"the columns {first!r} and {name!r} have the same name")

    def first(self, usual: tuple[str, ...]) -> str | None:
        return next((self.plain[name] for name in usual if name in self.plain), None)

    def named(self, name: str, key: str) -> str:
        if plain_name(name) not in self.plain:
            literal = ". For a literal brace, write it twice" if key == "data.prompt_template" else ""
            raise InputError(
                f"there is no column {name!r}, which {key} names; the row has {', '.join(self._names)}{literal}"
            )
        return self.plain[plain_name(name)]

    def choose(self, what: str, given: str | None, usual: tuple[str, ...]) -> str | None:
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
        """The columns with these names, whole or in parts such as `extra_info.level`."""
        found = {}
        for plain, name in self.plain.items():
            outer, _, inner = plain.partition(".")
            if outer in outer_names:
                if inner and outer in self.plain:
                    raise InputError(f"the column {name!r} stands beside {self.plain[outer]!r}; keep one")
                found[name] = outer, inner
        return found
