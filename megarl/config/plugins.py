"""Loading a user's function from `FILE.py:NAME`."""

import functools
import importlib.util
import itertools
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from megarl.errors import InputError


def load_function(key: str, reference: str) -> Callable[..., Any]:
    """Or a class. `key` is the recipe key that gave the reference. The file may import its neighbours."""
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name:
        raise InputError(f"{key}={reference} must have the form FILE.py:NAME")
    try:
        function: Callable[..., Any] | None = getattr(_module(Path(file)), name, None)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    if not callable(function):
        raise InputError(f"{key}: {file} defines no function {name}")
    return function


def built_in_or_own(key: str, name: str, built_in: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    if name not in built_in and ":" not in name:
        raise InputError(f"{key}={name} must be FILE.py:NAME or one of {', '.join(built_in)}")
    return built_in.get(name) or load_function(key, name)


@functools.cache
def _module(path: Path) -> ModuleType:
    """Once, so that the functions of a file share its globals."""
    if not path.is_file():
        raise InputError(f"the file {path} does not exist")
    packages = list(itertools.takewhile(lambda own: (own / "__init__.py").is_file(), path.absolute().parents))
    name = ".".join([*(own.name for own in reversed(packages)), f"megarl_user_{path.stem}"])  # for relative imports
    spec = importlib.util.spec_from_file_location(name, path, submodule_search_locations=None)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path += [str(own) for own in (path.parent, *(top.parent for top in packages[-1:]), Path.cwd())]
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == spec.origin]
        where = f", line {lines[-1]}" if lines else ""
        raise InputError(f"importing {path}{where} raised {type(error).__name__}: {error}") from None
    return module
