"""Writing a Hugging Face folder: its safetensors files, their index, and the settings that go with the weights."""

import json
import math
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from megarl.models.architecture import Architecture, TensorSet
from megarl.models.families import FAMILIES
from megarl.weights.files.companions import copy_companions
from megarl.weights.files.folder import (
    INDEX,
    PREDICTION_LAYERS,
    SINGLE_FILE,
    ModelFolder,
    read_json,
    write_json,
)
from megarl.weights.files.headers import DTYPES
from megarl.weights.layouts.cuts import in_batches

FILE_BYTES = 4 << 30


class SafetensorsFiles:
    """Safetensors files that are laid out first and then filled by rows, in any order.

    The library itself writes only whole files.
    """

    def __init__(self, folder: Path, model: Architecture, dtypes: Mapping[str, str], file_bytes: int) -> None:
        self._folder, self._shapes, self._dtypes = folder, model.tensors(), dtypes
        self._sizes = {name: math.prod(shape) * _itemsize(dtypes[name]) for name, shape in self._shapes.items()}
        self._starts: dict[str, tuple[str, int]] = {}
        files = plan_files(model, self._sizes, file_bytes)
        write_file_index(folder, files, sum(self._sizes.values()))
        for file, names in files.items():
            self._write_header(file, names)

    def _write_header(self, file: str, names: list[str]) -> None:
        codes = {dtype: code for code, dtype in DTYPES.items()}
        entries, spans, used = {}, {}, 0
        for name in sorted(names, key=lambda name: -_itemsize(self._dtypes[name])):  # which keeps each aligned
            spans[name] = used, used + self._sizes[name]
            used += self._sizes[name]
            entries[name] = {
                "dtype": codes[self._dtypes[name]],
                "shape": self._shapes[name],
                "data_offsets": spans[name],
            }
        header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
        header += b" " * (-len(header) % 8)
        (self._folder / file).write_bytes(len(header).to_bytes(8, "little") + header)
        self._starts |= {name: (file, 8 + len(header) + start) for name, (start, _) in spans.items()}

    def write(self, name: str, first_row: int, rows: Tensor) -> None:
        """Write some rows of one tensor. It may be called from any thread."""
        file, start = self._starts[name]
        with (self._folder / file).open("r+b") as stream:
            stream.seek(start + first_row * rows[0].nbytes)
            stream.write(rows.contiguous().view(torch.uint8).numpy().data)


def storing(folder: Path, model: Architecture) -> Callable[[Mapping[str, Tensor]], dict[str, Tensor]]:
    """Return a function that turns canonical tensors, shaped as in layouts, into those of the model's files.

    It must be given whole conversion groups. `folder` has the model's `config.json`.
    """
    shapes = model.full_shapes()

    def restored(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: matrix.view(shapes[name]) for name, matrix in tensors.items()}

    if not model.converted_by_transformers:
        return restored
    from megarl.weights.hf_model import stored_form  # importing transformers takes seconds

    convert = stored_form(folder, dict(model.config_changes))
    return lambda tensors: convert(restored(tensors))


def copy_settings(model: ModelFolder, folder: Path, dtype: str | None = None, scalar_head: bool = False) -> None:
    """Write all of a model folder but its weights: the tokenizer, the generation settings and `config.json`.

    The config is changed to describe weights of this `dtype`, and a classifier if `scalar_head` is set.
    """
    source = model.path
    copy_companions(model, folder)
    original = read_json(source / "config.json")
    # The weights are dequantised, and neither a model's own code nor its prediction layers are copied.
    config = {key: value for key, value in original.items() if key not in ("quantization_config", "auto_map")}
    config |= {key: dtype for key in ("dtype", "torch_dtype") if dtype and key in original}
    config |= {PREDICTION_LAYERS: 0} if model.has_prediction_layers else {}
    config |= dict(model.architecture.config_changes)
    if scalar_head or (model.adapter and model.architecture.scalar_head):
        family = FAMILIES.get(config["model_type"])
        causal = (original.get("architectures") or [""])[0] or (family.model_class if family else "")
        classifier = re.sub(
            "(ForCausalLM|LMHeadModel)?$",
            "ForSequenceClassification",
            causal.removesuffix("ForSequenceClassification"),
            count=1,
        )
        config |= {"architectures": [classifier], "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    if config == original:
        shutil.copyfile(source / "config.json", folder / "config.json")
    else:
        write_json(folder / "config.json", config)


def plan_files(model: TensorSet, sizes: Mapping[str, int], file_bytes: int) -> dict[str, list[str]]:
    """Divide the tensors among safetensors files, given their sizes in bytes. Return their names by file name."""
    files = in_batches(model, file_bytes, sizes)
    if len(files) == 1:
        return {SINGLE_FILE: files[0]}
    return {f"model-{number:05}-of-{len(files):05}.safetensors": names for number, names in enumerate(files, 1)}


def write_file_index(folder: Path, files: Mapping[str, list[str]], total_bytes: int) -> None:
    """Write `model.safetensors.index.json`, unless there is only one file."""
    if len(files) > 1:
        weight_map = {name: file for file, names in files.items() for name in names}
        write_json(folder / INDEX, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})


def _itemsize(dtype: str) -> int:
    size: int = getattr(torch, dtype).itemsize
    return size
