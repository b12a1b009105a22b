"""What a Hugging Face folder's safetensors files hold, sorted and checked by their headers alone, without torch."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from megarl.errors import InputError
from megarl.models.architecture import EMBEDDING, HEAD, SCORE, Architecture
from megarl.models.families import FAMILIES
from megarl.models.layout import Shape
from megarl.models.quantisation import FP8_SCALES, MXFP4_BLOCKS, MXFP4_GROUP, MXFP4_SCALES, Quantisation
from megarl.models.stored_form import StoredForm, names_form
from megarl.weights.files.headers import DTYPES, StoredTensor, read_headers, same_bits
from megarl.weights.files.json_files import read_json
from megarl.weights.files.megatron_index import METADATA

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
PREDICTION_LAYERS = "num_nextn_predict_layers"
_MOST_PREDICTION_LAYERS = 8


class WrongTensorsError(InputError):
    """A folder's tensors do not have the names and shapes that its `config.json` implies."""


def has_safetensors(path: Path) -> bool:
    return (path / SINGLE_FILE).is_file() or (path / INDEX).is_file()


def stored_tensors(path: Path, config: dict[str, Any]) -> tuple[dict[str, StoredTensor], list[str]]:
    """Return the tensors in the files that transformers would read, and the names of any other safetensors files."""
    if not has_safetensors(path):
        raise InputError(
            f"{path} has neither {SINGLE_FILE} nor {INDEX}, nor Megatron's {METADATA}; megarl reads no other weights"
        )
    entry = SINGLE_FILE if (path / SINGLE_FILE).is_file() else INDEX
    if (named := config.get("transformers_weights") or entry) != entry:
        raise InputError(
            f"{path}/config.json sets transformers_weights={named!r}, and megarl would read {entry}; "
            "load the model with transformers, and save it into an empty folder"
        )
    shards = shards_of(path) if (path / INDEX).is_file() else []
    stored = read_headers([path / SINGLE_FILE] if entry == SINGLE_FILE else shards)
    if not stored:
        raise InputError(f"{path / entry} lists no tensors")
    if entry == SINGLE_FILE:
        sharded = read_headers(file for file in shards if file.name != SINGLE_FILE and file.is_file())
        for name, tensor in sharded.items():
            if name not in stored or not same_bits(stored[name], tensor):
                raise InputError(
                    f"{path} holds two models, which differ in {name}: one in {SINGLE_FILE}, and one in the files "
                    f"of {INDEX}; remove {SINGLE_FILE} or {INDEX}, whichever is out of date"
                )
    return stored, sorted(file.name for file in set(path.glob("*.safetensors")) - {*shards, path / SINGLE_FILE})


def shards_of(path: Path) -> list[Path]:
    """Return the safetensors files that a folder's index names."""
    weight_map = read_json(path / INDEX).get("weight_map", {})
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise InputError(f"{path / INDEX} needs a weight_map from tensors to file names")
    return [path / name for name in sorted(set(weight_map.values()))]


def dequantised(
    path: Path, stored: Mapping[str, StoredTensor], quantisation: Quantisation | None
) -> dict[str, StoredTensor]:
    """Return the tensors as they are once read: a quantised one and its scales become one tensor in bfloat16."""
    tensors = dict(stored)
    if quantisation is None:
        return tensors
    for name, tensor in stored.items():
        if quantisation.block and tensor.code == "F8_E4M3" and len(tensor.shape) > 1:
            *stack, rows, columns = tensor.shape
            blocks = -(-rows // quantisation.block[0]), -(-columns // quantisation.block[1])
            _take_scales(path, tensors, name + FP8_SCALES, (*stack, *blocks), DTYPES)
            tensors[name] = tensor._replace(code="BF16")
        elif not quantisation.block and name.endswith(MXFP4_BLOCKS):
            if tensor.code != "U8" or len(tensor.shape) != 4 or tensor.shape[3] != MXFP4_GROUP // 2:
                raise InputError(f"{path} stores {name} as {tensor.code} {tensor.shape}, which is not MXFP4")
            plain, (experts, outputs, groups, _) = name.removesuffix(MXFP4_BLOCKS), tensors.pop(name).shape
            _take_scales(path, tensors, plain + MXFP4_SCALES, (experts, outputs, groups), ["U8"])
            tensors[plain] = StoredTensor(tensor.file, plain, (experts, groups * MXFP4_GROUP, outputs), "BF16")
    return tensors


def _take_scales(path: Path, tensors: dict[str, StoredTensor], name: str, shape: Shape, codes: Collection[str]) -> None:
    scales = tensors.pop(name, None)
    check_tensors(path, {name: scales.shape} if scales else {}, {name: shape})
    if scales and scales.code not in codes:
        raise InputError(f"{path} stores {name} as {scales.code}, which its config.json does not explain")


def carried_names(config: Mapping[str, Any], model: Architecture, names: Collection[str]) -> set[str]:
    """Return the stored tensors that are not trained, and go into an export as they are.

    They are those of multi-token prediction, which DeepSeek and GLM store as further layers, and all of a multimodal
    model that is not its language model. `config` is the language model's.
    """
    family, form = FAMILIES.get(model.family), names_form(names)
    usual = family.defaults.get(PREDICTION_LAYERS) if family else None
    count = config.get(PREDICTION_LAYERS, config.get("num_mtp_layers", usual))
    further = [f"{form.body}layers.{len(model.layers) + number}." for number in range(_MOST_PREDICTION_LAYERS)]
    prefixes = (
        *further[: count if isinstance(count, int) else 0],
        *(layer for layer in further if f"{layer}eh_proj.weight" in names),  # people set the count to 0, and keep it
        *(family.carried if family else ()),
    )
    carried = {name for name in names if name.startswith(prefixes)}
    if model.multimodal:
        carried |= {name for name in names if not name.startswith((form.body, form.head, "lm_head.", "v_head.", SCORE))}
    return carried


def canonical_types(
    path: Path, model: Architecture, form: StoredForm, stored: Mapping[str, StoredTensor]
) -> dict[str, str]:
    """Check that these are exactly a native model's tensors, and return the type of each canonical one."""
    expected, tensors = form.tensors(model), dict(stored)
    if model.tied and form.stored_name(HEAD) in tensors:  # a tied pair may be stored under either name, or both
        tensors.setdefault(form.stored_name(EMBEDDING), tensors.pop(form.stored_name(HEAD)))
    check_tensors(path, {name: tensor.shape for name, tensor in tensors.items()}, expected.shapes)
    for name, tensor in tensors.items():
        if tensor.code not in DTYPES:
            raise InputError(f"{path} stores {name} as {tensor.code}, which its config.json does not explain")
    return {name: DTYPES[tensors[expected.places[name].stored].code] for name in model.tensors()}


def check_tensors(path: Path, shapes: dict[str, Shape], expected: dict[str, Shape]) -> None:
    for name, shape in expected.items():
        if name not in shapes:
            raise WrongTensorsError(f"{path} lacks the tensor {name}, which its config.json implies")
        if shapes[name] != shape:
            raise WrongTensorsError(f"{path} stores {name} as {shapes[name]}, and its config.json implies {shape}")
    if extra := shapes.keys() - expected.keys():
        raise WrongTensorsError(f"{path} holds the tensor {min(extra)}, for which its config.json has no place")
