"""The marker files in a run's `hf/` folder, which record the model's step and let its files be checked."""

import json
from pathlib import Path

from megarl.errors import DamagedError
from megarl.weights.files.contents import INDEX, SINGLE_FILE, shards_of
from megarl.weights.files.durable import replace_text
from megarl.weights.files.headers import read_headers
from megarl.weights.files.json_files import read_json
from megarl.weights.files.peft_adapter import ADAPTER_CONFIG, ADAPTER_FILE

STEP_FILE = ".step"  # holds the step, and exists only while `hf/` is the run's latest model
_LISTING = ".files"  # the size of each file that the export wrote. Older exports lack it
_OLD_SETTINGS = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")


def mark_model(folder: Path, step: int) -> None:
    """Record in an exported model's folder its step and the size of each of its files."""
    sizes = {str(file.relative_to(folder)): file.stat().st_size for file in sorted(folder.rglob("*")) if file.is_file()}
    replace_text(folder / _LISTING, json.dumps(sizes, indent=2) + "\n")
    replace_text(folder / STEP_FILE, f"{step}\n")


def check_model(folder: Path) -> None:
    """Raise InputError if a file of an exported model is missing or cut short. A user may edit files, or add some."""
    sizes = read_json(folder / _LISTING) if (folder / _LISTING).exists() else dict.fromkeys(_implied_files(folder))
    for name, written in sizes.items():
        file = folder / name
        if not file.is_file():
            raise DamagedError(f"{file} is missing")
        size = file.stat().st_size
        if size == written:
            continue
        if size == 0:
            raise DamagedError(f"{file} is empty")
        if file.suffix == ".safetensors":
            read_headers([file])
        elif file.suffix == ".json":
            _check_json(file)
        elif file.suffix == ".model" and written is not None and size < written:  # nobody edits a binary vocabulary
            raise DamagedError(f"{file} is cut short")


def _check_json(file: Path) -> None:
    try:
        json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{file} is cut short or damaged: {error}") from None


def _implied_files(folder: Path) -> list[str]:
    """Return the files that an export must have, for one that has no `.files` listing."""
    names = [name for name in _OLD_SETTINGS if (folder / name).exists()]
    if (
        any((folder / name).exists() for name in (ADAPTER_CONFIG, ADAPTER_FILE))
        and not (folder / "config.json").exists()
    ):
        return [*names, ADAPTER_CONFIG, ADAPTER_FILE]
    if (folder / "adapter").is_dir():
        names += [f"adapter/{ADAPTER_CONFIG}", f"adapter/{ADAPTER_FILE}"]
    weights = [file.name for file in shards_of(folder)] if (folder / INDEX).exists() else [SINGLE_FILE]
    return [*names, "config.json", *weights]
