"""Writing a Hugging Face folder: its safetensors files, their index, and the settings that go with the weights."""

import json
import math
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megarl.models.architecture import Architecture
from megarl.models.language_model import ALIASES, is_multimodal, language_config, with_changes, without_loading_keys
from megarl.models.stored_form import Place, StoredForm, names_form
from megarl.weights.files.carrying import carried_batches, write_carried
from megarl.weights.files.companions import copy_companions
from megarl.weights.files.contents import INDEX, PREDICTION_LAYERS, SINGLE_FILE
from megarl.weights.files.folder import ModelFolder
from megarl.weights.files.headers import DTYPES
from megarl.weights.files.json_files import read_json, write_json
from megarl.weights.layouts.cuts import in_batches

FILE_BYTES = 4 << 30


class FilePlan(NamedTuple):
    """The safetensors files of a Hugging Face folder, by name."""

    trained: dict[str, list[str]]  # the canonical tensors in each
    carried: dict[str, list[str]]


def plan_files(source: ModelFolder, model: Architecture, sizes: Mapping[str, int], file_bytes: int) -> FilePlan:
    """Divide a model's tensors among files, given their sizes in bytes. `source` is the folder that it came from.

    If the model has a vision tower, that takes the place of the one that `source` carries.
    """
    groups = source.export_form.groups(model.language_model) + [[name] for name in model.tower_shapes]
    trained, replaced = in_batches(groups, file_bytes, sizes), {source.tower_names[name] for name in model.tower_shapes}
    still_carried = {name: tensor for name, tensor in source.carried.items() if name not in replaced}
    named = list(name_files([*trained, *carried_batches(replace(source, carried=still_carried))]).items())
    return FilePlan(dict(named[: len(trained)]), dict(named[len(trained) :]))


def name_files(batches: list[list[str]]) -> dict[str, list[str]]:
    """Give each batch of tensors the name of a safetensors file."""
    if len(batches) == 1:
        return {SINGLE_FILE: batches[0]}
    return {f"model-{number:05}-of-{len(batches):05}.safetensors": names for number, names in enumerate(batches, 1)}


def write_file_index(folder: Path, files: Mapping[str, list[str]], total_bytes: int) -> None:
    """Write `model.safetensors.index.json`, unless there is only one file."""
    if len(files) > 1:
        weight_map = {name: file for file, names in files.items() for name in names}
        write_json(folder / INDEX, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})


class SafetensorsFiles:
    """A native model's safetensors files, which are laid out first and then filled by rows, in any order.

    The library itself writes only whole files.
    """

    def __init__(self, folder: Path, source: ModelFolder, file_bytes: int) -> None:
        """Write the headers, the carried tensors and the index."""
        model = source.architecture
        self._folder, (self._shapes, places) = folder, source.export_form.tensors(model)
        self._dtypes = {places[name].stored: dtype for name, dtype in source.dtypes.items()}
        self._starts: dict[str, tuple[str, int]] = {}
        sizes = {name: math.prod(shape) * _itemsize(source.dtypes[name]) for name, shape in model.tensors().items()}
        plan = plan_files(source, model, sizes, file_bytes)
        files = {file: list({places[name].stored: 0 for name in names}) for file, names in plan.trained.items()}
        for file, names in files.items():
            self._write_header(file, names)
        carried_bytes = write_carried(source, folder, plan.carried)
        write_file_index(folder, files | plan.carried, sum(sizes.values()) + carried_bytes)

    def _write_header(self, file: str, names: list[str]) -> None:
        codes = {dtype: code for code, dtype in DTYPES.items()}
        entries, spans, used = {}, {}, 0
        for name in sorted(names, key=lambda name: -_itemsize(self._dtypes[name])):  # which keeps each aligned
            spans[name] = used, used + math.prod(self._shapes[name]) * _itemsize(self._dtypes[name])
            used = spans[name][1]
            entries[name] = {
                "dtype": codes[self._dtypes[name]],
                "shape": self._shapes[name],
                "data_offsets": spans[name],
            }
        header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
        header += b" " * (-len(header) % 8)
        (self._folder / file).write_bytes(len(header).to_bytes(8, "little") + header)
        self._starts |= {name: (file, 8 + len(header) + start) for name, (start, _) in spans.items()}

    def write(self, place: Place, first_row: int, rows: Tensor) -> None:
        """Write some rows of the tensor at `place`, or all of a transposed matrix. Any thread may call it."""
        file, start = self._starts[place.stored]
        start += (place.matrix or 0) * math.prod(self._shapes[place.stored][1:]) * rows.itemsize
        with (self._folder / file).open("r+b") as stream:
            stream.seek(start + (place.first_row + first_row) * rows[0].nbytes)
            stream.write((rows.T if place.transposed else rows).contiguous().view(torch.uint8).numpy().data)


