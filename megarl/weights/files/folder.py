"""A model folder, Hugging Face's, Megatron's or PEFT's: finding it, and checking it before its weights are loaded."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from megarl.config.limits import MAX_SETTINGS_BYTES, check_size
from megarl.errors import InputError, did_you_mean, located
from megarl.models.architecture import EMBEDDING, HEAD, Architecture
from megarl.models.families import read_architecture
from megarl.models.families.settings import NotOnMegatronError
from megarl.models.language_model import language_config, with_changes
from megarl.models.miniature import EXPERT_COUNT_KEYS
from megarl.models.overrides import with_rope_in_place
from megarl.models.quantisation import Quantisation, read_quantisation
from megarl.models.stored_form import StoredForm, found_form, names_form, usual_form
from megarl.models.vision import TOWER, VisionTower
from megarl.weights.files.contents import (
    WrongTensorsError,
    canonical_types,
    carried_names,
    check_tensors,
    dequantised,
    has_safetensors,
    stored_tensors,
)
from megarl.weights.files.headers import DTYPES, StoredTensor, same_bits
from megarl.weights.files.hub import download
from megarl.weights.files.json_files import read_json
from megarl.weights.files.megatron_index import METADATA, found_format, read_index
from megarl.weights.files.origin import read_origin
from megarl.weights.files.peft_adapter import ADAPTER_CONFIG, ADAPTER_FILE, Change, PeftAdapter

_ALL_BUT_WEIGHTS = ["*.json", "*.txt", "*.model", "*.jinja"]
_HUB_FILES = [*_ALL_BUT_WEIGHTS, "model*.safetensors"]
_ADAPTER_WEIGHTS = "adapter_model.*"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json", "tiktoken.model")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.*")
_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
_MAX_LAYERS, _MAX_EXPERTS = 4096, 1 << 18  # Kimi K2 has 61 and 23,424
_PADDED = ("embedding.word_embeddings.weight", "output_layer.weight")  # Megatron-LM stores its padded vocabulary


@dataclass(frozen=True)
class TokenizerChanges:
    """Where a run's chat template and end tokens differ from its model folder's.

    Exports are written to match the run.
    """

    end_tokens: tuple[int, ...] = ()
    chat_template: str | None = None
    special_tokens: dict[str, str] | None = None  # by role; given if the folder names a class that misreads its file


@dataclass(frozen=True)
class MergedAdapter:
    """A PEFT adapter, which is merged into its base's weights as they are read."""

    path: Path
    base: "ModelFolder"
    changes: dict[str, Change]  # by canonical tensor


