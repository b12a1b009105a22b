"""Loading a user's function from `FILE.py:NAME`."""

import functools
import importlib.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megarl.errors import InputError


@functools.cache
def load_function(key: str, reference: str) -> Callable[..., Any]:
    """`key` is the recipe key that gave the reference. The file may import its neighbours."""
    file, _, name = reference.rpartition(":")
    path = Path(file)
    spec = importlib.util.spec_from_file_location(f"megarl_user_{path.stem}", path) if file and name else None
    if spec is None or spec.loader is None:
        raise InputError(f"{key}={reference} must have the form FILE.py:NAME")
    if not path.is_file():
        raise InputError(f"{key}: the file {path} does not exist")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == spec.origin]
        where = f", line {lines[-1]}" if lines else ""
        raise InputError(f"{key}: importing {path}{where} raised {type(error).__name__}: {error}") from None
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"{key}: {path} defines no function {name}")
    return function
