import pytest
import torch
import transformers

from megarl.errors import InputError
from megarl.models.families import FAMILIES, read_architecture
from megarl.models.rope import Llama3Scaling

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
    "config", [BARE | {"model_type": f} for f in FAMILIES] + [tiny.SIZES | m for m in tiny.MODELS.values()]
)
def test_tensors_and_defaults_are_those_of_transformers(config):
    theirs = transformers.AutoConfig.for_model(**config)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(theirs)
    ours = read_architecture(config)
    assert ours.tensors() == {name: tuple(tensor.shape) for name, tensor in reference.weights(model).items()}
    assert (ours.norm_eps, ours.layers[0].attention.rope.theta) == (
        theirs.rms_norm_eps,
        theirs.rope_parameters["rope_theta"],
    )
    assert ours.max_positions == theirs.max_position_embeddings
    assert ours.sliding_window == getattr(theirs, "sliding_window", None)
    assert read_architecture(theirs.to_dict()) == ours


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
        ({"model_type": "qwen2_5_vl", "vision_config": {}}, "vision models"),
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


def test_a_tensor_parallel_size_must_cut_heads_and_mlp():
    model = read_architecture(tiny.SIZES | {"model_type": "llama", "intermediate_size": 76})
    problems = [model.megatron_tp_error(tp) for tp in (1, 2, 3, 4, 6, 8)]
    assert problems == [None, None, "2 key-value heads", None, "8 attention heads", "MLP width of 76"]
