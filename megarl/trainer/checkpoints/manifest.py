"""A checkpoint's manifest: where the run stood, what it was, and which files hold the rest."""

import json
import zlib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from megarl.errors import DamagedError

MANIFEST = "manifest.json"
FORMAT_VERSION = 1
EXPORT = "hf"  # a resume does not need it, so a user may move it away
_MAX_BYTES = 256 << 20  # a sampler's state may have a number for each of millions of rows


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class RunState(_Record):
    """All that the driver carries from step to step. Seeds and learning rates are functions of it and the recipe."""

    step: int = 0
    prompts_drawn: int = 0
    untrained: list[int] = []  # draw numbers below that, of later steps; they come first after a resume
    stream: dict[str, Any] = {}  # a mixture's, sampler's and generator's
    kl_coef: float | None = None  # None: the recipe's
    skipped_in_a_row: dict[str, int] = {}  # steps with a non-finite gradient, by role
    metrics: dict[str, float | None] = {}  # of the step's training; None where one is not finite


class Experiment(_Record):
    """What a run is, as far as a resumed one is compared with it."""

    command: str
    steps: int
    recipe: dict[str, Any]
    digests: dict[str, str]  # of what a key points to, by key


class StoredFile(_Record):
    size: int
    crc32: int | None = None  # files of tensors have one in each chunk instead


class Manifest(_Record):
    format_version: int = FORMAT_VERSION
    state: RunState
    updates: dict[str, int]  # Adam's count, by role
    experiment: Experiment
    extra: bool = False  # saved by the clock or after a failure, so it takes no other checkpoint's place
    files: dict[str, StoredFile] = {}


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """It lists the files that the folder has now."""
    files = {str(file.relative_to(folder)): _stored(file) for file in sorted(folder.rglob("*")) if file.is_file()}
    content = manifest.model_copy(update={"files": files}).model_dump(mode="json")
    text = json.dumps(content | {"crc32": _checksum(content)}, indent=2)
    (folder / MANIFEST).write_text(text + "\n", encoding="utf-8")


def read_manifest(folder: Path) -> Manifest:
    file = folder / MANIFEST
    try:
        if file.stat().st_size > _MAX_BYTES:
            raise DamagedError(f"{file} is over the limit of {_MAX_BYTES >> 20} MiB")
        content = json.loads(file.read_bytes())
        if (version := content["format_version"]) > FORMAT_VERSION:
            raise DamagedError(
                f"{file} has format version {version}, from a newer megarl; this one reads up to {FORMAT_VERSION}"
            )
        if content.pop("crc32") != _checksum(content):
            raise DamagedError(f"{file} was changed after it was written")
        manifest = Manifest.model_validate(content)
    except FileNotFoundError:
        raise DamagedError(f"{file} is missing") from None
    except (ValidationError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise DamagedError(f"{file} is damaged: {error!r}") from None
    if any(Path(name).is_absolute() or ".." in Path(name).parts for name in manifest.files):
        raise DamagedError(f"{file} lists a file outside its folder")
    return manifest


def check_files(folder: Path, manifest: Manifest) -> None:
    """Quick at any size. The tensors' own checksums are checked by the ranks that read them."""
    for name, expected in manifest.files.items():
        if Path(name).parts[0] != EXPORT:
            if not (folder / name).is_file():
                raise DamagedError(f"{folder / name} is missing")
            found = _stored(folder / name)
            if found.size != expected.size:
                raise DamagedError(f"{folder / name} has {found.size} bytes, and was written with {expected.size}")
            if found != expected:
                raise DamagedError(f"{folder / name} was changed after it was written")


def was_edited(file: Path, written: StoredFile) -> bool:
    return written.crc32 is not None and file.is_file() and _stored(file) != written


def _stored(file: Path) -> StoredFile:
    small = file.suffix not in (".distcp", ".safetensors")
    return StoredFile(size=file.stat().st_size, crc32=zlib.crc32(file.read_bytes()) if small else None)


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
