"""A miniature of a model: its own kind of layers and head sizes, but few and narrow, and with random weights."""

import json
import math
import string
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from megarl.config.loading import RECIPES
from megarl.errors import InputError
from megarl.models.architecture import Architecture, Experts
from megarl.models.families import read_architecture
from megarl.weights.files.folder import PREDICTION_LAYERS, fetch_config, find_architecture, read_json

Config = dict[str, Any]

_WIDTH = 256  # of the hidden state and the MLPs, unless the parallel sizes need more
_ALIGNMENT = 16  # of a rank's share of a width, which GPU kernels ask for
_VOCAB = 512
_WINDOW = 64  # shorter than a trial's sequences, or a wrong window would not show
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
_EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")


@dataclass(frozen=True)
class Cuts:
    """What the parallel sizes ask of a miniature."""

    chunks: int  # of the longest pipeline
    tp: int  # a multiple of every tensor-parallel size
    ep: int  # a multiple of every expert-parallel size


def read_config(path: str, key: str, backend: str, notice: Callable[[str], None]) -> tuple[Config, Architecture]:
    """A model's `config.json`, and nothing else of it. Raises InputError."""
    try:
        architecture = find_architecture(path, key, backend)
    except InputError as error:
        shipped = None if Path(path).exists() else read_json(RECIPES / "models.json").get(path)
        if shipped is None:
            raise
        notice(f"{error}. Its sizes are taken from the shipped recipes, without its other settings")
        return shipped, read_architecture(shipped)
    return read_json(fetch_config(path, key) / "config.json") | dict(architecture.config_changes), architecture


def shrunk_config(config: Config, model: Architecture, cuts: Cuts) -> Config:
    """No size is larger than the real model's, and any cut that fits that model and `cuts` fits the miniature."""
    config = {key: value for key, value in config.items() if key not in _STORAGE_KEYS} | _SPECIAL_TOKENS
    config = _shrunk_generic(config, model, cuts) if model.listed else _shrunk_mapped(config, model, cuts)
    # It keeps the real vocabulary's remainder, and so needs padding where that does.
    return config | {"vocab_size": min(model.vocab, _VOCAB + model.vocab % 128)}


def save_miniature(config: Config, folder: Path, classifier: bool = False) -> None:
    """A Hugging Face folder, with a tokenizer for lower-case text. Its weights are exact in bfloat16."""
    settings = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    # At transformers' usual scale, a narrow model's attention and outputs are all but uniform, and hide mistakes.
    settings.initializer_range = settings.hidden_size**-0.5
    kind: Any = transformers.AutoModelForCausalLM
    if classifier:
        kind, settings.num_labels = transformers.AutoModelForSequenceClassification, 1
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = kind.from_config(settings, dtype=torch.float32, trust_remote_code=False)
        for parameter in model.parameters():
            if parameter.ndim == 1:  # a norm of 1 or a bias of 0 could be left out unnoticed
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
            parameter.copy_(parameter.bfloat16())
    model.save_pretrained(folder)
    _save_tokenizer(folder)


def _shrunk_mapped(config: Config, model: Architecture, cuts: Cuts) -> Config:
    """A key-value head keeps its number of query heads, and a token its number of experts."""
    kv_heads = math.gcd(model.kv_heads, (4 if model.latent else 2) * cuts.tp)
    heads = kv_heads * (model.heads // model.kv_heads)
    layers = min(model.layers, max(2, cuts.chunks))
    sizes: Config = {
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "hidden_size": _narrowed(model.hidden, math.lcm(heads, 128)),
        "intermediate_size": _narrowed(model.intermediate, _ALIGNMENT * cuts.tp),
    }
    sizes["pad_token_id"] = None  # transformers gives that token's embedding no gradient, and Megatron does
    if model.latent is None:
        sizes["head_dim"] = model.head_dim
    elif model.latent.query_rank:
        sizes["q_lora_rank"] = _narrowed(model.latent.query_rank, math.lcm(_ALIGNMENT, cuts.tp))
    if model.family == "mixtral":  # the engines derive its head size from its width
        sizes["hidden_size"] = model.hidden * heads // model.heads
    if experts := model.experts:
        count_keys = [key for key in _EXPERT_COUNT_KEYS if key in config] or [_count_key(config)]
        sizes |= dict.fromkeys(count_keys, _fewer_experts(experts, cuts))
        if model.family != "mixtral":
            sizes["moe_intermediate_size"] = _narrowed(experts.width, _ALIGNMENT * cuts.tp)
    if model.latent:
        sizes["first_k_dense_replace"] = min(experts.dense_layers, 1) if experts else layers
    return _with_first_layers(config, model.layers, layers) | sizes


def _shrunk_generic(config: Config, model: Architecture, cuts: Cuts) -> Config:
    """It keeps its width and its heads, since only transformers knows which other sizes follow from them."""
    settings = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    stated = settings.to_dict()
    layers = max(2, stated.get("first_k_dense_replace", 0) + 1)
    for kinds in _per_layer(stated, model.layers).values():  # up to the first layer of the last kind to appear
        layers = max(layers, 1 + max(kinds.index(kind) for kind in kinds))
    layers = min(layers, model.layers)
    sizes = {settings.attribute_map.get("num_hidden_layers", "num_hidden_layers"): layers}
    for key in _WIDTH_KEYS:
        if isinstance(stated.get(key), int) and key in config:
            sizes[key] = _narrowed(stated[key], _ALIGNMENT * cuts.tp)
    if isinstance(window := stated.get("sliding_window"), int):
        sizes["sliding_window"] = min(window, _WINDOW)
    chosen, groups = stated.get("num_experts_per_tok") or 1, stated.get("n_group") or 1
    for key in _EXPERT_COUNT_KEYS:
        if count := stated.get(key):
            routing = Experts(count, chosen, 0, False, groups=groups, chosen_groups=stated.get("topk_group") or 1)
            sizes |= dict.fromkeys({key, *(config.keys() & set(_EXPERT_COUNT_KEYS))}, _fewer_experts(routing, cuts))
    return _with_first_layers(config | _per_layer(stated, model.layers), model.layers, layers) | sizes


def _count_key(config: Config) -> str:
    """For a config that leaves the number of experts at its family's default."""
    return {"qwen3_moe": "num_experts", "mixtral": "num_local_experts"}.get(config["model_type"], "n_routed_experts")


def _fewer_experts(experts: Experts, cuts: Cuts) -> int:
    """The fewest among which the router still has a choice, and of which each rank gets two."""
    for count in range(2 * max(cuts.ep, cuts.tp, experts.groups), experts.count):
        within_reach = count // experts.groups * experts.chosen_groups
        if count % math.lcm(cuts.ep, experts.groups) == 0 and within_reach >= 2 * experts.chosen:
            return count
    return experts.count


def _narrowed(width: int, multiple: int) -> int:
    return min(width, -(-_WIDTH // multiple) * multiple)


def _per_layer(config: Config, layers: int) -> Config:
    """The settings that list a value for each layer, such as `layer_types`."""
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