@dataclass(frozen=True)
class ModelFolder:
    """A model's files, once they have been found and checked against its architecture."""

    path: Path  # which has `config.json` and the weights; of an adapter, its base's
    architecture: Architecture
    dtypes: dict[str, str]  # by canonical tensor; one in FP8 counts as bfloat16
    files: dict[str, Path]  # safetensors files, by the name of the stored tensor; none in a Megatron folder
    quantisation: Quantisation | None = None
    form: StoredForm | None = None  # of its Hugging Face files, or of those that it was made from, if that is known
    carried: dict[str, StoredTensor] = field(default_factory=dict)  # not trained, but exported, such as a vision tower
    tokenizer_changes: TokenizerChanges = TokenizerChanges()
    adapter: MergedAdapter | None = None
    unread: tuple[str, ...] = ()  # stored tensors and files that the model does not use
    stored_dtype: str | None = None  # of the largest tensor, for a model that only transformers defines
    chunks: Path | None = None  # a Megatron checkpoint that has the weights, if `path` has only the settings
    tower: VisionTower | None = None  # if the run has images. Its tensors are among the carried ones
    # The stored name of each of the tower's canonical tensors, if the run uses the tower or the folder has trained it.
    tower_names: dict[str, str] = field(default_factory=dict)
    has_trained_tower: bool = False  # in its Megatron chunks, which then count in the place of the carried files

    @property
    def architecture_in_run(self) -> Architecture:
        """The language model, with its vision tower if the run has images."""
        return replace(self.architecture, tower=self.tower) if self.tower else self.architecture

    @property
    def tower_source(self) -> tuple[Path, Path | None]:
        """Where the vision tower is read from. Frozen towers with the same source share their cached features."""
        return self.path, self.chunks

    @property
    def tokenizer_path(self) -> Path:
        """The folder with the tokenizer and the chat template. It is the adapter's, if that has a tokenizer."""
        return _tokenizer_folder(self.adapter.path, self.path) if self.adapter else self.path

    @property
    def generation_file(self) -> Path:
        """The path of `generation_config.json`, which may not exist. It is the adapter's, if that has one."""
        name = "generation_config.json"
        return self.adapter.path / name if self.adapter and (self.adapter.path / name).is_file() else self.path / name

    @property
    def name(self) -> str:
        """The name by which another program would load the model: its name on the hub, or else its path."""
        path = self.adapter.path if self.adapter else self.path
        repository = path.parent.parent.name
        cached = path.parent.name == "snapshots" and repository.startswith("models--")
        return repository.removeprefix("models--").replace("--", "/") if cached else str(path.resolve())

    @property
    def megatron(self) -> bool:
        return not self.files

    @property
    def export_form(self) -> StoredForm:
        return self.form or usual_form(self.architecture)

    @property
    def carried_files(self) -> dict[str, Path]:
        """The file of each stored tensor that reading the carried ones may need."""
        return self.files or {name: tensor.file for name, tensor in self.carried.items()}

    def language_config(self) -> dict[str, Any]:
        """Return the `config.json` that the folder's language model would have by itself."""
        return language_config(read_json(self.path / "config.json")) | dict(self.architecture.config_changes)

    def notices(self) -> Iterator[str]:
        """Yield a message for each way in which the loaded model differs from the stored one."""
        if self.quantisation:
            yield f"The model's {self.quantisation.name} weights are dequantised as they are read, and are exported so"
        if self.tower:
            frozen = "The model reads images. Its vision tower is frozen; model.freeze=[] would train it"
            yield "The model reads images, and its vision tower is trained" if self.tower.trained else frozen
        elif self.carried:
            part = "language model" if self.architecture.multimodal else "model without its multi-token prediction"
            yield f"Only the {part} is used, on text. Exports keep the other {len(self.carried)} tensors as they are"
        elif self.architecture.multimodal and (self.dtypes or self.files):  # which `open_settings` leaves empty
            yield f"{self.path} has only the language model of a multimodal one, and so will its exports"
        if self.unread:
            more = f" and {len(self.unread) - 1} more" if len(self.unread) > 1 else ""
            yield f"{self.path} holds {self.unread[0]}{more}, which the model does not use"
        if self.adapter:
            yield f"The adapter {self.name} is merged into its base, {self.adapter.base.name}; exports are whole models"
            if "tie_word_embeddings" in dict(self.architecture.config_changes):
                yield "The adapter changes the embedding and the head apart, so they are no longer tied"

    def stop_tokens(self) -> set[int]:
        """Return the end-of-sequence ids in the model's config and generation settings."""
        tokens: set[int] = set()
        for file in filter(Path.is_file, (self.path / "config.json", self.generation_file)):
            settings = with_changes(read_json(file), dict(self.architecture.config_changes))
            for ids in (settings.get("eos_token_id"), language_config(settings).get("eos_token_id")):
                ids = ids if isinstance(ids, list) else [] if ids is None else [ids]
                if not all(isinstance(token, int) for token in ids):
                    raise InputError(f"{file} gives eos_token_id as {ids}; it must be token ids")
                tokens.update(ids)
        return tokens


def find_architecture(
    model: str, key: str = "model.path", backend: str | None = None, overrides: Mapping[str, Any] | None = None
) -> Architecture:
    """Return the architecture of the model at this path or hub name.

    Only its `config.json`, and an adapter, are read or downloaded. `key` is the recipe key that named the model. A
    generic model is refused unless `backend` is fsdp. `overrides` replace values of `config.json`.
    """
    path, adapter = _locate(model, key, ["config.json"])
    if not (path / "config.json").is_file():
        raise InputError(f"{key}={model} has no config.json, so it is not a model folder")
    with located(f"{key}={model}"):
        overrides = _checked_overrides(path, key, backend, overrides) if overrides else {}
        if adapter is None:
            return _read_architecture(path, key, backend, overrides)
        with located(f"its base, {adapter.base}"):
            base = _read_architecture(path, key, backend, {})
        changes = overrides | adapter.config_changes(base, *base.table_names())
        merged = _read_architecture(path, key, backend, changes) if changes else base
        if adapter.classifier and key == "model.path":
            raise InputError("the adapter is a sequence classifier's, where a causal model's is needed")
        return merged.with_scalar_head() if adapter.classifier else merged


