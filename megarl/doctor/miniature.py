"""A miniature of a model: its own kind of layers and head sizes, but few and narrow, and with random weights."""

import json
import string
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from megarl.errors import InputError
from megarl.models.architecture import Architecture
from megarl.models.families import FAMILIES, read_architecture
from megarl.models.language_model import language_config
from megarl.models.miniature import ALIGNMENT, EXPERT_COUNT_KEYS, WINDOW, Cuts, fewer_experts, narrowed
from megarl.planner.models import shipped_config
from megarl.weights.files.contents import PREDICTION_LAYERS
from megarl.weights.files.folder import fetch_config, find_architecture
from megarl.weights.files.json_files import read_json

Config = dict[str, Any]

_VOCAB = 512
_SYMBOLS = ["<pad>", "<s>", "</s>", "Ġ", "Ċ", *string.ascii_lowercase]  # Ġ and Ċ are a space and a newline
_SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}"
    "{{ '</s>' if message.role == 'assistant' else '\n' }}{% endfor %}"
)
# These describe the real model's files.
_STORAGE_KEYS = ("quantization_config", "auto_map", "architectures", "dtype", "torch_dtype", PREDICTION_LAYERS)
# transformers' usual names, for a model that only it defines.
_WIDTH_KEYS = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size", "ffn_dim", "n_inner")


def read_config(
    path: str, key: str, backend: str, notice: Callable[[str], None], overrides: dict[str, Any] | None = None
) -> tuple[Config, Architecture]:
    """Return a language model's config and its architecture, without downloading its weights. Raises InputError."""
    try:
        architecture = find_architecture(path, key, backend, overrides)
    except InputError as error:
        shipped = shipped_config(path)
        if shipped is None:
            raise
        notice(f"{error}. Its sizes are taken from the shipped recipes, without its other settings")
        return language_config(shipped), read_architecture(shipped)
    config = language_config(read_json(fetch_config(path, key) / "config.json"))
    return config | dict(architecture.config_changes), architecture


def shrunk_config(config: Config, model: Architecture, cuts: Cuts) -> Config:
    """Return the config of a miniature of the model.

    No size is larger than the real model's, and any parallel size that divides the real model and `cuts` divides the
    miniature.
    """
    config = {key: value for key, value in config.items() if key not in _STORAGE_KEYS} | _SPECIAL_TOKENS
    config = _shrunk_native(config, model, cuts) if model.layers_are_exact else _shrunk_generic(config, model, cuts)
    # It keeps the real vocabulary's remainder, and so needs padding where that does.
    return config | {"vocab_size": min(model.vocab, _VOCAB + model.vocab % 128)}


def save_miniature(config: Config, folder: Path, classifier: bool = False) -> None:
    """Save a random model as a Hugging Face folder, with a tokenizer for lower-case text.

    Weights are exact in bfloat16.
    """
    settings = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    # At transformers' usual scale, a narrow model's attention and outputs are all but uniform, and hide mistakes.
    settings.initializer_range = settings.hidden_size**-0.5
    kind: Any = transformers.AutoModelForCausalLM
    if classifier:
        kind, settings.num_labels = transformers.AutoModelForSequenceClassification, 1
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = kind.from_config(settings, dtype=torch.float32, trust_remote_code=False)
        for name, parameter in model.named_parameters():
            # With the usual fast decays, a wrong recurrent state would not show, and transformers' gradient is inexact.
            if name.endswith("linear_attn.A_log"):
                parameter.copy_(torch.linspace(-4, -1, len(parameter)))
            if parameter.ndim == 1:  # a norm of 1 or a bias of 0 could be left out unnoticed
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
            parameter.copy_(parameter.bfloat16())
    model.save_pretrained(folder)
    _save_tokenizer(folder)


def _shrunk_native(config: Config, model: Architecture, cuts: Cuts) -> Config:
    """Return the config with the sizes that the model's blocks and its family choose for a miniature."""
    family, layers = FAMILIES[model.family], min(len(model.layers), max(2, cuts.chunks))
    # transformers gives the padding token's embedding no gradient, and Megatron does.
    sizes: Config = {"num_hidden_layers": layers, "pad_token_id": None}
    for block in model.blocks:
        sizes |= block.miniature_settings(cuts)
    if expert_count := sizes.pop("num_experts", None):
        count_keys = [key for key in EXPERT_COUNT_KEYS if key in config] or [family.expert_count_key]
        sizes |= dict.fromkeys(count_keys, expert_count)
    if family.miniature:
        sizes = family.miniature(model, sizes)
    return _with_first_layers(config, len(model.layers), layers) | sizes


def _shrunk_generic(config: Config, model: Architecture, cuts: Cuts) -> Config:
    """Return a generic model's config with fewer layers and experts, and narrower MLPs.

    It keeps its hidden size and its heads, since only transformers knows which other sizes follow from them.
    """
    settings = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    stated = settings.to_dict()
    layers = max(2, stated.get("first_k_dense_replace", 0) + 1)
    for kinds in _per_layer(stated, len(model.layers)).values():  # up to the first layer of the last kind to appear
        layers = max(layers, 1 + max(kinds.index(kind) for kind in kinds))
    layers = min(layers, len(model.layers))
    sizes = {settings.attribute_map.get("num_hidden_layers", "num_hidden_layers"): layers}
    for key in _WIDTH_KEYS:
        if isinstance(stated.get(key), int) and key in config:
            sizes[key] = narrowed(stated[key], ALIGNMENT * cuts.tp)
    if isinstance(window := stated.get("sliding_window"), int):
        sizes["sliding_window"] = min(window, WINDOW)
    chosen, groups = stated.get("num_experts_per_tok") or 1, stated.get("n_group") or 1
    for key in EXPERT_COUNT_KEYS:
        if count := stated.get(key):
            fewer = fewer_experts(count, chosen, groups, stated.get("topk_group") or 1, cuts)
            sizes |= dict.fromkeys({key, *(config.keys() & set(EXPERT_COUNT_KEYS))}, fewer)
    return _with_first_layers(config | _per_layer(stated, len(model.layers)), len(model.layers), layers) | sizes


def _per_layer(config: Config, layers: int) -> Config:
    """Return the settings that list a value for each layer, such as `layer_types`."""
    listing = {key: value for key, value in config.items() if isinstance(value, list) and len(value) == layers}
    return {key: value for key, value in listing.items() if "layer" in key}


def _with_first_layers(config: Config, real_layers: int, layers: int) -> Config:
    return config | {key: values[:layers] for key, values in _per_layer(config, real_layers).items()}


def _save_tokenizer(folder: Path) -> None:
    vocabulary = {symbol: token for token, symbol in enumerate(_SYMBOLS)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=_TEMPLATE
    )
    tokenizer.save_pretrained(folder)
