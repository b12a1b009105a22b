"""A Hugging Face model folder: finding it, and checking it from its headers alone."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from megarl.errors import InputError
from megarl.weights.architecture import EMBEDDING, HEAD, Architecture, Shape, read_architecture

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
_HUB_FILES = ["*.json", "model*.safetensors", "*.txt", "*.model", "*.jinja"]


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    architecture: Architecture
    files: dict[str, Path]  # by the name of the stored tensor

    def stop_tokens(self) -> set[int]:
        """The end-of-sequence ids in the model's config and generation settings."""
        tokens: set[int] = set()
        for file in (self.path / "config.json", self.path / "generation_config.json"):
            if file.is_file() and (ids := read_json(file).get("eos_token_id")) is not None:
                ids = ids if isinstance(ids, list) else [ids]
                if not all(isinstance(token, int) for token in ids):
                    raise InputError(f"{file} gives eos_token_id as {ids}; it must be token ids")
                tokens.update(ids)
        return tokens


def find_architecture(model: str, key: str = "model.path") -> Architecture:
    """Reads, or downloads, `config.json` only. `key` is the recipe key that named the model."""
    file = _fetch(model, key, ["config.json"]) / "config.json"
    if not file.is_file():
        raise InputError(f"{key}={model} has no config.json, so it is not a Hugging Face model folder")
    config = read_json(file)
    try:
        return read_architecture(config, classifier_allowed=key != "model.path")
    except InputError as error:
        raise InputError(f"{key}={model}: {error}") from None


def open_folder(model: str, architecture: Architecture, key: str = "model.path") -> ModelFolder:
    """Download the model if need be, and check that its files hold exactly the architecture's tensors."""
    path = _fetch(model, key, _HUB_FILES)
    files, shapes = _read_headers(path)
    expected = architecture.tensors()
    if architecture.tied and HEAD in shapes:  # a tied pair may be stored under either name, or both
        shapes.setdefault(EMBEDDING, shapes.pop(HEAD))
    for name, shape in expected.items():
        if name not in shapes:
            raise InputError(f"{path} lacks the tensor {name}, which its config.json implies")
        if shapes[name] != shape:
            raise InputError(f"{path} stores {name} as {shapes[name]}, and its config.json implies {shape}")
    for name in sorted(shapes.keys() - expected.keys()):
        if not name.endswith("rotary_emb.inv_freq"):  # older exports store this derived buffer
            raise InputError(f"{path} holds the tensor {name}, for which its config.json has no place")
    return ModelFolder(path, architecture, files)


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {file}: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{file} must hold a JSON object")
    return content


def _read_headers(path: Path) -> tuple[dict[str, Path], dict[str, Shape]]:
    if (path / SINGLE_FILE).is_file():
        names = [SINGLE_FILE]
    elif (path / INDEX).is_file():
        names = sorted(set(read_json(path / INDEX).get("weight_map", {}).values()))
    else:
        raise InputError(f"{path} has neither {SINGLE_FILE} nor {INDEX}; megarl reads safetensors weights only")
    files, shapes = {}, {}
    for file in (path / name for name in names):
        try:
            with safe_open(file, framework="numpy") as stored:
                for tensor in stored.keys():  # noqa: SIM118  (not a mapping)
                    files[tensor], shapes[tensor] = file, tuple(stored.get_slice(tensor).get_shape())
        except (OSError, SafetensorError) as error:
            raise InputError(f"cannot read {file}, which may be missing or cut short: {error}") from None
    return files, shapes


def _fetch(model: str, key: str, patterns: list[str]) -> Path:
    if Path(model).is_dir():
        return Path(model)
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise InputError(f"{key}={model} is not a folder")

    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars():  # they would draw over the run's own, even when all files are cached
            return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # the hub's client raises its own, its HTTP library's and the system's errors
        reason = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise InputError(f"{key}={model} is not a folder, and the hub did not serve it: {reason}") from None
