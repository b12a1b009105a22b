"""Tiny models in the layouts in which real ones are published, saved by transformers' classes for the whole model."""

import base64
import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny

_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "patch_size": 2}
_QWEN3_TOWER = _QWEN_TOWER | {"out_hidden_size": 48, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
_SIGLIP = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 8, "patch_size": 2}
_MROPE = {"rope_type": "default", "rope_theta": 300.0, "mrope_section": [2, 3, 3]}
_PARTIAL_MROPE = tiny.DELTA_NET["rope_parameters"] | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
# The whole model's type, the tiny model that is its language model, changes to that, and the tower.
MULTIMODAL = {
    "qwen3.5-vl": ("qwen3_5", "qwen3.5", {"rope_parameters": _PARTIAL_MROPE}, _QWEN3_TOWER),
    "qwen3.5-moe-vl": ("qwen3_5_moe", "qwen3.5-moe", {"rope_parameters": _PARTIAL_MROPE}, _QWEN3_TOWER),
    "gemma3-vl": ("gemma3", "gemma3", {"tie_word_embeddings": True}, _SIGLIP),
    "qwen2.5-vl": (
        "qwen2_5_vl",
        "qwen2",
        {"model_type": "qwen2_5_vl_text", "rope_parameters": _MROPE, "hidden_size": 128},
        _QWEN_TOWER | {"out_hidden_size": 128, "fullatt_block_indexes": [0]},
    ),
    "qwen3-vl-moe": (
        "qwen3_vl_moe",
        "qwen3-moe",
        {"model_type": "qwen3_vl_moe_text", "rope_parameters": _MROPE, "moe_intermediate_size": 20},
        _QWEN3_TOWER,
    ),
    "smolvlm": ("idefics3", "llama-biased", {}, _SIGLIP),
    "llava-granite": ("llava", "granite", {}, _SIGLIP | {"model_type": "siglip_vision_model"}),
}
GENERIC = ("llava-granite",)
# One model of each newer family.
DENSE = ("qwen3.5-vl", "gemma3-vl", "mistral")
SPARSE = ("qwen3.5-moe-vl", "qwen3-next", "glm-moe-mtp", "glm-lite", "kimi-k2", "gpt-oss-mxfp4")
FAMILIES = (*DENSE, *SPARSE)
NAMES = (*MULTIMODAL, "glm-moe-mtp", "gpt-oss-mxfp4", "kimi-k2")


def save(name, folder, text_only_folder):
    """`text_only_folder` gives the folder of one of `tiny.MODELS`."""
    if name in MULTIMODAL:
        return _save_multimodal(name, folder)
    base = {"glm-moe-mtp": "glm-moe", "gpt-oss-mxfp4": "gpt-oss", "kimi-k2": "deepseek"}[name]
    shutil.copytree(text_only_folder(base), folder)
    {"glm-moe-mtp": _add_prediction_layer, "gpt-oss-mxfp4": _quantise_to_mxfp4, "kimi-k2": _as_kimi}[name](folder)
    return folder


def tensors_in(folder):
    return {name: tensor for file in folder.glob("model*.safetensors") for name, tensor in load_file(file).items()}


def replace_tensors(folder, tensors):
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    for file in folder.glob("model*"):
        file.unlink()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def _save_multimodal(name, folder):
    kind, text, changes, tower = MULTIMODAL[name]
    settings = tiny.settings_of(text, **changes)
    tied = settings.get("tie_word_embeddings", False)
    config = transformers.AutoConfig.for_model(
        kind, text_config=settings, vision_config=dict(tower), tie_word_embeddings=tied
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    tiny.save_awkward(model, folder)
    (folder / "preprocessor_config.json").write_text('{"patch_size": 2}')
    tensors = tensors_in(folder)
    if kind in ("qwen3_5_moe", "qwen3_vl_moe"):  # these two are published with stacked experts, the second transposed
        tensors = {key: tensor for key, tensor in tensors.items() if ".experts." not in key}
        stacked = {key: tensor for key, tensor in model.state_dict().items() if ".experts." in key}
        tensors |= {key: tensor.mT if kind == "qwen3_vl_moe" else tensor for key, tensor in stacked.items()}
    if kind.startswith("qwen3_5"):
        tensors |= {"mtp.fc.weight": torch.rand(48, 96).bfloat16(), "mtp.norm.weight": torch.rand(48)}
    replace_tensors(folder, tensors)
    if kind == "qwen2_5_vl":  # it is published with a flat config, in an older spelling
        whole = json.loads((folder / "config.json").read_text())
        flat = whole.pop("text_config") | whole
        rope = flat.pop("rope_parameters")
        flat |= {"rope_theta": rope["rope_theta"], "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
        (folder / "config.json").write_text(json.dumps(flat))
    return folder


def _add_prediction_layer(folder):
    tensors = tensors_in(folder)
    further = {name.replace(".3.", ".4.", 1): tensor + 1 for name, tensor in tensors.items() if ".layers.3." in name}
    replace_tensors(folder, tensors | further | {"model.layers.4.eh_proj.weight": torch.rand(48, 96)})
    change_config(folder, num_nextn_predict_layers=1)


def _quantise_to_mxfp4(folder):
    """With random codes and scales, which only a dequantiser gives a meaning."""
    tensors, generator = tensors_in(folder), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = experts, outputs, inputs // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(121, 124, shape, generator=generator, dtype=torch.uint8)
    replace_tensors(folder, tensors)
    change_config(
        folder, dtype="bfloat16", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    )


def _as_kimi(folder):
    (folder / "configuration_deepseek.py").write_text("raise SystemExit('the model\\'s own code was run')\n")
    change_config(folder, model_type="kimi_k2", auto_map={"AutoConfig": "configuration_deepseek.DeepseekV3Config"})


def save_kimi_tokenizer(folder, ranks, named):
    """`ranks` maps bytes to ids, and `named` the ids after those to their text and whether they are special."""
    folder.mkdir(exist_ok=True)
    (folder / "tiktoken.model").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(t), i) for t, i in ranks.items()))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('the tokenizer\\'s own code was run')\n")
    added = {str(number): {"content": text, "special": special} for number, (text, special) in named.items()}
    settings = {"added_tokens_decoder": added, "bos_token": "[BOS]", "eos_token": "[EOS]"}
    code = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | code))
