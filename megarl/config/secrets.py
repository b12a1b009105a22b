"""Keeping secrets out of all that megarl writes and shows.

A secret is a credential, or a text that `${env:NAME}` gave. Loading a recipe remembers its secrets for the life of the
process, since any later text may repeat one: a scorer's traceback, a tool's output, a library's error.
"""

import contextlib
import itertools
import json
import os
import re
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

from megarl.config.credentials import KeyPath, credentials_in, credentials_in_text, is_credential
from megarl.config.references import ENV_REFERENCE, EnvReferences, leaves, with_leaves
from megarl.errors import InputError

HIDDEN = "***"
_MASK = re.compile(rf"{re.escape(HIDDEN)}|\$\{{env:\w+\}}")
# Secrets under 4 characters are not searched for, since that would garble free text. Those under 8 are masked only
# where they stand as a whole word.
_SHORTEST, _SHORTEST_INSIDE_A_WORD = 4, 8
# Placeholders for a key, and words that megarl's own texts are full of.
_COMMON_WORDS = {"none", "null", "true", "false", "auto", "empty", "train", "test", "eval", "model", "data", "user"}
_MOST_CREDENTIALS = 1000  # in one recipe. Each is searched for in every text
_PLAIN_NAME = re.compile(r"[a-z_/-]*(@\d+)?")
_SCHEME = re.compile(r"(?i)^(bearer|basic|token) +")

_masks: dict[str, str] = {}  # what is shown in place of each spelling of each secret, the longest first


def remembered() -> Mapping[str, str]:
    """Return this process's secrets with their masks, to be passed to `remember` in another process."""
    return _masks


def remember(masks: Mapping[str, str]) -> None:
    """Register secrets with their masks. From now on `hide` replaces them, even where they are quoted or escaped."""
    global _masks
    added = {
        spelling: mask
        for secret, mask in masks.items()
        for spelling in _spellings(secret)
        if len(spelling) >= _SHORTEST and spelling.lower() not in _COMMON_WORDS and not _MASK.search(spelling)
    }
    # A new dictionary, since other threads may be reading the old one.
    _masks = dict(sorted((added | _masks).items(), key=lambda item: -len(item[0])))


def remember_text(text: str) -> None:
    """Register the credentials in one command-line argument, which an error may quote before it has been parsed."""
    remember(dict.fromkeys(itertools.islice(credentials_in_text(text), _MOST_CREDENTIALS), HIDDEN))


def remember_recipe(tree: Any, references: EnvReferences | None = None) -> None:
    """Register a recipe's secrets, so that `hide` masks them.

    They are its credentials, the values of the environment variables that it names, and the credentials in the
    environment, which the user's code may use.
    """
    names = [name for reference in (references or {}).values() for name in ENV_REFERENCE.findall(reference.written)]
    # A short number is a setting, not a secret.
    names = [name for name in names if not re.fullmatch(r"[\d.e+-]{0,7}", os.environ[name])]
    names += [name for place, name in leaves(tree) if place[-1:] == ("api_key_env",) and str(name) in os.environ]
    names += [
        name for name, text in os.environ.items() if len(text) >= _SHORTEST_INSIDE_A_WORD and is_credential(name, text)
    ]
    remember({os.environ[str(name)]: f"${{env:{name}}}" for name in names})
    credentials = {text: HIDDEN for _, text in credentials_in(tree)}
    if len(credentials) > _MOST_CREDENTIALS:
        raise InputError(f"the recipe has over {_MOST_CREDENTIALS} credentials; let your code read them from a file")
    remember(credentials)


def hide(text: str) -> str:
    """Return the text with every registered secret replaced by its mask."""
    for secret, mask in _masks.items():
        if secret in text:
            text = _with_mask(text, secret, mask)
    return text


def hide_in_name(name: str) -> str:
    """Mask secrets in a dictionary key or a metric's name.

    Programs look such names up, so one of plain lower-case words is kept even if a secret is such a word.
    """
    return name if _PLAIN_NAME.fullmatch(name) else hide(name)


def literal_credentials(tree: Any) -> dict[KeyPath, list[str]]:
    """Return the credentials that a recipe writes out literally, and not as `${env:NAME}`, by key path."""
    found: dict[KeyPath, list[str]] = {}
    for place, text in credentials_in(tree):
        if not _MASK.fullmatch(_SCHEME.sub("", text)):
            found.setdefault(place, []).append(text)
    return found


def masked(tree: Any) -> Any:
    """Return a copy of a recipe, or of part of one, with `***` in place of each credential, however short."""
    values, changes = dict(leaves(tree)), {}
    for place, texts in literal_credentials(tree).items():
        text = str(values[place])
        for secret in sorted(texts, key=len, reverse=True):
            text = _with_mask(text, secret, HIDDEN)
        changes[place] = text
    return with_leaves(tree, changes)


def hidden_everywhere(tree: Any) -> Any:
    """Return a copy of nested dictionaries and lists, with the secrets in every key and text masked."""
    if isinstance(tree, dict):
        return {
            hide_in_name(key) if isinstance(key, str) else key: hidden_everywhere(value) for key, value in tree.items()
        }
    if isinstance(tree, list | tuple):
        return list(map(hidden_everywhere, tree))
    return hide(tree) if isinstance(tree, str) else tree


def may_stand_for(shown: Any, value: Any) -> bool:
    """Return whether `shown`, a text with masks in it, could be `value` with its secrets hidden."""
    if not isinstance(shown, str) or not _MASK.search(shown) or isinstance(value, dict | list | None):
        return False
    (first, *middle, last), text = _MASK.split(shown), str(value)
    return text.startswith(first) and text.endswith(last) and all(part in text for part in middle)


@contextlib.contextmanager
def hiding_in_errors() -> Iterator[None]:
    """Hide secrets in the message of an exception that leaves the block, and in those of its causes."""
    try:
        yield
    except BaseException as raised:
        waiting: list[BaseException | None] = [raised]
        seen = set()
        while waiting:
            if (error := waiting.pop()) is not None and id(error) not in seen:
                seen.add(id(error))
                error.args = tuple(hide(part) if isinstance(part, str) else part for part in error.args)
                waiting += [error.__cause__, error.__context__, *getattr(error, "exceptions", ())]
        raise


def _with_mask(text: str, secret: str, mask: str) -> str:
    """Replace one secret with its mask. A short secret is replaced only where it stands as a whole word."""
    if len(secret) >= _SHORTEST_INSIDE_A_WORD:
        return text.replace(secret, mask)
    return re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", lambda _: mask, text)


def _spellings(secret: str) -> Iterator[str]:
    """Yield the forms in which a secret may appear in text: plain, escaped for Python or JSON, and URL-encoded."""
    for text in {secret.strip(), _SCHEME.sub("", secret.strip())}:
        yield from (text, repr(text)[1:-1], json.dumps(text)[1:-1], urllib.parse.unquote(text))
        yield urllib.parse.quote(text, safe="", errors="replace")
