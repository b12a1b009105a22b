"""Limits on the size of a recipe, and of the files that are read whole. Each lies well above real use."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megarl.config.yaml_text import MAX_CHARS, MAX_DEPTH, MAX_VALUES
from megarl.errors import InputError

MIB = 1 << 20
MAX_ROW_CHARS = 16 * MIB  # a row of a data file
MAX_CODE_BYTES = 16 * MIB  # a Python file that the recipe names
MAX_PICKLE_BYTES = 256 * MIB  # functions that are given from Python, with all that they refer to
MAX_IMAGE_BYTES = 64 * MIB
MAX_IMAGE_PIXELS = 64_000_000  # a phone's largest usual photograph has 50 million
MAX_TEMPLATE_BYTES = 1 * MIB
MAX_SETTINGS_BYTES = 16 * MIB  # `config.json` and its kin. Gemma 3's `tokenizer_config.json` has 1.2 MB
MAX_INDEX_BYTES = 128 * MIB  # the list of a model's tensors, of which one with many experts has 100,000
MAX_VOCABULARY_BYTES = 256 * MIB
MAX_METADATA_BYTES = 2048 * MIB  # a Megatron folder's list of every rank's chunks
_MAX_INTEGER_BITS = 4096  # Python refuses to print an integer of over 4,300 digits


def check_size(file: Path, limit: int) -> None:
    """Raise InputError if a file has over `limit` bytes, or is a device or a pipe, which may have no end."""
    if not os.path.exists(file) or file.is_dir():
        return  # the code that reads the file reports this
    if not file.is_file():
        raise InputError(f"{file} is not a regular file")
    if (size := file.stat().st_size) > limit:
        raise InputError(f"{file} has {size:,} bytes, which is over the limit of {limit // MIB} MiB for such a file")


def plain_copy(recipe: Any) -> Any:
    """Copy a recipe into plain dictionaries, lists and scalars, with paths as text.

    Raises InputError if it exceeds the limits on size and depth that apply to a recipe file.
    """
    values = chars = 0

    def copied(value: Any, depth: int) -> Any:
        nonlocal values, chars
        values, chars = values + 1, chars + (len(value) if isinstance(value, str | bytes) else 0)
        if depth > MAX_DEPTH:
            raise InputError(f"the recipe nests over {MAX_DEPTH} deep")
        if values > MAX_VALUES or chars > MAX_CHARS:
            raise InputError(f"the recipe is over the limit of {MAX_VALUES} values and {MAX_CHARS // MIB} MiB of text")
        if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
            raise InputError(f"the recipe has an integer of over {_MAX_INTEGER_BITS} bits")
        if isinstance(value, Mapping):
            return {
                key if isinstance(key, tuple) else copied(key, depth): copied(item, depth + 1)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [copied(item, depth + 1) for item in value]
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    return copied(recipe, 0)
