"""Loading a user's function from `FILE.py:NAME`."""

import functools
import importlib.util
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from megarl.config.secrets import hide
from megarl.config.user_sources import SOURCES, SnapshotLoader, import_neighbours_from
from megarl.errors import InputError, shortened


def load_function(key: str, import_path: str) -> Callable[..., Any]:
    """Import the function or class that `FILE.py:NAME` names, and return it. Raises InputError.

    `key` is the recipe key that gave the name, for error messages. The file may import the files beside it.
    """
    file, _, name = import_path.rpartition(":")
    if not file.endswith(".py") or not name:
        raise InputError(f"{key}={import_path} must have the form FILE.py:NAME")
    try:
        function: Callable[..., Any] | None = getattr(_module(Path(file)), name, None)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    if not callable(function):
        raise InputError(f"{key}: {file} defines no function {name}")
    return function


def built_in_or_custom(key: str, name: str, built_in: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    """Return the built-in with this name, or else load the user's `FILE.py:NAME`. Raises InputError."""
    if name not in built_in and ":" not in name:
        raise InputError(f"{key}={name} must be FILE.py:NAME or one of {', '.join(built_in)}")
    return built_in.get(name) or load_function(key, name)


def forget_user_code() -> None:
    """Drop the cached copies of the user's files, so that the next run in this process reads them afresh."""
    SOURCES.clear()
    _module.cache_clear()


@functools.cache
def _module(path: Path) -> ModuleType:
    """Import a user's file. The module is cached, so that the functions of one file share its globals."""
    if os.path.abspath(path) not in SOURCES and not path.is_file():
        raise InputError(f"the file {path} does not exist")
    packages = list(itertools.takewhile(lambda folder: (folder / "__init__.py").is_file(), path.absolute().parents))
    # The module's name includes its packages, so that its relative imports work.
    name = ".".join([*(package.name for package in reversed(packages)), f"megarl_user_{path.stem}"])
    loader = SnapshotLoader(name, str(path.absolute()))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader, submodule_search_locations=None)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    import_neighbours_from([path.parent, *(top.parent for top in packages[-1:]), Path.cwd()])
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == spec.origin]
        where = f", line {lines[-1]}" if lines else ""
        raise InputError(
            f"importing {path}{where} raised {type(error).__name__}: {shortened(hide(str(error)), 1000)}"
        ) from None
    return module
