"""Putting Python objects into a recipe: each is stored in a file, and the recipe names that file.

So the rest of megarl sees an ordinary recipe, and a run's `config.yaml` can be run again from the command line.
"""

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from megarl.api.fingerprints import fingerprint
from megarl.api.pickling import pickle_of
from megarl.api.tables import is_table, write_rows
from megarl.config import pickled
from megarl.config.limits import plain_copy
from megarl.config.loading import FUNCTION_KEYS, assign, places_of
from megarl.config.references import find_env_references
from megarl.config.run import RunConfig
from megarl.config.user_sources import is_in_library
from megarl.errors import InputError
from megarl.weights.files.durable import OWNER_ONLY

INPUTS = "inputs"  # in the run folder
_SPLITS = ("train", "val")
_FOR_TRAINING = ("train", "weights", "sampler", "generator")  # how the keys of `data` begin that only training reads
_LISTS_OF_FUNCTIONS = ("tools", "interactions")  # of the `agent` section


class _Rows:
    """Holds rows while the recipe around them is copied and measured."""

    def __init__(self, rows: Any) -> None:
        self.rows = rows


def with_rows_set_apart(recipe: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a recipe whose `data.train` and `data.val` do not count towards the limits on a recipe's size."""
    data = recipe.get("data")
    if not isinstance(data, Mapping):
        return recipe
    return {**recipe, "data": {**data, **{key: _sources(data[key]) for key in _SPLITS if data.get(key) is not None}}}


class PythonObjects:
    """Stores the functions and the rows of one call to `megarl.train` or its kin."""

    def __init__(self, keywords: Mapping[str, Any], folder: Path | None = None, trains: bool = True) -> None:
        """`keywords` are the call's, such as `reward`. The files go to `folder`, or else into the run folder."""
        self._keywords = {name: value for name, value in keywords.items() if value is not None}
        self._folder, self._trains = folder, trains
        self._created: list[Path] = []  # files and folders, the innermost last

    def store(self, tree: dict[str, Any]) -> None:
        """Apply the keywords to a recipe's keys, and replace each object there with the name of a file."""
        self._apply_keywords(tree)
        if "val" in self._keywords and not self._trains:
            tree["data"] = {key: value for key, value in tree["data"].items() if not key.startswith(_FOR_TRAINING)}
        self._folder = self._folder or _run_folder(tree) / INPUTS
        try:
            self._store_functions(tree)
            self._store_rows(tree)
        except OSError as error:
            raise InputError(f"cannot write to {self._folder}: {error}") from None

    @contextlib.contextmanager
    def removed_if_refused(self) -> Iterator[None]:
        """Remove the new files if the block refuses the run, so that it leaves the run folder as it was."""
        try:
            yield
        except InputError:
            for path in reversed(self._created):
                with contextlib.suppress(OSError):
                    if path.is_dir():
                        path.rmdir()
                    else:
                        path.unlink()
            raise

    def _apply_keywords(self, tree: dict[str, Any]) -> None:
        for name, value in self._keywords.items():
            if name in _SPLITS:
                assign(tree, f"data.{name}", _sources(value))
            elif name != "reward":
                assign(tree, f"agent.{name}", None)
                assign(tree, f"agent.{name}", plain_copy(value))
            elif isinstance(value, Mapping | list | tuple):
                _assign_terms(tree, value)
            else:
                assign(tree, "reward.function", value)
                tree["reward"].update(kwargs={}, rule_weight=tree["reward"].get("rule_weight") or None)

    def _store_functions(self, tree: dict[str, Any]) -> None:
        """Write a file for each section. Its functions are pickled together, so that they share what they shared."""
        _spell_out_entries(tree)
        sections: dict[str, list[tuple[str, Any, Any]]] = defaultdict(list)
        for key in FUNCTION_KEYS:
            places = [(key, holder, index) for holder, index in places_of(tree, key) if callable(holder[index])]
            sections[key.partition(".")[0]] += places
        for section, places in sections.items():
            functions: dict[str, Any] = {}
            for key, holder, index in places:
                pickle_of(f"{key.partition('.*')[0]}: {_name_of(holder[index])}", holder[index])
                functions[_free_name(holder[index], functions)] = holder[index]
            if functions:
                file = self._write_functions(section, functions)
                for (_, holder, index), name in zip(places, functions, strict=True):
                    holder[index] = f"{file}:{name}"

    def _write_functions(self, section: str, functions: Mapping[str, Any]) -> Path:
        fingerprints = {name: fingerprint(function) for name, function in functions.items()}
        folders = [str(path) for path in (Path(entry).absolute() for entry in sys.path) if _is_users_folder(path)]
        with self._scratch() as scratch:
            file = scratch / f"{section}{pickled.SUFFIX}"
            file.touch(OWNER_ONLY)  # a closure may hold a secret
            file.write_bytes(pickled.content(pickle_of(section, functions), fingerprints, folders))
            return self._keep(file, fingerprint(fingerprints))

    def _store_rows(self, tree: dict[str, Any]) -> None:
        for split in _SPLITS:
            places = list(places_of(tree, f"data.{split}.*"))
            for sources, index in (place for place in places if isinstance(place[0][place[1]], _Rows)):
                name = f"{split}[{index}]" if len(places) > 1 else split
                with self._scratch() as scratch:
                    file = write_rows(name, sources[index].rows, scratch / split)
                    with file.open("rb") as content:
                        digest = hashlib.file_digest(content, "sha256").hexdigest()
                    sources[index] = str(self._keep(file, digest))

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        assert self._folder is not None
        self._created += [folder for folder in (*reversed(self._folder.parents), self._folder) if not folder.exists()]
        self._folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._folder, prefix=".") as scratch:
            yield Path(scratch)

    def _keep(self, file: Path, digest: str) -> Path:
        """Move a finished file out of its scratch folder, under a name that tells it from other versions."""
        kept = file.parents[1] / f"{file.stem}-{digest[:12]}{file.suffix}"
        if not kept.exists():
            self._created.append(kept)
        return file.replace(kept)


