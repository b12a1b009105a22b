"""A checkpoint's `manifest.json`: the driver's state, a description of the experiment, and a list of the files."""

import json
import zlib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from megarl.errors import DamagedError

MANIFEST = "manifest.json"
FORMAT_VERSION = 1
EXPORT = "hf"  # a checkpoint's Hugging Face export. A resume does not need it, so a user may move it away
_MAX_BYTES = 256 << 20  # a sampler's state may have a number for each of millions of rows


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class RunState(_Record):
    """All the state that the driver carries between steps. Seeds and learning rates follow from it and the recipe."""

    step: int = 0
    prompts_drawn: int = 0
    untrained: list[int] = []  # the numbers of prompts already drawn for later steps; a resume draws them first
    stream: dict[str, Any] = {}  # the state of any data mixture, sampler and generator
    kl_coef: float | None = None  # None: the recipe's
    skipped_in_a_row: dict[str, int] = {}  # steps with a non-finite gradient, by role
    metrics: dict[str, float | None] = {}  # the step's training metrics; None where one is not finite


class Experiment(_Record):
    """The description of a run that a checkpoint records, and that a resumed run is compared with."""

    command: str
    steps: int
    recipe: dict[str, Any]
    digests: dict[str, str]  # by recipe key, a digest of the model, data or function that it names


class StoredFile(_Record):
    """The size and checksum that a file had when it was written."""

    size: int
    crc32: int | None = None  # files of tensors have one in each chunk instead


class Manifest(_Record):
    """The contents of a checkpoint's `manifest.json`."""

    format_version: int = FORMAT_VERSION
    state: RunState
    updates: dict[str, int]  # the number of optimizer updates so far, by role
    experiment: Experiment
    extra: bool = False  # saved for `run.save_interval_s` or after a failure; it displaces no regular checkpoint
    files: dict[str, StoredFile] = {}


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Write `manifest.json` into `folder`, with a checksum and a list of the files that the folder holds."""
    files = {str(file.relative_to(folder)): _stored(file) for file in sorted(folder.rglob("*")) if file.is_file()}
    content = manifest.model_copy(update={"files": files}).model_dump(mode="json")
    text = json.dumps(content | {"crc32": _checksum(content)}, indent=2)
    (folder / MANIFEST).write_text(text + "\n", encoding="utf-8")


def read_manifest(folder: Path) -> Manifest:
    """Read a checkpoint's manifest. Raises DamagedError if it is missing, altered, invalid or of a newer format."""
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
    """Raise DamagedError if a file that the manifest lists, outside `hf/`, is missing or has changed.

    This is quick for a model of any size, since tensor files are compared only by size. The ranks that read the tensors
    check their checksums.
    """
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
    """Return whether a file exists and differs from what was written. Tensor files never count as edited."""
    return written.crc32 is not None and file.is_file() and _stored(file) != written


def _stored(file: Path) -> StoredFile:
    small = file.suffix not in (".distcp", ".safetensors")
    return StoredFile(size=file.stat().st_size, crc32=zlib.crc32(file.read_bytes()) if small else None)


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
