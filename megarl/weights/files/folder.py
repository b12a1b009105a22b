"""A model folder, Hugging Face's or Megatron's: finding it, and checking it from its headers alone."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from megarl.errors import InputError
from megarl.weights.architecture import EMBEDDING, HEAD, Architecture, Shape
from megarl.weights.families import UnmappedError, fp8_block, read_architecture
from megarl.weights.files.hub import download
from megarl.weights.files.megatron_index import METADATA, place, read_index, stored_layout, stored_shapes

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
ADAPTER_CONFIG, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"
DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
SCALES = "_scale_inv"  # after the name of a matrix in FP8: what each of its blocks is multiplied with
_ALL_BUT_WEIGHTS = ["*.json", "*.txt", "*.model", "*.jinja"]
_HUB_FILES = [*_ALL_BUT_WEIGHTS, "model*.safetensors"]
PREDICTION_LAYERS = "num_nextn_predict_layers"
_PADDED = ("embedding.word_embeddings.weight", "output_layer.weight")  # Megatron-LM stores its padded vocabulary


@dataclass(frozen=True)
class TokenizerChanges:
    """How a run reads and ends text, where its model's folder may say otherwise. Exports are written to agree."""

    end_tokens: tuple[int, ...] = ()
    chat_template: str | None = None
    special_tokens: dict[str, str] | None = None  # by role; given if the folder names a class that misreads its file


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    architecture: Architecture
    dtypes: dict[str, str]  # by canonical tensor; one in FP8 counts as bfloat16
    files: dict[str, Path]  # safetensors files, by the name of the stored tensor; none in a Megatron folder
    fp8_block: tuple[int, int] | None = None
    has_prediction_layers: bool = False
    tokenizer_changes: TokenizerChanges = TokenizerChanges()

    @property
    def name(self) -> str:
        """As another program would be told it: the name on the hub, if the folder is in the hub's cache."""
        repository = self.path.parent.parent.name
        cached = self.path.parent.name == "snapshots" and repository.startswith("models--")
        return repository.removeprefix("models--").replace("--", "/") if cached else str(self.path.resolve())

    @property
    def megatron(self) -> bool:
        return not self.files

    def notices(self) -> Iterator[str]:
        """How what is loaded differs from what is stored."""
        if self.fp8_block:
            yield "The model's FP8 weights are dequantised as they are read, and are exported so"
        if self.has_prediction_layers:
            yield "The model's multi-token-prediction layer is left out, also of exports"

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


def find_architecture(model: str, key: str = "model.path", backend: str | None = None) -> Architecture:
    """Reads, or downloads, `config.json` only. `key` is the recipe key that named the model, for that back end."""
    file = fetch(model, key, ["config.json"]) / "config.json"
    if not file.is_file():
        what = "a LoRA adapter alone; use a merged model" if file.with_name(ADAPTER_CONFIG).is_file() else None
        raise InputError(f"{key}={model} has no config.json, so it is {what or 'not a model folder'}")
    config, classifier_allowed = read_json(file), key != "model.path"
    try:
        try:
            return read_architecture(config, classifier_allowed)
        except UnmappedError as error:
            if backend != "fsdp":
                role = "critic" if key == "critic.path" else "actor"
                raise UnmappedError(f"{error}; set {role}.backend=fsdp" if backend else str(error)) from None
            from megarl.weights.hf_model import list_tensors  # which imports torch

            return list_tensors(file.parent, classifier_allowed)
    except InputError as error:
        raise type(error)(f"{key}={model}: {error}") from None


def fetch_settings(model: str, key: str = "model.path") -> Path:
    """The folder with the model's tokenizer and settings. A model on the hub is downloaded without its weights."""
    return fetch(model, key, _ALL_BUT_WEIGHTS)


