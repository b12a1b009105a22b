"""`${env:NAME}` in a recipe: filling it in from the environment, and putting it back for the run's `config.yaml`."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from megarl.config.credentials import KeyPath
from megarl.errors import InputError

ENV_REFERENCE = re.compile(r"\$\{env:([A-Za-z_]\w*)\}", re.ASCII)
MAX_VARIABLE_CHARS = 1 << 20  # the most text that environment variables may add to one recipe


class EnvReference(NamedTuple):
    """A recipe value that uses `${env:NAME}`: the text as it was written, and the value that it came to."""

    written: str  # as in `${env:DATA}/train.jsonl`
    value: Any


EnvReferences = Mapping[KeyPath, EnvReference]


def leaves(tree: Any, place: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the key path and the value of everything in a nested tree that is neither a dictionary nor a list."""
    if isinstance(tree, dict | list | tuple):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(value, (*place, key))
    else:
        yield place, tree


def with_leaves(tree: Any, changes: Mapping[KeyPath, Any], place: KeyPath = ()) -> Any:
    """Return a copy of a nested tree in which the values at the key paths in `changes` are replaced."""
    if isinstance(tree, dict):
        return {key: with_leaves(value, changes, (*place, key)) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [with_leaves(value, changes, (*place, index)) for index, value in enumerate(tree)]
    return changes.get(place, tree)


def find_env_references(tree: Any) -> EnvReferences:
    """Find each `${env:NAME}` in a recipe, and return the filled-in texts by key path.

    Raises InputError if a variable is not set.
    """
    found, added = {}, 0
    for place, text in leaves(tree):
        if not isinstance(text, str) or "${env:" not in text:
            continue
        key, names = ".".join(map(str, place)), ENV_REFERENCE.findall(text)
        if len(names) != text.count("${env:"):
            raise InputError(f"{key} has a reference that is not of the form ${{env:NAME}}; there are no defaults")
        for name in names:
            if name not in os.environ:
                raise InputError(f"{key} refers to ${{env:{name}}}, which is not set; export {name} before the command")
            added += len(os.environ[name])
        if added > MAX_VARIABLE_CHARS:
            raise InputError(f"{key}: the recipe's variables are over the limit of {MAX_VARIABLE_CHARS >> 20} MiB")
        found[place] = EnvReference(text, ENV_REFERENCE.sub(lambda match: os.environ[match[1]], text))
    return found


def traced_env_references(references: EnvReferences, resolved: Any) -> EnvReferences:
    """Return the `${env:NAME}` references again, keyed by where they ended up in the validated recipe.

    Validation may have turned a text into a number, a list or a longer path, and the critic inherits from the actor.
    """
    values, found = dict(leaves(resolved)), {}
    by_keys: dict[KeyPath, list[KeyPath]] = {}
    for place in values:
        by_keys.setdefault(_shorthand(place), []).append(place)
    for given, (written, text) in references.items():
        alike = by_keys.get(_shorthand(given), [])
        for place in [place for place in alike if _as_text(place) == _as_text(given)] or alike:
            value = values[place]
            before, filled, after = value.rpartition(text) if isinstance(value, str) and text else ("", "", "")
            found[place] = EnvReference(before + written + after if filled else written, value)
    for (section, *rest), reference in list(found.items()):
        if section == "actor" and values.get(inherited := ("critic", *rest)) == reference.value:
            found.setdefault(inherited, reference)
    return found


def with_env_references(resolved: Any, references: EnvReferences) -> Any:
    """Return the resolved recipe with each `${env:NAME}` put back, except where the value has since been replaced."""
    values, changes = dict(leaves(resolved)), {}
    for place, (written, value) in references.items():
        now = values.get(place)
        if now == value:
            changes[place] = written
        elif isinstance(now, str) and isinstance(value, str) and value and now.startswith(value):
            changes[place] = written + now.removeprefix(value)
    return with_leaves(resolved, changes)


def _as_text(place: KeyPath) -> KeyPath:
    """Return a key path with every key as text, as JSON would leave it."""
    return tuple(map(str, place))


def _shorthand(place: KeyPath) -> KeyPath:
    """Return a form of a key path that is the same for every way to write that key.

    One item may stand for a list, and a plain string for a tool's `use`.
    """
    keys = tuple(key for key in _as_text(place) if key != "0")
    return keys[:-1] if keys[0] == "agent" and keys[-1] == "use" and len(keys) <= 4 else keys
