"""Loading a recipe: reading its YAML, applying `key=value` overrides, checking it, and explaining what is wrong."""

import fnmatch
import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from megarl.config import pickled, secrets, yaml_text
from megarl.config.checks import NO_DATA, Command, check_recipe
from megarl.config.credentials import credentials_in_text, is_credential
from megarl.config.limits import MAX_CODE_BYTES, MAX_PICKLE_BYTES, check_size, plain_copy
from megarl.config.plugins import is_module_name
from megarl.config.references import EnvReferences, find_env_references, traced_env_references, with_leaves
from megarl.config.schema import Recipe
from megarl.config.trackers import TRACKERS
from megarl.errors import InputError, did_you_mean, located, shortened

_PACKAGE = Path(__file__).resolve().parents[1]
RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "yaml"

# The keys that hold paths. A `*` stands for each member of a list or mapping.
_INPUT_KEYS = (
    "data.train.*",
    "data.val.*",
    "model.path",
    "model.chat_template",
    "model.megatron_weights",
    "critic.path",
    "reference.path",
    "teacher.path",
    "teacher.by_source.*",
    "reward.model",
    "run.replay",
    "sandbox.python",
    "agent.verifiers.python",
)
_OUTPUT_KEYS = ("run.dir", "run.prometheus_targets")
_ARGUMENT_KEYS = ("agent.command.*", "agent.tools.*.mcp.*")
FUNCTION_KEYS = (
    *("reward.function", "reward.terms.*.function", "reward.judge.parse", "algorithm.advantage", "algorithm.loss"),
    *("agent.tools.*.use", "agent.interactions.*.use", "agent.loops.*", "agent.loop", "agent.parser"),
    *("agent.env", "data.sampler", "data.generator"),
)
_TEXT_KEYS = (
    "data.train",
    "data.val",
    "data.prompt_column",
    "data.answer_column",
    "data.image_column",
    "data.image_store",
    "data.default_source",
    *(f"run.{tracker}.{key}" for tracker in TRACKERS for key in ("project", "name")),
    "reward.judge.model",
    *_INPUT_KEYS,
    *_OUTPUT_KEYS,
    *FUNCTION_KEYS,
)
# A `\n` that a shell has left as two characters, unless it begins one of LaTeX's commands.
_LINE_BREAK = re.compile(r"\\n(?!(?:abla|e|eq|eg|ewline|i|mid|ot|otin|u)\b)")
_LONGEST_QUOTE = 300  # characters of a value that a message repeats
_ALTERNATIVES = {"run.steps": ("run.epochs", "run.max_epochs"), "run.epochs": ("run.steps", "run.max_epochs")}


def load_recipe(
    source: str | Mapping[str, Any],
    overrides: Sequence[str] = (),
    command: Command = "train",
    amend: Callable[[dict[str, Any]], None] | None = None,
) -> Recipe:
    """Read a recipe, apply the overrides in order, check it for `command`, and resolve its paths.

    `source` is a YAML file, the name of a shipped recipe, or nested dictionaries. Later overrides win. `amend` may
    then change the keys in place, before they are checked.
    """
    with secrets.hiding_in_errors():
        path = _find(source) if isinstance(source, str) else None
        tree = _read(path) if path else plain_copy(source)
        for override in overrides:
            apply_override(tree, override)
        if amend is not None:
            amend(tree)
        tree, references = _with_env_values(plain_copy(tree))
        recipe = build_recipe(tree, command)
        overridden = {key for override in overrides for key in _keys_set_by(override)}
        recipe = _with_absolute_paths(recipe, path.parent if path else Path(), overridden)
        return (
            recipe.referring_to(traced_env_references(references, recipe.model_dump(mode="json")))
            if references
            else recipe
        )


def check_values(tree: dict[str, Any]) -> None:
    """Raise InputError if the schema refuses a value. Values that `${env:NAME}` will give are not checked.

    The checks between sections, which `check_recipe` does, are left out.
    """
    tree = plain_copy(tree)
    secrets.remember_recipe(tree)
    try:
        Recipe.model_validate({"model": {}, "data": {}, **tree})
    except ValidationError as error:
        if found := [fault for fault in error.errors() if not _awaits_a_variable(fault)]:
            raise _refusal(found) from None


def _awaits_a_variable(error: ErrorDetails) -> bool:
    return error["type"] != "extra_forbidden" and isinstance(error["input"], str) and "${env:" in error["input"]


def _with_env_values(tree: dict[str, Any]) -> tuple[dict[str, Any], EnvReferences]:
    """Replace each `${env:NAME}` with its value, and return the recipe and the references that it had.

    The recipe's secrets are remembered, so that no message shows them.
    """
    references = find_env_references(tree)
    tree = with_leaves(tree, {place: reference.value for place, reference in references.items()})
    secrets.remember_recipe(tree, references)
    return tree, references


