"""What safetensors files hold, read without torch."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from megarl.errors import InputError
from megarl.models.layout import Shape

DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_READ_BYTES = 16 << 20


class StoredTensor(NamedTuple):
    file: Path
    name: str
    shape: Shape
    code: str  # safetensors' name for its type


def read_headers(files: Iterable[Path]) -> dict[str, StoredTensor]:
    """Return the tensors of these files, by name. One that is in several must be the same in all. Raises InputError."""
    tensors: dict[str, StoredTensor] = {}
    for tensor in (tensor for file in files for tensor in _read_header(file)):
        first = tensors.setdefault(tensor.name, tensor)
        if first.file != tensor.file and not same_bits(first, tensor):
            raise InputError(
                f"{first.file} and {tensor.file.name} store different values for {tensor.name}, so they come from "
                "different saves; save the model again, into an empty folder"
            )
    return tensors


def same_bits(first: StoredTensor, second: StoredTensor) -> bool:
    """Whether two tensors have the same shape, type and values. It reads both."""
    return (first.shape, first.code) == (second.shape, second.code) and _digest(first) == _digest(second)


def _read_header(file: Path) -> list[StoredTensor]:
    try:
        with safe_open(file, framework="numpy") as stored:
            headers = {name: stored.get_slice(name) for name in stored.keys()}  # noqa: SIM118  (not a mapping)
            return [
                StoredTensor(file, name, tuple(header.get_shape()), header.get_dtype())
                for name, header in headers.items()
            ]
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {file}, which may be missing or cut short: {error}") from None


def _digest(tensor: StoredTensor) -> bytes:
    """Hash a tensor from its file's bytes, since numpy has no bfloat16."""
    digest = hashlib.sha256()
    with tensor.file.open("rb") as stream:
        header_bytes = int.from_bytes(stream.read(8), "little")
        start, end = json.loads(stream.read(header_bytes))[tensor.name]["data_offsets"]
        stream.seek(8 + header_bytes + start)
        for position in range(start, end, _READ_BYTES):
            digest.update(stream.read(min(_READ_BYTES, end - position)))
    return digest.digest()
