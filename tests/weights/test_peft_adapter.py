"""A PEFT adapter's folder as a model. The expected logits are PEFT's own, with the adapter not merged."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from megarl.config.parallel import ParallelConfig
from megarl.errors import InputError
from megarl.models.layout import slices
from megarl.trainer.checkpoints.changes import _model_sample
from megarl.weights.files import folder as folders
from megarl.weights.files.convert import to_megatron
from megarl.weights.files.folder import fetch_settings, find_architecture, open_folder, open_settings
from megarl.weights.files.hugging_face import copy_settings, storing
from megarl.weights.files.loading import loader
from megarl.weights.layouts.cuts import whole_layout
from megarl.weights.layouts.megatron import Coordinates, megatron_layout

import reference
import tiny
from peft_adapters import save_adapter

TOKENS = torch.arange(tiny.VOCAB).flip(0)[None, ::4]
TABLES = ["embed_tokens", "lm_head"]


def edit_settings(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def opened(path, key="model.path"):
    return open_folder(str(path), find_architecture(str(path), key, "fsdp"), key)


def loaded(folder, layout=None):
    layout = layout or whole_layout(folder.architecture)
    parameters = {name: torch.full(shape, torch.nan) for name, shape in layout.shapes.items()}
    loader(folder)(layout, parameters)
    return parameters


def exported_logits(folder, output):
    """What transformers computes from the tensors that megarl loads, with the settings that it exports."""
    output.mkdir()
    tensors = loaded(folder)
    tensors = storing(folder.path, folder.architecture, folder.export_form)(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, output / "model.safetensors")
    copy_settings(folder, output)
    if folder.architecture.scalar_head:
        return transformers.AutoModelForSequenceClassification.from_pretrained(output)(TOKENS).logits
    return reference.load(output)(TOKENS).logits


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {"target_modules": "all-linear", "use_rslora": True}),
        ("qwen2", {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\..*": 20, "q_proj": 3}}),
        ("qwen2", {"target_modules": ["q_proj"], "lora_bias": True}),
        ("qwen2", {"bias": "all", "modules_to_save": ["norm", "lm_head"], "layers_to_transform": [0, 2]}),
        ("qwen2", {"use_dora": True}),
        ("qwen2", {"vocab": 110}),
        ("qwen2", {"vocab": 110, "target_modules": TABLES}),
        ("qwen3", {"vocab": 110}),  # the rest of these tie the head to the embedding
        ("qwen3", {"modules_to_save": ["lm_head"]}),
        ("qwen3", {"modules_to_save": ["embed_tokens"]}),
        ("qwen3", {"modules_to_save": ["embed_tokens"], "vocab": 110}),
        ("qwen3", {"modules_to_save": TABLES, "vocab": 110}),
        ("qwen3", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen3", {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
        ("qwen3", {"target_modules": ["embed_tokens"], "vocab": 110}),
        ("qwen3", {"target_modules": ["lm_head"]}),
        ("qwen3", {"task_type": "SEQ_CLS"}),
        ("deepseek", {"target_modules": ["kv_b_proj", "o_proj"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "use_dora": True}),
        ("gpt2", {"target_modules": ["c_proj", "wte"], "vocab": 110}),
        ("olmo3", {"target_modules": ["q_proj", *TABLES]}),
        ("olmo3", {"task_type": "SEQ_CLS"}),
    ],
    ids=str,
)
def test_the_merged_model_computes_what_peft_does(model_folder, tmp_path, family, settings):
    expected = save_adapter(model_folder(family), tmp_path / "adapter", **settings)(TOKENS).logits
    folder = opened(tmp_path / "adapter", "reward.model")
    torch.testing.assert_close(exported_logits(folder, tmp_path / "merged"), expected, atol=1e-4, rtol=1e-4)


class NoMeter:
    def begin(self, phase, total_bytes): ...

    def advance(self, size_bytes): ...


def test_a_rank_gets_its_slices_of_the_merged_model_from_a_base_in_either_format(model_folder, tmp_path):
    model = save_adapter(model_folder("qwen2"), adapter := tmp_path / "adapter", use_dora=True)
    expected = model.merge_and_unload().state_dict()
    to_megatron(opened(model_folder("qwen2")), tmp_path / "converted", NoMeter())
    for base in (str(model_folder("qwen2")), "../converted"):
        edit_settings(adapter, base_model_name_or_path=base)
        layout = megatron_layout((folder := opened(adapter)).architecture, ParallelConfig(tp=2), Coordinates(tp=1))
        found = loaded(folder, layout)
        for piece in layout.pieces:
            part = found[piece.parameter][slices(piece.locate(piece.box))]
            torch.testing.assert_close(part, expected[piece.tensor][slices(piece.box)])


@pytest.fixture(scope="module")
def saved(model_folder, tmp_path_factory):
    save_adapter(model_folder("qwen3"), folder := tmp_path_factory.mktemp("adapter"))
    return folder


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights='pissa_niter_4'"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
        ({"layer_replication": [[0, 2], [1, 4]]}, "layer_replication"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"task_type": "SEQ_CLS"}, "sequence classifier's"),
        ({"r": 8}, r"imply \[\(8, "),
        ({"use_dora": True}, "have the shapes"),
        ({"target_modules": ["q_proj"]}, "which its target_modules leave out"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "/moved/away"}, "is not a folder; correct it in adapter_config.json"),
        ({"base_model_name_or_path": "../adapter"}, "is not a whole model"),
    ],
)
def test_an_adapter_that_merging_would_get_wrong_is_refused_by_name(adapter, changes, message):
    edit_settings(adapter, **changes)
    with pytest.raises(InputError, match=message):
        opened(adapter)


@pytest.mark.parametrize("name", ["v_head.summary.weight", "model.layers.9.self_attn.q_proj.lora_A.weight"])
def test_an_adapters_tensor_that_its_base_has_no_place_for_is_refused(adapter, name):
    file = adapter / "adapter_model.safetensors"
    save_file(load_file(file) | {f"base_model.model.{name}": torch.ones(1, 48)}, file)
    with pytest.raises(InputError, match="for which its base has no place"):
        opened(adapter)


def test_two_different_tables_for_a_base_that_ties_them_are_refused(adapter):
    file, table = adapter / "adapter_model.safetensors", torch.ones(tiny.VOCAB, 48)
    tables = {"base_model.model.model.embed_tokens.weight": table, "base_model.model.lm_head.weight": table + 1}
    save_file(load_file(file) | tables, file)
    with pytest.raises(InputError, match="which are one tensor in its base"):
        opened(adapter)


def test_a_whole_model_with_an_adapter_beside_it_is_refused_until_the_adapter_is_gone(adapter, model_folder):
    shutil.copytree(model_folder("qwen3"), adapter, dirs_exist_ok=True)
    with pytest.raises(InputError, match="both a whole model and an adapter"):
        opened(adapter)
    (adapter / "adapter_model.safetensors").unlink()
    assert opened(adapter).adapter is None


def test_the_adapters_tokenizer_and_generation_settings_win_over_its_bases(adapter, model_folder, tmp_path):
    assert fetch_settings(str(adapter)) == opened(adapter).tokenizer_path == model_folder("qwen3")
    (adapter / "chat_template.jinja").write_text("new")
    with pytest.raises(InputError, match=r"a chat_template\.jinja of its own, but no tokenizer"):
        fetch_settings(str(adapter))
    tiny.save_tokenizer(adapter, "new")
    transformers.GenerationConfig(eos_token_id=[2, 9]).save_pretrained(adapter)
    assert fetch_settings(str(adapter)) == adapter
    assert opened(adapter).stop_tokens() == {2, 9}
    exported_logits(opened(adapter), tmp_path / "merged")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template == "new"
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "merged").eos_token_id == [2, 9]


def test_a_base_on_the_hub_is_fetched_at_its_revision_and_its_weights_only_for_a_run(
    adapter, model_folder, monkeypatch
):
    edit_settings(adapter, base_model_name_or_path="org/base", revision="v2")
    asked = []

    def download(name, failure, allow_patterns, revision, **_):
        asked.append((name, revision, "model*.safetensors" in allow_patterns))
        return {"org/adapter": adapter, "org/base": model_folder("qwen3")}[name]

    monkeypatch.setattr(folders, "download", download)
    architecture = find_architecture("org/adapter")
    assert fetch_settings("org/adapter") == open_settings("org/adapter", architecture).tokenizer_path
    assert set(asked) == {("org/adapter", None, False), ("org/base", "v2", False)}
    assert open_folder("org/adapter", architecture).adapter.path == adapter
    assert asked[-1] == ("org/base", "v2", True)


def test_a_resume_tells_adapters_apart_by_their_weights_and_scales_and_not_by_their_place(
    saved, adapter, model_folder, tmp_path
):
    def sample(path):
        return tuple(_model_sample(opened(path)))

    assert sample(adapter) == sample(saved)
    edit_settings(adapter, lora_alpha=7)
    for seed in (0, 1):
        save_adapter(model_folder("qwen3"), tmp_path / str(seed), seed=seed, layers_to_transform=[0])
    assert len(set(map(sample, [model_folder("qwen3"), saved, adapter, tmp_path / "0", tmp_path / "1"]))) == 5
