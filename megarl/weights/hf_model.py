"""transformers' own model classes: what their tensors are, and how they are stored."""

import contextlib
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from megarl.errors import InputError
from megarl.models.architecture import HEAD, SCORE, Architecture
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.base import Layer
from megarl.models.blocks.mlp import Mlp
from megarl.models.families import generic_engine_support
from megarl.models.generic import GenericModel
from megarl.models.language_model import is_multimodal, language_config
from megarl.models.rope import Rope
from megarl.models.tensors import GenericTensor
from megarl.weights.files.json_files import read_json

_ANY_LENGTH = 1 << 20  # for a model that states no limit
_NOT_CALLED = re.compile(r"\.(mixer|mamba)\.(dt_proj|out_proj)\.")  # Mamba's kernels read their weights directly
# Old versions of transformers stored these, and newer ones compute them.
_COMPUTED = (r"inv_freq$", r"(^|\.)position_ids$", r"(attn|attention)\.(bias|masked_bias|causal_mask)$")
_OPTIONAL_KERNEL = re.compile(r"torch_\w+_rule|causal_conv1d_\w+")
_CONSTANTS: dict[torch.dtype, Any] = {torch.int32: "int32", torch.int64: "int64"}


def _language_settings(folder: Path, changes: Mapping[str, Any] | None = None) -> Any:
    """Return transformers' config for the folder's language model, which is not quantised once megarl has read it."""
    whole = read_json(folder / "config.json")
    text = language_config(whole) | dict(changes or {})
    if text == whole:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    else:
        config = transformers.AutoConfig.for_model(**text)
    vars(config).pop("quantization_config", None)
    return config


