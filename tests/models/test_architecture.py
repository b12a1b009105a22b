import copy
import json

import pytest
import torch
import transformers

from megarl.errors import InputError
from megarl.models.families import FAMILIES, read_architecture
from megarl.models.families.settings import FULL, SLIDING
from megarl.models.language_model import ALIASES, language_config
from megarl.models.rope import Llama3Scaling
from megarl.weights.files.folder import find_architecture

import reference
import tiny

BARE = {
    "vocab_size": 99,
    "hidden_size": 128,
    "intermediate_size": 40,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "pad_token_id": None,
}


@pytest.mark.parametrize(
    "config", [BARE | {"model_type": f} for f in FAMILIES] + list(map(tiny.settings_of, tiny.MODELS))
)
def test_tensors_and_defaults_are_those_of_transformers(config):
    theirs = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(theirs)
    ours = read_architecture(config)
    assert ours.full_shapes() == {name: tuple(tensor.shape) for name, tensor in reference.weights(model).items()}
    assert (ours.norm_eps, ours.max_positions) == (theirs.rms_norm_eps, theirs.max_position_embeddings)
    thetas = {
        rope["rope_theta"] for rope in (theirs.rope_parameters, *theirs.rope_parameters.values()) if has_theta(rope)
    }
    assert {layer.attention.rope.theta for layer in ours.layers if layer.attention.rope.width} <= thetas
    windows = {ours.sliding_window, *(layer.attention.window for layer in ours.layers)}
    assert windows == {None, getattr(theirs, "sliding_window", None)}
    assert read_architecture(theirs.to_dict()) == ours


def has_theta(settings):
    return isinstance(settings, dict) and "rope_theta" in settings


@pytest.mark.parametrize("kind", [kind for kind in ALIASES if kind.endswith("_text")])
def test_a_multimodal_models_language_model_computes_what_its_alias_does(kind):
    """Nearly every setting is left at its default, which differs between the two."""
    experts = {"moe_intermediate_size": 8} | ({"n_routed_experts": 9} if "glm" in kind else {}) if "moe" in kind else {}
    rope = {"mrope_section": [1, 1, 2] if "glm4v_moe" in kind else [2, 3, 3], "rope_type": "default"}
    text = BARE | experts | {"model_type": kind, "hidden_size": 256, "num_attention_heads": 16, "num_hidden_layers": 2}
    text |= {"rope_parameters": rope} | ({} if "qwen2" in kind else {"head_dim": 16, "num_key_value_heads": 8})
    torch.manual_seed(0)
    theirs = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**copy.deepcopy(text))).eval()
    for parameter in theirs.parameters():
        parameter.data.normal_(0, 0.1)
    alias = language_config({"model_type": kind.removesuffix("_text"), "text_config": text})
    ours = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**alias)).eval()
    ours.load_state_dict(theirs.state_dict())
    tokens = torch.randint(99, (1, 40))
    torch.testing.assert_close(ours(tokens)[0], theirs(tokens)[0], rtol=0, atol=1e-6)
    assert ours.config.max_position_embeddings == theirs.config.max_position_embeddings


@pytest.mark.parametrize("settings", [{}, {"no_rope_layer_interval": 2}, {"no_rope_layers": [0, 1, 1, 0]}])
def test_smollm3_rotates_in_the_layers_in_which_transformers_does(settings):
    config = BARE | {"model_type": "smollm3"} | settings
    rotated = [int(layer.attention.rope.width > 0) for layer in read_architecture(config).layers]
    assert rotated == transformers.AutoConfig.for_model(**config).no_rope_layers


