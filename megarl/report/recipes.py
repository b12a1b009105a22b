"""The recipes of the runs in a report, without their secrets, and the keys in which they differ."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from megarl.config import secrets, yaml_text
from megarl.config.credentials import KeyPath
from megarl.config.schema import Recipe
from megarl.errors import InputError, shortened

_LONGEST_VALUE, _SECTION = 300, "{...}"
_ALWAYS_DIFFERENT = ("run", "dir")


class ShownRecipe(NamedTuple):
    text: str
    keys: dict[KeyPath, str]  # each value as JSON


def read_recipe(config: Path) -> ShownRecipe:
    """Read a run's recipe, and remember its secrets, so that they are hidden wherever else they appear.

    If the file cannot be parsed, its secrets cannot be found, so the result is empty.
    """
    try:
        tree = yaml_text.read(config)
        secrets.remember_recipe(tree)
        if secrets.literal_credentials(tree):
            tree = secrets.masked(tree)
            text = yaml_text.dump(tree)
        else:
            text = config.read_text("utf-8", errors="replace")
        return ShownRecipe(text, dict(_flattened(_with_defaults(tree, Recipe), ())) if isinstance(tree, dict) else {})
    except (InputError, OSError, ValueError):
        return ShownRecipe("", {})


def differences(recipes: Sequence[ShownRecipe]) -> dict[str, list[str]]:
    """Return each key whose value is not the same in all recipes, with its value in each, or `?` for an unread one.

    A section that is null in some recipes is one difference, and its keys are compared only among the others. If one of
    several recipes could not be read, the first entry says which.
    """
    read = [recipe.keys for recipe in recipes if recipe.keys]
    names = dict.fromkeys(name for keys in read for name in keys if name != _ALWAYS_DIFFERENT)
    states = ["read" if recipe.keys else "missing or unreadable" for recipe in recipes]
    unread = {"config.yaml": states} if len(recipes) > max(len(read), 1) else {}
    return unread | {
        secrets.hide(".".join(map(str, name))): [
            shortened(secrets.hide(recipe.keys.get(name, "null")), _LONGEST_VALUE) if recipe.keys else "?"
            for recipe in recipes
        ]
        for name in names
        if len({keys.get(name, "null") for keys in read if _has_section_of(keys, name)}) > 1
    }


def _has_section_of(keys: dict[KeyPath, str], name: KeyPath) -> bool:
    return len(name) == 1 or keys.get(name[:-1]) == _SECTION


def _with_defaults(tree: dict[Any, Any], section: type[BaseModel]) -> dict[Any, Any]:
    """Give a recipe from an earlier release the defaults of the keys that were added since."""
    filled = dict(tree)
    for name, field in section.model_fields.items():
        if name not in tree and not field.is_required():
            filled[name] = to_jsonable_python(field.get_default(call_default_factory=True))
        for kind in (field.annotation, *get_args(field.annotation)):
            is_section = isinstance(kind, type) and issubclass(kind, BaseModel)
            if is_section and isinstance(tree.get(name), dict) and get_origin(field.annotation) is not dict:
                filled[name] = _with_defaults(tree[name], cast(type[BaseModel], kind))
    return filled


def _flattened(section: dict[Any, Any], place: KeyPath) -> Iterator[tuple[KeyPath, str]]:
    for name, value in section.items():
        if isinstance(value, dict):
            yield (*place, name), _SECTION
            yield from _flattened(value, (*place, name))
        else:
            yield (*place, name), json.dumps(value, ensure_ascii=False, default=str)