def fetch_config(model: str, key: str = "model.path") -> Path:
    """Return the folder with the model's `config.json`. For an adapter, that is its base's folder."""
    return _locate(model, key, ["config.json"])[0]


def fetch_settings(model: str, key: str = "model.path") -> Path:
    """Return the folder with the model's tokenizer. A model on the hub is downloaded without its weights."""
    path, adapter = _locate(model, key, _ALL_BUT_WEIGHTS)
    return _tokenizer_folder(adapter.path, path) if adapter else path


def open_settings(model: str, architecture: Architecture, key: str = "model.path") -> ModelFolder:
    """Open a model as `open_folder` does, but without downloading or checking its weights, which cannot be loaded."""
    path, adapter = _locate(model, key, _ALL_BUT_WEIGHTS)
    model_alone = architecture.language_model
    folder = ModelFolder(path, model_alone, {}, {}, form=usual_form(model_alone), tower=architecture.tower)
    return replace(folder, adapter=MergedAdapter(adapter.path, folder, {})) if adapter else folder


def open_folder(model: str, architecture: Architecture, key: str = "model.path") -> ModelFolder:
    """Download the model if need be, and check that its files hold exactly the architecture's tensors."""
    return _with_tower(_open_language_model(model, architecture.language_model, key), architecture.tower)


def _with_tower(folder: ModelFolder, tower: VisionTower | None) -> ModelFolder:
    """Find the tower's tensors among the carried ones, if they are to be used or have been trained."""
    index = read_index(folder.chunks or folder.path) if folder.megatron and folder.carried else {}
    trained = any(key.startswith(TOWER) for key in index)
    if tower is None and not trained:
        return folder
    from megarl.weights.hf_tower import stored_tower_names  # which imports torch

    names = stored_tower_names(folder.path, folder.carried)
    return replace(folder, tower=tower, tower_names=names, has_trained_tower=trained)


def _open_language_model(model: str, architecture: Architecture, key: str) -> ModelFolder:
    path, adapter = _locate(model, key, _HUB_FILES)
    if adapter is None:
        return _open_weights(path, architecture)
    with located(f"{key}={model}"):
        backend = None if architecture.layers_are_exact else "fsdp"
        base = _open_weights(path, _read_architecture(path, key, backend, {}))
        changes = adapter.changes(base.architecture, architecture, *base.architecture.table_names())
    dtypes = {name: dtype for name, dtype in base.dtypes.items() if name in architecture.tensors()}
    if dtypes:  # a generic model's folder lists none
        for name, change in changes.items():
            dtypes.setdefault(name, DTYPES[change.whole.code] if change.whole else base.dtypes[change.source])
    merged = replace(base, architecture=architecture, dtypes=dtypes, adapter=MergedAdapter(adapter.path, base, changes))
    return replace(merged, form=None, carried={}) if adapter.classifier else merged


def with_megatron_weights(settings: ModelFolder, checkpoint: str) -> ModelFolder:
    """Return a folder from `open_settings` with the weights of a Megatron checkpoint. Raises InputError."""
    path, model = Path(checkpoint), settings.architecture
    with located(f"model.megatron_weights={checkpoint}"):
        if settings.adapter or not model.layers_are_exact:
            raise InputError("model.path must be a whole model of one of megarl's own families")
        if not (path / METADATA).is_file():
            inner = sorted(path.glob(f"*/{METADATA}"))
            advice = f"; give {inner[-1].parent}" if inner else ""
            raise InputError(f"it has no {METADATA}, so it is not a distributed checkpoint{advice}")
        form, carried = read_origin(path)
        folder = replace(settings, dtypes=_megatron_types(path, model), form=form, carried=carried, chunks=path)
        return _with_tower(folder, settings.tower)


def base_of_adapter(model: str) -> str | None:
    """Return the base model that an adapter's folder names, or None if `model` is not an adapter."""
    path = Path(model)
    return PeftAdapter(path, read_json(path / ADAPTER_CONFIG)).base if _is_adapter(path) else None


def untied_error(path: Path) -> InputError:
    """Return the error for a tied embedding and head that are stored with different values.

    transformers would untie them with a warning, while the engines would tie them.
    """
    return InputError(
        f"{path} ties its head to its embedding, but stores different values for them; "
        "set tie_word_embeddings to false in its config.json"
    )


