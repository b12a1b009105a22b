"""No stored tensor and no setting is ignored in silence: the model is transformers', or the folder is refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from megarl.errors import InputError
from megarl.learners.rotary import rotary_frequencies
from megarl.models.families import read_architecture
from megarl.models.families.settings import NotOnMegatronError
from megarl.weights.files.folder import find_architecture, open_folder
from megarl.weights.files.loading import loader
from megarl.weights.layouts.cuts import whole_layout

import reference
import tiny

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def rewritten(source, folder, change=lambda tensors: None, **settings):
    """A copy of a model in one file, with `change` applied to its tensors and `settings` to its config."""
    tensors = {name: t for file in source.glob("*.safetensors") for name, t in load_file(file).items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | settings))
    return tensors


def opened(path):
    return open_folder(str(path), find_architecture(str(path), "critic.path", "fsdp"), "critic.path")


def loaded(path):
    folder = opened(path)
    layout = whole_layout(folder.architecture)
    parameters = {name: torch.zeros(shape) for name, shape in layout.shapes.items()}
    loader(folder)(layout, parameters)
    return parameters


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("olmo3", "v_head.summary.weight"),
        ("olmo3", "model.layers.0.self_attn.q_proj.bias"),
        ("olmo3", "vision_tower.patch_embedding.weight"),
        ("gpt2", "transformer.h.4.ln_1.weight"),
        ("dots-moe", "score.weight"),
        ("qwen2", "model.layers.0.self_attn.o_proj.bias"),
        ("gemma3", "v_head.summary.weight"),
        ("gemma3-vl", "v_head.summary.weight"),
        ("qwen3.5-vl", "model.language_model.layers.0.linear_attn.conv1d.bias"),
    ],
)
def test_a_tensor_that_the_model_has_no_place_for_is_refused_from_the_header(model_folder, tmp_path, family, name):
    rewritten(model_folder(family), tmp_path, lambda tensors: tensors.update({name: torch.ones(48)}))
    with pytest.raises(InputError, match=f"holds the tensor {name}, for which"):
        opened(tmp_path)


@pytest.mark.parametrize(("family", "name"), [("olmo3", "model.norm.weight"), ("olmo3", EMBEDDING), ("granite", HEAD)])
def test_a_tensor_that_transformers_would_make_up_is_refused_from_the_header(model_folder, tmp_path, family, name):
    rewritten(model_folder(family), tmp_path, lambda tensors: tensors.pop(name))
    with pytest.raises(InputError, match=f"lacks the tensor {name}"):
        opened(tmp_path)


def test_a_prediction_layer_is_carried_even_if_the_config_counts_none(model_folder, tmp_path):
    rewritten(model_folder("glm-moe-mtp"), tmp_path, num_nextn_predict_layers=0)
    assert opened(tmp_path).carried.keys() == opened(model_folder("glm-moe-mtp")).carried.keys() != set()


def test_a_multimodal_model_without_its_tower_gets_a_notice(model_folder, tmp_path):
    def without_tower(tensors):
        for name in [name for name in tensors if not name.startswith("language_model.")]:
            del tensors[name]

    rewritten(model_folder("gemma3-vl"), tmp_path, without_tower)
    assert "has only the language model of a multimodal one" in next(opened(tmp_path).notices())


def test_fsdp_leaves_a_newer_familys_unusual_names_to_transformers(model_folder, tmp_path):
    def without_prefix(tensors):
        tensors.update({name.removeprefix("model."): tensors.pop(name) for name in list(tensors)})

    rewritten(model_folder("gemma3"), tmp_path, without_prefix)
    torch.testing.assert_close(loaded(tmp_path), loaded(model_folder("gemma3")), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["olmo3", "dots-moe"])
def test_a_generic_model_is_read_from_block_fp8(model_folder, tmp_path, family):
    meant = tiny.save_as_deepseek_ships(model_folder(family), tmp_path / "fp8")
    (tmp_path / "plain").mkdir()
    rounded = {name: tensor.bfloat16().float() if "_proj" in name else tensor for name, tensor in meant.items()}
    rewritten(model_folder(family), tmp_path / "plain", lambda tensors: tensors.update(rounded))
    torch.testing.assert_close(loaded(tmp_path / "fp8"), loaded(tmp_path / "plain"), rtol=0, atol=0)
    assert "FP8 weights are dequantised" in next(opened(tmp_path / "fp8").notices())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["qwen3", "olmo3"])
def test_a_tied_head_with_values_of_its_own_is_refused_and_the_advice_gives_transformers_model(
    model_folder, tmp_path, family, dtype
):
    def add_head(tensors):
        tensors[HEAD] = tensors[EMBEDDING].flip(0).to(dtype)

    rewritten(model_folder(family), tmp_path, add_head)
    expected = reference.load(tmp_path).state_dict()[HEAD].clone()
    with pytest.raises(InputError, match="set tie_word_embeddings to false"):
        opened(tmp_path) if dtype == torch.float32 else loaded(tmp_path)
    rewritten(model_folder(family), tmp_path, add_head, tie_word_embeddings=False)
    assert torch.equal(loaded(tmp_path)[HEAD], expected)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("gemma2", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("gpt2", "transformer.h.0.attn.masked_bias"),
    ],
)
def test_an_old_buffer_and_a_stray_file_are_named_in_a_notice(model_folder, tmp_path, family, name):
    rewritten(model_folder(family), tmp_path, lambda tensors: tensors.update({name: torch.ones(8)}))
    assert f"holds {name}, which the model does not use" in "".join(opened(tmp_path).notices())
    save_file({"weight": torch.ones(8)}, tmp_path / "value_head.safetensors")
    assert "holds value_head.safetensors and 1 more" in "".join(opened(tmp_path).notices())


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_files_from_two_saves_are_refused_unless_they_agree(model_folder, tmp_path, family):
    folder = shutil.copytree(model_folder(family), tmp_path / "model")
    rewritten(model_folder(family), folder)
    opened(folder)
    rewritten(model_folder(family), folder, lambda tensors: tensors["model.norm.weight"].add_(1))
    with pytest.raises(InputError, match=r"holds two models, which differ in model\.norm\.weight"):
        opened(folder)

    (folder / "model.safetensors").unlink()
    shards = sorted(folder.glob("*.safetensors"))
    name, tensor = load_file(shards[0]).popitem()
    save_file(load_file(shards[1]) | {name: tensor}, shards[1])
    opened(folder)
    save_file(load_file(shards[1]) | {name: tensor + 1}, shards[1])
    with pytest.raises(InputError, match=f"store different values for {name}"):
        opened(folder)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize(
    "settings",
    [
        {"transformers_weights": "other.safetensors"},
        {"quantization_config": {"quant_method": "gptq", "bits": 4}},
        {"quantization_config": {"load_in_4bit": True}},
    ],
    ids=str,
)
def test_a_config_that_has_the_weights_read_otherwise_is_refused(model_folder, tmp_path, family, settings):
    rewritten(model_folder(family), tmp_path, **settings)
    with pytest.raises(InputError, match=next(iter(settings))):
        opened(tmp_path)


@pytest.mark.parametrize("stated", ["bfloat16", "float16"])
def test_weights_are_not_rounded_to_a_type_that_only_the_config_names(model_folder, tmp_path, stated):
    stored = rewritten(model_folder("gemma2"), tmp_path, lambda tensors: tensors[EMBEDDING].div_(3), dtype=stated)
    assert torch.equal(loaded(tmp_path)[EMBEDDING], stored[EMBEDDING])


@pytest.mark.parametrize("family", ["llama", "qwen2-yarn", "deepseek"])
def test_the_original_length_beside_the_rope_settings_counts_as_in_transformers(model_folder, tmp_path, family):
    rewritten(model_folder(family), tmp_path, original_max_position_embeddings=128)
    expected = reference.load(tmp_path).model.rotary_emb.inv_freq
    torch.testing.assert_close(rotary_frequencies(find_architecture(str(tmp_path)).layers[0].attention.rope), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "qwen3", "per_layer_config": {"1": {"rms_norm_eps": 0.1}}},
        {"model_type": "qwen3", "layer_types": ["chunked_attention"] * 4},
        {"model_type": "qwen3", "rope_parameters": {"full_attention": tiny.YARN}},
        tiny.DEEPSEEK | {"rope_interleave": None},
    ],
)
def test_a_setting_that_megatron_is_not_given_is_left_to_transformers(settings):
    with pytest.raises(NotOnMegatronError, match="does not implement on Megatron"):
        read_architecture(tiny.SIZES | settings)