def storing(folder: Path, model: Architecture, form: StoredForm) -> Callable[[Mapping[str, Tensor]], dict[str, Tensor]]:
    """Return a function that turns canonical tensors, shaped as in layouts, into those of files in this form.

    It must be given whole groups of `form.groups`. `folder` has the model's `config.json`.
    """
    if not model.converted_by_transformers:
        return lambda tensors: _assembled(model, form, tensors)
    from megarl.weights.hf_model import stored_form  # importing transformers takes seconds

    convert, shapes = stored_form(folder, dict(model.config_changes)), model.full_shapes()

    def converted(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        stored = convert({name: matrix.view(shapes[name]) for name, matrix in tensors.items()})
        if not model.multimodal:
            return stored
        given = names_form(stored)  # some text-only classes add a multimodal model's prefix themselves
        return {form.stored_name(given.text_name(name)): tensor for name, tensor in stored.items()}

    return converted


def _assembled(model: Architecture, form: StoredForm, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    (shapes, places), stored = form.tensors(model), dict[str, Tensor]()
    for name, tensor in tensors.items():
        place = places[name]
        if place.matrix is None and tensor.numel() == math.prod(shapes[place.stored]):
            stored[place.stored] = tensor.view(shapes[place.stored])
            continue
        if place.stored not in stored:
            stored[place.stored] = tensor.new_empty(shapes[place.stored])
        matrix = stored[place.stored] if place.matrix is None else stored[place.stored][place.matrix]
        (matrix.T if place.transposed else matrix)[place.first_row : place.first_row + len(tensor)] = tensor
    return stored


def copy_settings(model: ModelFolder, folder: Path, dtype: str | None = None, scalar_head: bool = False) -> None:
    """Write all of a model folder but its weights: the tokenizer, the generation settings and `config.json`.

    The config is changed to describe weights of this `dtype`, and a text-only classifier if `scalar_head` is set.
    """
    source, architecture = model.path, model.architecture
    copy_companions(model, folder)
    config = original = read_json(source / "config.json")
    classifier = scalar_head or (model.adapter is not None and architecture.scalar_head)
    if is_multimodal(config) and (classifier or model.form is None):
        config = {"architectures": [architecture.model_class]} | language_config(config)
    elif config.get("model_type") in ALIASES:  # which transformers could load only with the model's own code
        config = language_config(config)
    changes: dict[str, Any] = {
        key: dtype for key in ("dtype", "torch_dtype") if dtype and key in language_config(config)
    }
    changes |= {PREDICTION_LAYERS: 0} if classifier and config.get(PREDICTION_LAYERS) else {}
    config = with_changes(_exported(config), changes | dict(architecture.config_changes))
    if classifier:
        causal = architecture.model_class
        name = re.sub("(ForCausalLM|LMHeadModel)?$", "ForSequenceClassification", causal, count=1)
        config |= {"architectures": [name], "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    if config == original:
        shutil.copyfile(source / "config.json", folder / "config.json")
    else:
        write_json(folder / "config.json", config)


def _exported(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config as an export has it: the weights are dequantised, and a model's own code is not copied."""
    kept = without_loading_keys(config)
    return kept | ({"text_config": _exported(kept["text_config"])} if kept.get("text_config") else {})


def _itemsize(dtype: str) -> int:
    size: int = getattr(torch, dtype).itemsize
    return size