def _locate(model: str, key: str, patterns: list[str]) -> tuple[Path, PeftAdapter | None]:
    """Return the folder with the model's config and weights, and the adapter that changes them if `model` is one."""
    patterns = [*patterns, ADAPTER_CONFIG, _ADAPTER_WEIGHTS]
    path = fetch(model, key, patterns)
    if not _is_adapter(path):
        return path, None
    with located(f"{key}={model}"):
        if has_safetensors(path):
            raise InputError(
                "it holds both a whole model and an adapter, which that model may or may not include. If it does, "
                f"remove {ADAPTER_CONFIG} and the adapter's weights; if not, move them to a folder of their own"
            )
        adapter = PeftAdapter(path, read_json(path / ADAPTER_CONFIG))
        try:
            base = fetch(adapter.base, "base_model_name_or_path", patterns, adapter.revision)
        except InputError as error:
            raise InputError(f"{error}; correct it in {ADAPTER_CONFIG}") from None
        if _is_adapter(base) or not (base / "config.json").is_file():
            raise InputError(f"its base, {adapter.base}, is not a whole model; name one in {ADAPTER_CONFIG}")
    return base, adapter


def _is_adapter(path: Path) -> bool:
    """Return whether the folder is a PEFT adapter. A merged model with a leftover adapter config is not."""
    has_weights = any(path.glob(_ADAPTER_WEIGHTS))
    if has_weights and not (path / ADAPTER_CONFIG).is_file() and not (path / "config.json").is_file():
        raise InputError(f"{path} holds an adapter's weights without their {ADAPTER_CONFIG}")
    return (path / ADAPTER_CONFIG).is_file() and (has_weights or not (path / "config.json").is_file())


def _tokenizer_folder(adapter: Path, base: Path) -> Path:
    """Return the one folder that the tokenizer is read from.

    An adapter must have a whole tokenizer, or only copies of its base's files.
    """
    if any((adapter / name).is_file() for name in _VOCABULARIES):
        return adapter
    for file in (file for pattern in _TOKENIZER_SETTINGS for file in adapter.glob(pattern)):
        check_size(file, MAX_SETTINGS_BYTES)
        if not (base / file.name).is_file() or (base / file.name).read_bytes() != file.read_bytes():
            raise InputError(
                f"{adapter} has a {file.name} of its own, but no tokenizer; "
                f"copy the tokenizer's files that it lacks from {base}"
            )
    return base


def _read_architecture(path: Path, key: str, backend: str | None, changes: dict[str, Any]) -> Architecture:
    """Read the folder's `config.json`, with `changes` in the place of its own values for those settings."""
    config, classifier_allowed = with_changes(read_json(path / "config.json"), changes), key != "model.path"
    _check_counts(config)
    try:
        model = replace(read_architecture(config, classifier_allowed), config_changes=tuple(changes.items()))
        if not (backend == "fsdp" and model.was_generic and not changes and _has_other_tensors(path, model)):
            return model
    except NotOnMegatronError as error:
        if backend != "fsdp":
            section = key.partition(".")[0]
            role = section if section in ("critic", "reference", "teacher") else "actor"
            raise NotOnMegatronError(f"{error}; set {role}.backend=fsdp" if backend else str(error)) from None
    from megarl.weights.hf_model import read_generic_model  # which imports torch

    return replace(read_generic_model(path, classifier_allowed, changes), config_changes=tuple(changes.items()))


