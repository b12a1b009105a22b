"""Which of a file's columns holds what. Case, stray spaces and the usual other names make no difference."""

import functools
import re
from dataclasses import dataclass
from typing import Any

from megarl.errors import InputError

Record = dict[str, Any]
VISUAL = ("images", "videos", "image", "video")
# For each meaning: the name that wins, and then others of which a file may have one.
_PROMPT = ("prompt", "question", "problem", "query", "instruction", "input")
_ANSWER = ("answer", "ground_truth", "final_answer", "solution", "target", "label")
_RESPONSE = ("response", "completion", "output", "solution", "answer")
_OTHERS = ("messages", "system", "tools", "data_source", "agent_name", "reward_model", "extra_info", *VISUAL)
_KNOWN = {*_PROMPT, *_ANSWER, *_RESPONSE, *_OTHERS}


def plain_name(name: str) -> str:
    head, dot, rest = name.replace("\ufeff", "").strip().partition(".")
    return re.sub(r"[\s-]+", "_", head.casefold()) + dot + rest


@dataclass(frozen=True)
class Columns:
    """The names that the recipe gives, if any. In supervised data, `answer` names the response."""

    prompt: str | None = None
    answer: str | None = None
    supervised: bool = False

    def knows(self, name: str) -> bool:
        plain, given = plain_name(name), (plain_name(own) for own in (self.prompt, self.answer) if own)
        return plain.partition(".")[0] in _KNOWN or plain in given

    def renamed(self, record: Record) -> Record:
        """Only what has a meaning, under its usual name. `extra_info.level` goes inside `extra_info`."""
        found: Record = {}
        for name, (outer, inner) in self.meanings(tuple(record)).items():
            if (value := record[name]) is not None:
                if inner:
                    found.setdefault(outer, {})[inner] = value
                else:
                    found[outer] = value
        return found

    @functools.lru_cache(64)  # noqa: B019  (it has no state, and few instances)
    def meanings(self, names: tuple[str, ...]) -> dict[str, tuple[str, str]]:
        """Raises InputError."""
        plain: dict[str, str] = {}
        for name in filter(self.knows, names):
            if (first := plain.setdefault(plain_name(name), name)) != name:
                raise InputError(f"the columns {first!r} and {name!r} have the same name")
        found = {}
        for own, name in plain.items():
            outer, _, inner = own.partition(".")
            if outer in _OTHERS:
                if inner and outer in plain:
                    raise InputError(f"the column {name!r} stands beside {plain[outer]!r}; keep one")
                found[name] = (outer, inner)
        if self.prompt and self.supervised and "messages" in plain:
            del found[plain["messages"]]
        if self.supervised:
            most = 1 if "messages" in plain else None  # beside messages, other names mean nothing
            chosen = {"prompt": _choose("prompt", self.prompt, _PROMPT[:most], plain, names)}
            chosen["response"] = _choose("answer", self.answer, _RESPONSE[:most], plain, names)
        else:
            chosen = {"prompt": _choose("prompt", self.prompt, _PROMPT, plain, names)} | self._answer(plain, names)
        return found | {name: (meaning, "") for meaning, name in chosen.items() if name}

    def _answer(self, plain: dict[str, str], names: tuple[str, ...]) -> dict[str, str | None]:
        """A row's `ground_truth` wins over `reward_model.ground_truth`, and that over its `answer`."""
        if self.answer and not self.answer.startswith("reward_model."):
            return {"ground_truth": _choose("answer", self.answer, (), plain, names)}
        if any(own.startswith("reward_model") for own in plain):
            return {"answer": next((plain[own] for own in _ANSWER if own in plain), None)}
        usual = ("", *_ANSWER[:2]) if plain.keys() >= set(_ANSWER[:2]) else _ANSWER  # of those two, neither wins
        return {"answer": _choose("answer", None, usual, plain, names)}


def _choose(
    what: str, given: str | None, usual: tuple[str, ...], plain: dict[str, str], names: tuple[str, ...]
) -> str | None:
    key = f"data.{what}_column"
    if given:
        if plain_name(given) not in plain:
            raise InputError(f"there is no column {given!r}, which {key} names; the row has {', '.join(names)}")
        return plain[plain_name(given)]
    found = [plain[name] for name in usual if name in plain]
    if len(found) > 1 and usual[0] not in plain:
        raise InputError(f"{found[0]!r} and {found[1]!r} could each be the {what}; name one with {key}")
    return found[0] if found else None