def test_llama3_rope_is_read_in_the_older_spelling_too():
    scaling = {key: value for key, value in tiny.LLAMA3_ROPE.items() if key != "rope_theta"}
    model = read_architecture(BARE | {"model_type": "llama", "rope_theta": 500.0, "rope_scaling": scaling})
    rope = model.layers[0].attention.rope
    assert (rope.theta, rope.scaling) == (500.0, Llama3Scaling(4.0, 1.5, 3.0, 32))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "`gpt2` is not supported on Megatron, which trains llama, mistral, qwen2, qwen3"),
        ({"model_type": "mllama", "vision_config": {}}, "`mllama` cannot be trained alone: its layers include cross"),
        ({"model_type": "clip", "text_config": {}, "architectures": ["CLIPModel"]}, "no causal language model"),
        ({"quantization_config": {"quant_method": "awq"}}, "save this model in bfloat16 first"),
        ({"quantization_config": {"quant_method": "fp8"}}, "FP8"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "`dynamic` RoPE"),
        ({"rope_scaling": {"type": "yarn", "factor": "4"}}, "positive number for factor"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"model_type": "mixtral", "router_jitter_noise": 0.1}, "router_jitter_noise"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "9 of only 8 experts"),
        ({"model_type": "deepseek_v3", "n_group": 3}, "groups must be equal"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "scoring_func"),
        ({"model_type": "deepseek_v3", "rope_interleave": False}, "rope_interleave"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 4}}, "without 'low_freq_factor'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers for each of its 4 layers"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"mlp_bias": True}, "mlp_bias=True"),
        ({"attention_dropout": 0.1}, "attention_dropout=0.1"),
        ({"num_key_value_heads": 5}, "not a multiple"),
        ({"hidden_size": None}, "hidden_size"),
    ],
)
def test_what_would_not_be_honoured_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        read_architecture(BARE | {"model_type": "llama"} | change)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen3.5", {"attention_bias": True}),
        ("qwen3.5", {"hidden_act": "gelu"}),
        ("qwen3.5", {"layer_types": ["linear_attention"] * 4}),
        ("qwen3-next", {"mlp_only_layers": [1]}),
        ("qwen3-next", {"decoder_sparse_step": 2}),
        ("glm-moe", {"attention_dropout": 0.1}),
        ("glm-lite", {"rope_interleave": False}),
        ("gpt-oss", {"attention_dropout": 0.1}),
        ("gemma3", {"final_logit_softcapping": 30.0}),
        ("gemma3", {"hidden_activation": "relu"}),
    ],
    ids=str,
)
def test_a_setting_that_the_blocks_lack_is_refused_by_name_and_fsdp_then_takes_it(tmp_path, name, change):
    (tmp_path / "config.json").write_text(json.dumps(tiny.settings_of(name, **change)))
    with pytest.raises(InputError, match=rf"{next(iter(change))}.*; set actor\.backend=fsdp"):
        find_architecture(str(tmp_path), backend="megatron")
    assert not find_architecture(str(tmp_path), backend="fsdp").layers_are_exact


@pytest.mark.parametrize(
    ("text", "whole"),
    [
        ({"model_type": "llama", "vocab_size": 32064}, {}),  # as LLaVA 1.5 is published
        (BARE | {"model_type": "qwen2", "tie_word_embeddings": True}, {"tie_word_embeddings": False}),
        (BARE | {"model_type": "mistral", "sliding_window": 7, "layer_types": [FULL, SLIDING] * 2}, {}),
    ],
)
def test_a_language_model_is_read_as_transformers_builds_it_inside_the_whole_model(text, whole):
    config = {"model_type": "llava", "text_config": text} | whole
    with torch.device("meta"):
        theirs = transformers.AutoModelForImageTextToText.from_config(
            transformers.AutoConfig.for_model(**copy.deepcopy(config))
        )
    ours = read_architecture(config)
    assert ours.tensors() == {name: tuple(tensor.shape) for name, tensor in reference.weights(theirs).items()}
    assert {layer.attention.window for layer in ours.layers} == {text.get("sliding_window")}


def test_a_language_model_that_transformers_lacks_gets_a_short_message(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "kimi_vl", "text_config": BARE}))
    with pytest.raises(InputError, match=r"has no causal model for it: .*kimi_vl_text$"):
        find_architecture(str(tmp_path), backend="fsdp")
    assert not read_architecture(BARE | {"model_type": "llama", "vision_config": None}).multimodal


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gemma3", {"tie_word_embeddings": False}),
        ("qwen3.5", {"layer_types": [FULL, "linear_attention", "linear_attention", FULL]}),
        ("glm-lite", {"mlp_layer_types": ["dense", "dense", "sparse", "sparse"]}),
    ],
)
def test_sglang_is_refused_for_a_setting_that_it_would_ignore(name, change):
    usual, changed = (read_architecture(tiny.settings_of(name, **settings)) for settings in ({}, change))
    assert usual.engine_refusal("sglang") is None and changed.engine_refusal("transformers") is None
    assert changed.engine_refusal("sglang").endswith("use rollout.engine=transformers")


def test_linear_attention_needs_a_key_head_for_each_tensor_and_context_parallel_rank():
    model = read_architecture(tiny.settings_of("qwen3.5"))
    assert model.megatron_tp_error(8) == "4 key heads of linear attention"
    assert [model.megatron_cp_error(2, cp) is None for cp in (1, 2, 3, 4)] == [True, True, False, False]


def test_a_tensor_parallel_size_must_cut_heads_and_mlp():
    model = read_architecture(tiny.SIZES | {"model_type": "llama", "intermediate_size": 76})
    problems = [model.megatron_tp_error(tp) for tp in (1, 2, 3, 4, 6, 8)]
    assert problems == [None, None, "2 key-value heads", None, "8 attention heads", "MLP width of 76"]
