"""Detecting which of a recipe's values are credentials, mostly from the names that they are given under."""

import functools
import re
from collections.abc import Iterator
from typing import Any, Literal

KeyPath = tuple[Any, ...]  # the keys and list indexes that lead to a value

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_CERTAIN = re.compile(
    r"pass(words?|wd|phrase)|secrets?$|secret (access )?key|credential|authorization"
    r"|\bcookies?\b|\bbearer\b|\bjwt\b|connection string"
    r"|(api|access|private|license|subscription|auth|encryption|signing|master) ?keys?\b"
    r"|(api|access|auth|refresh|session|hf|hub|bot) ?token\b|^token$|\bo?auth$"
)
_POSSIBLE = re.compile(r"(key|token)$|\b(keys|pwd|pass|pat|sig|signature|dsn|webhook)$|\b(secrets?|auth)\b")
_ABOUT_ONE = re.compile(r"\b(env|var|variable|file|path|dir|name|url|type|mode|length|len|weight|penalty|ttl)$")
_OF_A_MODEL = re.compile(
    r"\b(eos|bos|pad|unk|sep|cls|mask|stop|end|start|special|image|video|per|max|min|next|first|last) token$"
    r"|\b(prompt|answer|response|label|input|output|fn|sort|cache|column|field|metric|score|reward|public) keys?$"
    r"|^pwd$"
)
_NOT_A_KEY = re.compile(r"[a-z_./]*|.{0,7}|[<\[].*|(?!Bearer |Basic )\S*\s.*", re.DOTALL)  # a name, a tag, or prose
_NAMED_BY_USERS = (("reward", "terms"), ("agent", "loops"))

_NAME = r"(?<![\w.-])([\w.-]{1,100}+)"
_ASSIGNMENTS = (
    re.compile(rf"{_NAME}="),
    re.compile(rf"(?<!\S)(?=--){_NAME} ++(?!-)"),
    re.compile(rf"""(?:^|[{{,"'] ?){_NAME}["']?: ?"""),
)
_VALUE = re.compile(r"""(?:(?:Bearer|Basic|Token) )?(?:"([^"]+)|'([^']+)|([^\s"'&,{}\[\]]+))""")
_USER_INFO = re.compile(r"://(?:(?:\$\{env:\w+\}|[^\s/:@])*+:)?([^\s/]+)@")
_WELL_KNOWN = re.compile(
    r"(?<![\w/-])(?:Bearer ([\w.~+/=-]{12,}+)|(sk-(?=[\w-]{0,40}[A-Z]|[0-9a-f]{32})[\w-]{12,}+|(?:hf|ghp)_[^\W_]{30,}+"
    r"|xoxb-[\w-]{12,}+))"
)
_IN_QUERY = re.compile(r"[?&](?:key|sig|code)=([^\s&#\"']+)")


@functools.lru_cache(4096)
def _likelihood(name: str) -> Literal["no", "possible", "certain", "variable"]:
    """Return how likely a name is to be a credential's.

    "variable" is for `api_key_env`, which should hold the name of an environment variable, and not the key.
    """
    words = " ".join(_WORD.findall(name.rpartition(".")[2][-200:])).lower()
    if words == "api key env":
        return "variable"
    if _ABOUT_ONE.search(words) or _OF_A_MODEL.search(words):
        return "no"
    if _CERTAIN.search(words):
        return "certain"
    return "possible" if _POSSIBLE.search(words) else "no"


def is_credential(name: object, value: Any) -> bool:
    """Return whether a named value is a credential.

    `api_key` always is one and `max_tokens` never. `judge_key` is one if its value looks like a key, and `api_key_env`
    only if its value cannot be a variable's name.
    """
    if value is None or isinstance(value, bool) or not isinstance(name, str):
        return False
    likelihood = _likelihood(name)
    if likelihood == "variable":  # the key itself is easily given in place of its variable's name
        return isinstance(value, str) and not value.isidentifier()
    if likelihood == "possible":
        texts = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]
        return not all(map(_NOT_A_KEY.fullmatch, texts))
    return likelihood == "certain"


def credentials_in_text(text: str) -> Iterator[str]:
    """Yield the credentials that are embedded in a text.

    Examples are `https://user:PASSWORD@host`, `?token=TOKEN`, `--api-key KEY` and `Authorization: Bearer KEY`.
    """
    if "://" in text:
        yield from (*_USER_INFO.findall(text), *_IN_QUERY.findall(text))
    yield from (bearer or key for bearer, key in _WELL_KNOWN.findall(text))
    for pattern in _ASSIGNMENTS:
        searched = 0  # no value is read twice, or `token=token=...` would take quadratic time
        for name in pattern.finditer(text):
            if name.end() > searched and _likelihood(name[1]) != "no" and (given := _VALUE.match(text, name.end())):
                value, searched = given[1] or given[2] or given[3], given.end()
                if not value.startswith("$") and is_credential(name[1], value):
                    yield value


def credentials_in(tree: Any, place: KeyPath = (), whole: bool = False) -> Iterator[tuple[KeyPath, str]]:
    """Yield each credential in nested dictionaries and lists, with the key path of the value that holds it.

    With `whole`, every value in `tree` counts as a credential, because a key above it names one.
    """
    if isinstance(tree, dict):
        for key, value in tree.items():
            # A tool's schema describes arguments to the model, and one may be called `password`.
            if key != "tool_schema":
                named = place not in _NAMED_BY_USERS and is_credential(key, value)
                yield from credentials_in(value, (*place, key), whole or named)
    elif isinstance(tree, list | tuple):
        for index, (before, value) in enumerate(zip([None, *tree], tree, strict=False)):
            follows_flag = isinstance(before, str) and re.fullmatch(r"--?[\w-]+", before) and str(value)[:1] != "-"
            follows_name = len(tree) == 2 and isinstance(before, str) and before.lower() == "authorization"
            named = bool(follows_flag or follows_name) and is_credential(before, value)
            yield from credentials_in(value, (*place, index), whole or named)
    elif whole and tree not in (None, "") and not isinstance(tree, bool):
        yield place, str(tree)
    elif isinstance(tree, str):
        yield from ((place, text) for text in credentials_in_text(tree))