def _checked_overrides(path: Path, key: str, backend: str | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse an override that is neither in `config.json` nor changes the model, since it is probably misspelt."""
    known = language_config(read_json(path / "config.json"))
    overrides = with_rope_in_place(known, given)
    for name in (name for name, value in overrides.items() if name not in known and value is not None):
        others = {other: value for other, value in overrides.items() if other != name}
        with_it, without = (_read_architecture(path, key, backend, changes) for changes in (overrides, others))
        if replace(with_it, config_changes=()) == replace(without, config_changes=()):
            raise InputError(
                f"model.override_config.{name} is not in its config.json, and changes nothing that megarl reads"
                f"{did_you_mean(name, known)}"
            )
    return overrides


def _has_other_tensors(path: Path, model: Architecture) -> bool:
    """Return whether the files differ from the family's usual ones. transformers' loader may still take them."""
    try:
        _open_safetensors(path, model)
    except InputError as error:  # any other fault, such as weights that are not downloaded yet, is for `open_folder`
        return isinstance(error, WrongTensorsError)
    return False


def _check_counts(config: dict[str, Any]) -> None:
    """Refuse absurd numbers of layers or experts, since listing their tensors would take all memory."""

    def largest(settings: dict[str, Any], keys: tuple[str, ...]) -> int:
        return max([1, *(count for key in keys if isinstance(count := settings.get(key), int))])

    for settings in (config, *(section for section in config.values() if isinstance(section, dict))):
        layers, experts = largest(settings, _LAYER_COUNTS), largest(settings, EXPERT_COUNT_KEYS)
        if layers > _MAX_LAYERS or layers * experts > _MAX_EXPERTS:
            raise InputError(
                f"config.json has {layers} layers and {layers * experts} MLPs or experts in all, "
                f"which is over the limit of {_MAX_LAYERS} and {_MAX_EXPERTS}"
            )


def _open_weights(path: Path, architecture: Architecture) -> ModelFolder:
    if (path / ADAPTER_CONFIG).is_file() and not has_safetensors(path):
        raise InputError(f"{path} holds a LoRA adapter alone, and no {ADAPTER_FILE}; use a run's hf/")
    if (path / METADATA).is_file() and not has_safetensors(path):
        form, carried = read_origin(path)
        return ModelFolder(path, architecture, _megatron_types(path, architecture), {}, form=form, carried=carried)
    return _open_safetensors(path, architecture)


def _open_safetensors(path: Path, model: Architecture) -> ModelFolder:
    whole_config = read_json(path / "config.json")
    config, (in_files, other_files) = language_config(whole_config), stored_tensors(path, whole_config)
    quantisation = read_quantisation(config)
    stored = dequantised(path, in_files, quantisation)
    carried = {name: stored.pop(name) for name in sorted(carried_names(config, model, stored))}
    if not stored:
        raise InputError(f"{path} has no tensor under a name that megarl knows for a language model")
    files = {name: tensor.file for name, tensor in in_files.items()}
    folder = ModelFolder(path, model, {}, files, quantisation, carried=carried)
    if model.converted_by_transformers:
        from megarl.weights.hf_model import check_stored_names

        form = names_form(stored) if model.multimodal else StoredForm()
        unread, tied_pairs = check_stored_names(path, model, list(map(form.text_name, stored)))
        largest = max(stored.values(), key=lambda tensor: math.prod(tensor.shape))
        folder = replace(folder, stored_dtype=DTYPES.get(largest.code))
    else:
        unread = [name for name in stored if name.endswith("inv_freq")]  # old exports store it
        stored = {name: tensor for name, tensor in stored.items() if name not in unread}
        form = found_form(model, {name: tensor.shape for name, tensor in stored.items()})
        tied_pairs = [(EMBEDDING, HEAD)] if model.tied else []
        folder = replace(folder, dtypes=canonical_types(path, model, form, stored))
    for pair in tied_pairs:
        first, second = (in_files.get(form.stored_name(name)) for name in pair)
        # The loader compares a pair that has two types.
        if first and second and first.code == second.code and not same_bits(first, second):
            raise untied_error(path)
    return replace(folder, form=form, unread=(*other_files, *sorted(unread)))


def _megatron_types(path: Path, architecture: Architecture) -> dict[str, str]:
    index = read_index(path)
    stored = found_format(architecture, index)
    expected = stored.shapes()
    shapes = {
        key: tensor.shape for key, tensor in index.items() if not key.startswith(("optimizer.", "chained_", TOWER))
    }
    for key in shapes.keys() & expected.keys() & set(_PADDED):
        shapes[key] = (min(shapes[key][0], expected[key][0]), *shapes[key][1:])
    check_tensors(path, shapes, expected)
    return {piece.tensor: index[stored.key(piece.parameter)].dtype for piece in stored.layout.pieces}


def fetch(model: str, key: str, patterns: list[str], revision: str | None = None) -> Path:
    """Return a model's folder. Of one on the hub, download the files that match `patterns`. Raises InputError."""
    if (Path(model) / "actor" / METADATA).is_file():  # a training checkpoint
        return Path(model) / "actor"
    if Path(model).is_dir():
        return Path(model)
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise InputError(f"{key}={model} is not a folder")
    failure = f"{key}={model} is not a folder, and the hub did not serve it"
    return download(model, failure, allow_patterns=patterns, ignore_patterns=["*/*"], revision=revision)