def _sources(given: Any) -> Any:
    """Return what `data.train` or `data.val` was given as a list of sources, each of them a path or `_Rows`."""

    def is_source(item: Any) -> bool:
        return isinstance(item, str | os.PathLike | list) or is_table(item)

    is_list_of_sources = isinstance(given, list | tuple) and given and all(map(is_source, given))
    sources = given if is_list_of_sources else [given]
    return [os.fspath(source) if isinstance(source, str | os.PathLike) else _Rows(source) for source in sources]


def _assign_terms(tree: dict[str, Any], functions: Any) -> None:
    """Make several reward functions, in a list or by name, the whole of what functions add to the reward."""
    if not isinstance(functions, Mapping):
        listed, functions = functions, {}
        for function in listed:
            functions[_free_name(function, functions)] = function
    terms = {name: dict(term) if isinstance(term, Mapping) else {"function": term} for name, term in functions.items()}
    assign(tree, "reward.function", None)
    tree["reward"].update(kwargs={}, rule_weight=0, terms=terms)


def _spell_out_entries(tree: dict[str, Any]) -> None:
    """Write each tool or interaction that is a bare function as `{use: FUNCTION}`."""
    for key in _LISTS_OF_FUNCTIONS:
        for agent, _ in places_of(tree, f"agent.{key}"):
            entries = agent[key] if isinstance(agent[key], list) else [agent[key]]
            agent[key] = [{"use": entry} if callable(entry) else entry for entry in entries]


def _run_folder(tree: Mapping[str, Any]) -> Path:
    given = [holder[index] for holder, index in places_of(tree, "run.dir")]
    from_environment = [reference.value for reference in find_env_references({"run.dir": given}).values()]
    return Path(str([*from_environment, *given, RunConfig().dir][0])).expanduser().absolute()


def _name_of(function: Any) -> str:
    if isinstance(function, str):
        return function.rpartition(":")[2]
    if isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        return _name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>").replace(":", "_")


def _free_name(function: Any, taken: Mapping[str, Any]) -> str:
    """Return a function's name, with a number after it if another has the same one."""
    name = _name_of(function)
    return next(free for free in (name, *(f"{name}_{n}" for n in range(2, len(taken) + 2))) if free not in taken)


def _is_users_folder(path: Path) -> bool:
    return path.is_dir() and not is_in_library(path)