def skeleton(
    folder: Path,
    dtype: torch.dtype,
    window: int | None = None,
    config_changes: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Build transformers' causal language model in evaluation mode, with buffers on the host and parameters on `meta`.

    `window` takes the place of its sliding window, if it has one, and `config_changes` that of other settings.
    """
    config = _language_settings(folder, config_changes)
    if window and getattr(config, "sliding_window", None):
        config.sliding_window = window
    if getattr(config, "attn_logit_softcapping", None):  # which transformers' default attention leaves out
        options["attn_implementation"] = "eager"
    return built_without_memory(transformers.AutoModelForCausalLM, config, dtype, **options)


def built_without_memory(auto_class: Any, config: Any, dtype: torch.dtype, **options: Any) -> Any:
    """Build a model in evaluation mode, with buffers on the host and parameters on `meta`."""
    from transformers.initialization import no_init_weights

    def without_memory(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with quiet(), no_init_weights(), nn.modules.module.register_module_parameter_registration_hook(without_memory):
        model = auto_class.from_config(config, dtype=dtype, trust_remote_code=False, **options)
    model.tie_weights()
    stored = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if name in stored and buffer.is_floating_point():
            buffer.data = buffer.data.to(torch.float32 if _stays_in_fp32(model, name) else dtype)
    return model.eval()


def _stays_in_fp32(model: Any, buffer: str) -> bool:
    """Return whether a buffer is kept in fp32 whatever the weights' type, as a router's bias must be."""
    return any(part in buffer for part in ("_bias", *(model._keep_in_fp32_modules_strict or ())))


@contextlib.contextmanager
def plain_kernels(model: Any) -> Iterator[None]:
    """Inside the block, the model runs on a CPU even where flash-linear-attention or causal-conv1d is installed.

    transformers 5.19 takes their kernels, which need a GPU, whatever the device.
    """
    names = vars(sys.modules[type(model).__module__])
    chosen = {name: names[name] for name in names if _OPTIONAL_KERNEL.fullmatch(name) and callable(names[name])}
    names.update({name: inspect.unwrap(function) for name, function in chosen.items()})
    try:
        yield
    finally:
        names.update(chosen)


def give_memory(module: nn.Module, make: Callable[[nn.Parameter], Tensor]) -> None:
    """Give each of the module's `meta` parameters the tensor that `make` returns for it. Tied ones stay tied."""
    for parameter in module.parameters():
        if parameter.is_meta:
            torch.utils.swap_tensors(parameter, nn.Parameter(make(parameter), parameter.requires_grad))


def read_generic_model(
    folder: Path, classifier_allowed: bool, config_changes: Mapping[str, Any] | None = None
) -> GenericModel:
    """Describe the folder's model by building transformers' class for it, without memory. Raises InputError."""
    try:
        model = skeleton(folder, torch.float32, config_changes=config_changes)
    except Exception as error:  # a model's constructor can raise anything
        reason = re.split(r"\n|\. Should contain one of", str(error).strip())[0]  # which goes on to list every model
        raise InputError(f"transformers {transformers.__version__} has no causal model for it: {reason}") from None
    config, kind = model.config, type(model).__name__
    classes = config.architectures or [kind]
    classifier = classifier_allowed and classes[0].endswith("ForSequenceClassification")
    if config.is_encoder_decoder or not (kind in classes or classifier):
        raise InputError(f"config.json describes a {classes[0]}, where a {kind} is needed")

    def size(name: str, default: int) -> int:
        value = getattr(config, name, None)
        return value if isinstance(value, int) and value > 0 else default

    vocab, width = model.get_input_embeddings().weight.shape
    hidden, heads = size("hidden_size", width), size("num_attention_heads", 1)
    head_dim, head = size("head_dim", hidden // heads), model.get_output_embeddings()
    head_input = getattr(head, "in_features", hidden)  # which a scalar head reads
    kv_heads = size("num_key_value_heads", heads)
    estimate = Layer(
        Attention(hidden=head_input, heads=heads, kv_heads=kv_heads, head_dim=head_dim, rope=Rope(head_dim)),
        Mlp(hidden=head_input, width=size("intermediate_size", 4 * hidden)),
    )
    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    found = GenericModel(
        family=config.model_type,
        model_class=kind,
        multimodal=is_multimodal(read_json(folder / "config.json")),
        layers=(estimate,) * size("num_hidden_layers", 1),
        hidden=head_input,
        vocab=vocab,
        tied=bool(getattr(config, "tie_word_embeddings", False)),
        max_positions=size("max_position_embeddings", _ANY_LENGTH),
        engines=generic_engine_support(config.model_type),
        parameters=tuple(tensors_of(model)),
        embedding_name=names[model.get_input_embeddings()],
        head_name=names.get(head, HEAD),
    )
    return found.with_scalar_head() if classifier else found


def tensors_of(model: Any) -> Iterator[GenericTensor]:
    """List a model's parameters and stored buffers. Raises InputError."""
    body = set(model.base_model.parameters())
    for name, parameter in model.named_parameters():
        if not parameter.ndim:
            raise InputError(f"FSDP cannot divide the model's {name}, which is a single number")
        kind: Any = _kind(name, model.get_submodule(name.rpartition(".")[0])) if parameter in body else "head"
        yield GenericTensor(name, tuple(parameter.shape), kind)
    stored = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if name in stored and (buffer.is_floating_point() or buffer.dtype in _CONSTANTS):
            floating: Any = "float32" if _stays_in_fp32(model, name) else "buffer"
            yield GenericTensor(name, tuple(buffer.shape), _CONSTANTS.get(buffer.dtype, floating))


def _kind(name: str, module: nn.Module) -> Any:
    """Return a parameter's `GenericTensor.kind`. A layer counts as linear only if a LoRA adapter can go beside it."""
    if not name.endswith(".weight") or "Router" in type(module).__name__ or _NOT_CALLED.search(name):
        return "other"
    return "linear" if isinstance(module, nn.Linear) else "transposed" if isinstance(module, Conv1D) else "other"


def check_stored_names(
    folder: Path, architecture: Architecture, names: Collection[str]
) -> tuple[list[str], list[tuple[str, str]]]:
    """Raises InputError if transformers' loader would drop one of the stored tensors, or leave a parameter random.

    Returns the stored tensors that the model's class skips on purpose, and the pairs of them that it ties.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    model = skeleton(folder, torch.float32)
    held, transforms = model.state_dict(keep_vars=True), get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    skippable = re.compile("|".join([*_COMPUTED, *(model._keys_to_ignore_on_load_unexpected or ())]))
    wanted = {id(held[name]): name for name in architecture.tensors() if name in held}  # tied names have one tensor
    # Masks and other buffers that are not numbers follow from the config.
    masks = ({name for name, _ in model.named_buffers()} & held.keys()) - architecture.tensors().keys()
    sources: dict[int, str] = {}
    skipped, tied_pairs, converted = [], [], False
    for name in sorted(set(names) - {SCORE} if architecture.scalar_head else names):
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, held)
        tensor = id(held.get(target, held.get(name)))
        if tensor in wanted:
            converted |= pattern is not None
            if pattern is None and tensor in sources:
                tied_pairs.append((sources[tensor], name))
            sources[tensor] = name
        elif target in masks or skippable.search(name) or skippable.search(target):
            skipped.append(name)
        else:
            raise InputError(f"{folder} holds the tensor {name}, for which its config.json has no place")
    # One converted tensor can fill several parameters, so for such a model only the loader can tell what is missing.
    missing = [] if converted else [name for tensor, name in wanted.items() if tensor not in sources]
    if architecture.scalar_head and SCORE not in names:
        missing.append(SCORE)
    if parameters := set(missing) - architecture.constants():
        raise InputError(f"{folder} lacks the tensor {min(parameters)}, which its config.json implies")
    return skipped, tied_pairs


class Pretrained(NamedTuple):
    """What transformers' loader made of a folder."""

    tensors: dict[str, Tensor]
    distinct_parameters: set[str]  # of a tied pair, only one name is here
    unread: set[str]  # the tensors that the files lack, or store in another shape


def load_pretrained(folder: Path, stored_dtype: str | None, tensors: dict[str, Tensor] | None = None) -> Pretrained:
    """Load a folder with transformers' own loader, which maps the files where it need not convert them.

    If `tensors` are given, it takes them in the place of the files'.
    """
    config = _language_settings(folder)
    model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    stated = config.dtype
    # "auto" is the config's type, which would round weights that are stored in another.
    misstated = stated and stored_dtype and stated != getattr(torch, stored_dtype)
    dtype = torch.float32 if misstated else "auto"
    with quiet():
        model, report = model_class.from_pretrained(
            folder if tensors is None else None,
            config=config,
            state_dict=tensors,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    unread = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    return Pretrained(model.state_dict(), set(dict(model.named_parameters())), unread)


def stored_form(folder: Path, config_changes: Mapping[str, Any]) -> Callable[[dict[str, Tensor]], dict[str, Tensor]]:
    """Return a function that converts whole layers from transformers' form in memory to that of the model's files."""
    from transformers.core_model_loading import revert_weight_conversion

    model = skeleton(folder, torch.float32, config_changes=config_changes)
    return lambda tensors: revert_weight_conversion(model, tensors)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers' warnings and progress bars inside the block."""
    level, bars = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)
        if bars:
            transformers.logging.enable_progress_bar()