def open_folder(model: str, architecture: Architecture, key: str = "model.path") -> ModelFolder:
    """Download the model if need be, and check that its files hold exactly the architecture's tensors."""
    path = fetch(model, key, _HUB_FILES)
    if (path / ADAPTER_CONFIG).is_file() and not any((path / name).is_file() for name in (SINGLE_FILE, INDEX)):
        raise InputError(f"{key}={model} holds a LoRA adapter alone; use a merged model, such as a run's hf/")
    if (path / METADATA).is_file() and not any((path / name).is_file() for name in (SINGLE_FILE, INDEX)):
        return ModelFolder(path, architecture, _megatron_types(path, architecture), {})
    files, shapes, codes = _read_headers(path)
    if architecture.listed:  # only transformers knows how these are stored, and it checks them as it loads
        return ModelFolder(path, architecture, {}, files)
    expected = dict(architecture.tensors())
    if architecture.tied and HEAD in shapes:  # a tied pair may be stored under either name, or both
        shapes.setdefault(EMBEDDING, shapes.pop(HEAD))
        codes.setdefault(EMBEDDING, codes[HEAD])
    shapes = {name: shape for name, shape in shapes.items() if not name.endswith("inv_freq")}  # old exports store it
    config = read_json(path / "config.json")
    block, left_out = fp8_block(config), _prediction_tensors(config, architecture, shapes)
    shapes = {name: shape for name, shape in shapes.items() if name not in left_out}
    for name, shape in architecture.tensors().items():
        if block and codes.get(name) == "F8_E4M3":
            expected[name + SCALES] = tuple(-(-size // step) for size, step in zip(shape, block, strict=False))
            codes[name] = "BF16"
    _check_tensors(path, shapes, expected)
    for name in expected:
        if codes[name] not in DTYPES:
            raise InputError(f"{path} stores {name} as {codes[name]}, which its config.json does not explain")
    dtypes = {name: DTYPES[codes[name]] for name in architecture.tensors()}
    return ModelFolder(path, architecture, dtypes, files, block, bool(left_out))


def _prediction_tensors(config: dict[str, Any], architecture: Architecture, names: Iterable[str]) -> set[str]:
    """DeepSeek stores them as further layers."""
    count = config.get(PREDICTION_LAYERS)
    layers = range(architecture.layers, architecture.layers + (count if isinstance(count, int) else 0))
    return {name for layer in layers[:8] for name in names if name.startswith(f"model.layers.{layer}.")}


def _megatron_types(path: Path, architecture: Architecture) -> dict[str, str]:
    index, expected = read_index(path), stored_shapes(architecture)
    shapes = {key: tensor.shape for key, tensor in index.items() if not key.startswith(("optimizer.", "chained_"))}
    for key in shapes.keys() & expected.keys() & set(_PADDED):
        shapes[key] = (min(shapes[key][0], expected[key][0]), *shapes[key][1:])
    _check_tensors(path, shapes, expected)
    pieces = stored_layout(architecture).pieces
    return {piece.tensor: index[place(architecture, piece.parameter, ())[0]].dtype for piece in pieces}


def _check_tensors(path: Path, shapes: dict[str, Shape], expected: dict[str, Shape]) -> None:
    for name, shape in expected.items():
        if name not in shapes:
            raise InputError(f"{path} lacks the tensor {name}, which its config.json implies")
        if shapes[name] != shape:
            raise InputError(f"{path} stores {name} as {shapes[name]}, and its config.json implies {shape}")
    if extra := shapes.keys() - expected.keys():
        raise InputError(f"{path} holds the tensor {min(extra)}, for which its config.json has no place")


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {file}: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{file} must hold a JSON object")
    return content


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _read_headers(path: Path) -> tuple[dict[str, Path], dict[str, Shape], dict[str, str]]:
    if (path / SINGLE_FILE).is_file():
        names = [SINGLE_FILE]
    elif (path / INDEX).is_file():
        names = sorted(set(read_json(path / INDEX).get("weight_map", {}).values()))
    else:
        raise InputError(
            f"{path} has neither {SINGLE_FILE} nor {INDEX}, nor Megatron's {METADATA}; megarl reads no other weights"
        )
    files, shapes, codes = {}, {}, {}
    for file in (path / name for name in names):
        try:
            with safe_open(file, framework="numpy") as stored:
                for tensor in stored.keys():  # noqa: SIM118  (not a mapping)
                    header = stored.get_slice(tensor)
                    files[tensor], shapes[tensor], codes[tensor] = file, tuple(header.get_shape()), header.get_dtype()
        except (OSError, SafetensorError) as error:
            raise InputError(f"cannot read {file}, which may be missing or cut short: {error}") from None
    return files, shapes, codes


def fetch(model: str, key: str, patterns: list[str]) -> Path:
    if (Path(model) / "actor" / METADATA).is_file():  # a training checkpoint
        return Path(model) / "actor"
    if Path(model).is_dir():
        return Path(model)
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise InputError(f"{key}={model} is not a folder")
    failure = f"{key}={model} is not a folder, and the hub did not serve it"
    return download(model, failure, allow_patterns=patterns, ignore_patterns=["*/*"])
