"""transformers' own model classes: what their tensors are, and how they are stored."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from megarl.errors import InputError
from megarl.weights.architecture import SCORE, Architecture, Listed

if TYPE_CHECKING:
    from megarl.weights.files.folder import ModelFolder

_ANY_LENGTH = 1 << 20  # for a model that states no limit
_NOT_CALLED = re.compile(r"\.(mixer|mamba)\.(dt_proj|out_proj)\.")  # Mamba's kernels read their weights directly
_CONSTANTS: dict[torch.dtype, Any] = {torch.int32: "int32", torch.int64: "int64"}


def skeleton(folder: Path, dtype: torch.dtype, window: int | None = None, **options: Any) -> Any:
    """The causal model, in evaluation mode. Its buffers are on the host, and its parameters have no memory yet.

    `window` takes the place of its sliding window, if it has one.
    """
    from transformers.initialization import no_init_weights

    def without_memory(_module: nn.Module, _name: str, own: nn.Parameter) -> Any:
        return own if own.is_meta else nn.Parameter(own.to("meta"), own.requires_grad)

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if window and getattr(config, "sliding_window", None):
        config.sliding_window = window
    if getattr(config, "attn_logit_softcapping", None):  # which transformers' default attention leaves out
        options["attn_implementation"] = "eager"
    with _quiet(), no_init_weights(), nn.modules.module.register_module_parameter_registration_hook(without_memory):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False, **options)
    model.tie_weights()
    stored = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if name in stored and buffer.is_floating_point():
            buffer.data = buffer.data.to(torch.float32 if _stays_in_fp32(model, name) else dtype)
    return model.eval()


def _stays_in_fp32(model: Any, buffer: str) -> bool:
    """As routers' biases must."""
    return any(part in buffer for part in ("_bias", *(model._keep_in_fp32_modules_strict or ())))


def give_memory(module: nn.Module, make: Callable[[nn.Parameter], Tensor]) -> None:
    """To the parameters that have none. Tied ones stay tied."""
    for parameter in module.parameters():
        if parameter.is_meta:
            torch.utils.swap_tensors(parameter, nn.Parameter(make(parameter), parameter.requires_grad))


def list_tensors(folder: Path, classifier_allowed: bool) -> Architecture:
    """For a model outside the weight map. Raises InputError."""
    try:
        model = skeleton(folder, torch.float32)
    except Exception as error:  # a model's constructor can raise anything
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"transformers {transformers.__version__} has no causal model for it: {reason}") from None
    config, kind = model.config, type(model).__name__
    classes = config.architectures or [kind]
    classifier = classifier_allowed and classes[0].endswith("ForSequenceClassification")
    if config.is_encoder_decoder or not (kind in classes or classifier):
        raise InputError(f"config.json describes a {classes[0]}, where a {kind} is needed")
    if getattr(config, "quantization_config", None):
        raise InputError("config.json has a quantization_config; save this model in bfloat16 first")

    def size(name: str, default: int) -> int:
        value = getattr(config, name, None)
        return value if isinstance(value, int) and value > 0 else default

    vocab, width = model.get_input_embeddings().weight.shape
    hidden, heads = size("hidden_size", width), size("num_attention_heads", 1)
    found = Architecture(
        family=config.model_type,
        layers=size("num_hidden_layers", 1),
        hidden=getattr(model.get_output_embeddings(), "in_features", hidden),  # which a scalar head reads
        heads=heads,
        kv_heads=size("num_key_value_heads", heads),
        head_dim=size("head_dim", hidden // heads),
        intermediate=size("intermediate_size", 4 * hidden),
        vocab=vocab,
        tied=bool(getattr(config, "tie_word_embeddings", False)),
        max_positions=size("max_position_embeddings", _ANY_LENGTH),
        listed=tuple(_listed(model)),
    )
    return found.with_scalar_head() if classifier else found


def _listed(model: Any) -> Iterator[Listed]:
    body = set(model.base_model.parameters())
    for name, parameter in model.named_parameters():
        if not parameter.ndim:
            raise InputError(f"FSDP cannot divide the model's {name}, which is a single number")
        kind: Any = _kind(name, model.get_submodule(name.rpartition(".")[0])) if parameter in body else "head"
        yield Listed(name, tuple(parameter.shape), kind)
    stored = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if name in stored and (buffer.is_floating_point() or buffer.dtype in _CONSTANTS):
            floating: Any = "float32" if _stays_in_fp32(model, name) else "buffer"
            yield Listed(name, tuple(buffer.shape), _CONSTANTS.get(buffer.dtype, floating))


def _kind(name: str, module: nn.Module) -> Any:
    """A linear layer counts as one only if an adapter can go beside it."""
    if not name.endswith(".weight") or "Router" in type(module).__name__ or _NOT_CALLED.search(name):
        return "other"
    return "linear" if isinstance(module, nn.Linear) else "transposed" if isinstance(module, Conv1D) else "other"


def pretrained_tensors(folder: "ModelFolder") -> dict[str, Tensor]:
    """Through transformers' own loader, which maps the files where it need not convert them."""
    load: Any = transformers.AutoModelForCausalLM.from_pretrained
    with _quiet():
        model, report = load(
            folder.path, dtype="auto", trust_remote_code=False, output_loading_info=True, ignore_mismatched_sizes=True
        )
    tensors: dict[str, Tensor] = model.state_dict()
    if folder.architecture.scalar_head and SCORE in folder.files:
        with safe_open(folder.files[SCORE], framework="pt") as stored:
            tensors[SCORE] = stored.get_tensor(SCORE)
    unread = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    for name, shape, _ in folder.architecture.listed:
        if name in unread or name not in tensors or tensors[name].shape != shape:
            raise InputError(f"{folder.path} lacks the tensor {name} of shape {shape}, which its config.json implies")
    return tensors


def storing(folder: Path, architecture: Architecture) -> Callable[[Mapping[str, Tensor]], dict[str, Tensor]]:
    """Gives a function from whole blocks, as they leave a bucket, to the tensors of the model's files."""
    from transformers.core_model_loading import revert_weight_conversion

    model, listed = skeleton(folder, torch.float32), {own.name: own for own in architecture.listed}

    def shaped(own: Listed, words: Tensor) -> Tensor:
        return (words.view(getattr(torch, own.kind)) if own.constant and own.kind != "buffer" else words).view(
            own.shape
        )

    return lambda tensors: revert_weight_conversion(model, {n: shaped(listed[n], own) for n, own in tensors.items()})


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    level, bars = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)
        if bars:
            transformers.logging.enable_progress_bar()