def build_recipe(tree: dict[str, Any], command: Command = "train") -> Recipe:
    """Validate nested dictionaries for `command`, and return them as a `Recipe`. Raises InputError if they fail."""
    if command == "session" and isinstance(data := tree.get("data") or {}, dict):
        tree = tree | {"data": {"train": NO_DATA, **data}}
    if command == "eval" and isinstance(data := tree.get("data"), dict) and data.get("val"):
        tree = tree | {"data": {"train": data["val"], **data}}
    if command == "dpo":
        tree = tree | {"dpo": tree.get("dpo") or {}}
    try:
        recipe = Recipe.model_validate({"model": {}, "data": {}, **tree})
    except ValidationError as error:
        raise _refusal(error.errors()) from None
    check_recipe(recipe, command)
    return recipe


def _refusal(errors: list[ErrorDetails]) -> InputError:
    """Turn one of pydantic's errors into an InputError.

    An unknown key is reported first, since a misspelt key is the likely cause of a missing one.
    """
    return InputError(_explain(min(errors, key=lambda error: error["type"] != "extra_forbidden")))


def recipe_keys(section: type[BaseModel] = Recipe, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield each dotted key that holds a value and not a section, with its pydantic field."""
    for name, field in section.model_fields.items():
        kind = get_args(field.annotation)[0] if type(None) in get_args(field.annotation) else field.annotation
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            yield from recipe_keys(kind, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def places_of(tree: Any, key: str) -> Iterator[tuple[Any, Any]]:
    """Yield `(container, index)` for each value other than None that a dotted key matches in a dumped recipe.

    A `*` in the key matches each member of a list or mapping.
    """
    first, _, rest = key.partition(".")
    indexes = list(tree) if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else []
    for index in indexes:
        if first in ("*", index) and tree[index] is not None:
            yield from places_of(tree[index], rest) if rest else [(tree, index)]


def _find(name: str) -> Path:
    for path in (Path(name).expanduser(), RECIPES / name, RECIPES / f"{name}.yaml"):
        if os.path.isfile(path):  # `Path.is_file` would raise for a very long name
            return path
    shipped = ", ".join(sorted(path.stem for path in RECIPES.glob("*.yaml")))
    raise InputError(f"there is no recipe {quoted(name)}; give a YAML file, or one of: {shipped}")


def _read(path: Path) -> dict[str, Any]:
    try:
        tree = yaml_text.read(path)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the recipe {path}: {error}") from None
    if not isinstance(tree, dict | None):
        raise InputError(f"the recipe {path} must hold sections such as `model:` and `data:`")
    return tree or {}


def quoted(word: str) -> str:
    """Return a command-line word as an error message may show it: shortened, and cut off where a credential begins."""
    key, equals, text = word.partition("=")
    if equals and is_credential(key, text):
        word = f"{key}={secrets.HIDDEN}"
    elif credentials := list(credentials_in_text(word)):
        word = word[: min(map(word.find, credentials))] + secrets.HIDDEN
    return shortened(secrets.hide(word), _LONGEST_QUOTE)


def apply_override(tree: dict[str, Any], override: str) -> None:
    """Apply one `key=value` override to `tree` in place. The value is read as YAML, unless the key takes plain text.

    Setting `run.steps` or `run.epochs` clears the other, and `run.max_epochs`.
    """
    if len(override) > yaml_text.MAX_BYTES:
        raise InputError(f"an override is over the limit of {yaml_text.MAX_BYTES >> 20} MiB")
    key, equals, text = override.partition("=")
    key = key.strip()
    if not equals or not key:
        raise InputError(f"`{quoted(override)}` is not an override; write key=value, as in run.steps=10")
    value: Any
    if key == "data.prompt_template" and text not in ("null", "") and not (text[0] in "\"'" and text[0] == text[-1]):
        value = _LINE_BREAK.sub("\n", text)  # as YAML, `{question}` would be a mapping
    elif key == "rollout.stop" and text not in ("null", "") and text[0] not in "[\"'":
        value = _LINE_BREAK.sub("\n", text)  # as YAML, `Question:` would be a mapping, and `####` a comment
    elif key in _TEXT_KEYS and text not in ("null", "") and text[0] not in "[\"'":
        value = text  # a folder may be called 007, or have ` #` in its name
    else:
        try:
            value = yaml_text.parse(text)
        except ValueError as error:
            raise InputError(f"cannot read the value in `{quoted(override)}`: {error}") from None
    assign(tree, key, value)
    if key in _ALTERNATIVES and value is not None:
        for other in _ALTERNATIVES[key]:
            assign(tree, other, None)


def _keys_set_by(override: str) -> Iterator[str]:
    """Yield the keys that an override sets. One that gives a mapping leaves the rest of that section as it is."""

    def leaves(prefix: str, value: Any) -> Iterator[str]:
        if not (value and isinstance(value, dict)):
            yield prefix.removeprefix(".")
            return
        for name, inner in value.items():
            yield from leaves(f"{prefix}.{name}", inner)

    alone: dict[str, Any] = {}
    apply_override(alone, override)
    return leaves("", plain_copy(alone))


def assign(tree: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key in `tree`, in place. A non-empty mapping is merged into any mapping that is already there."""
    *sections, last = key.split(".")
    for section in sections:
        if tree.get(section) is None:
            tree[section] = {}
        tree = tree[section]
        if not isinstance(tree, dict):
            raise InputError(f"cannot set {key}: {section} is a value, not a section")
    if value and isinstance(value, dict) and isinstance(tree.get(last), dict):
        if last == "by_source":  # its keys are data sources, which may have dots
            tree[last] |= value
            return
        for inner, item in value.items():
            assign(tree[last], str(inner), item)
    else:
        tree[last] = value


def _with_absolute_paths(recipe: Recipe, beside: Path, overridden: set[str]) -> Recipe:
    """Return the recipe with its output paths, and the input paths that exist, made absolute.

    A relative input path is looked for in the working folder and then, unless an override gave it, in `beside`, the
    recipe's folder.
    """

    def locate(key: str, text: str) -> str:
        path = Path(os.path.expanduser(text))
        is_overridden = any(
            fnmatch.fnmatchcase(given, key) or f"{key}.".startswith(f"{given}.") for given in overridden
        )
        candidates = [path] if is_overridden else [path, beside / path]
        pattern = key.startswith("data.") and glob.has_magic(text) and not text.startswith("hf://")
        for candidate in candidates:
            if os.path.exists(candidate) or (pattern and glob.glob(str(candidate), recursive=True)):
                return str(candidate.absolute())
        return text

    def locate_function(key: str, text: str) -> str:
        file, _, name = text.rpartition(":")
        if not file or is_module_name(file):
            return text
        with located(key):
            file = locate(key, file)
            check_size(Path(file), MAX_PICKLE_BYTES if file.endswith(pickled.SUFFIX) else MAX_CODE_BYTES)
        return f"{file}:{name}"

    tree, judge = recipe.model_dump(), recipe.reward.judge
    rules: dict[tuple[str, ...], Callable[[str, str], str]] = {
        (*_INPUT_KEYS, *(["reward.judge.model"] if judge and not judge.url else [])): locate,
        _OUTPUT_KEYS: lambda _, text: str(Path(text).expanduser().absolute()),
        _ARGUMENT_KEYS: lambda key, text: locate(key, text) if Path(text).suffix else text,
        FUNCTION_KEYS: locate_function,
    }
    for keys, rule in rules.items():
        for key in keys:
            for holder, index in places_of(tree, key):
                holder[index] = rule(key, holder[index])
    return Recipe.model_validate(tree)


def _explain(error: ErrorDetails) -> str:
    """Turn one of pydantic's validation errors into a message that names the key and what is wrong with it."""
    location = ".".join(str(part) for part in error["loc"])
    keys = [key for key, _ in recipe_keys()]
    if error["type"] == "extra_forbidden":
        value = error["input"]
        while value and isinstance(value, dict):  # name the whole of `acter.parallel.tp`
            inner, value = next(iter(value.items()))
            location += f".{inner}"
        location = quoted(location)
        return f"unknown key {location}{_suggestion(location, keys)}"
    key = next((key for key in keys if f"{location}.".startswith(f"{key}.")), location)
    if error["type"] == "missing":
        return f"{location} is required; set it in the recipe, or add {location}=... to the command"
    if error["type"] == "model_type":
        return f"{key} is a section of keys, not the value {_shown(error['input'])}"
    if error["input"] is None and key in keys:
        return f"{key} has no value; give it one, or remove it to get the default"
    reason = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if isinstance(bound := error.get("ctx", {}).get("le"), float):  # pydantic would write out all 31 digits of 1e30
        reason = f"must be less than or equal to {bound:g}"
    if key.endswith(".offload"):  # pydantic would name only the first member of the union
        trained = key.startswith(("actor.", "critic."))
        reason = "must be true, false" + (
            ", auto, or a list of weights, gradients and optimizer" if trained else " or auto"
        )
    if key == "algorithm.reward_parts" or (key in keys and error["loc"][-1] in ("weight", "max_concurrent")):
        return f"{location}={_shown(error['input'])}: {reason}"
    return f"{key}={_shown(error['input'], key)}: {reason}" if key in keys else f"{key}: {reason}"


def _shown(value: Any, key: str = "") -> str:
    """Return a value's `repr` for an error message, shortened and with secrets hidden."""
    return shortened(repr(secrets.masked({key: secrets.hidden_everywhere(value)})[key]), _LONGEST_QUOTE)


def _suggestion(unknown: str, keys: list[str]) -> str:
    """Return the advice that ends the message about an unknown key, such as the key that was probably meant."""
    if unknown in keys:
        return "; in a YAML file, nest the sections instead of joining them with dots"
    same_name = [key for key in keys if key.rpartition(".")[2] == unknown.rpartition(".")[2]]
    return did_you_mean(unknown, same_name or keys, 0 if same_name else 0.6) or "; docs/configuration.md lists the keys"
