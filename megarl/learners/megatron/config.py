"""From an architecture and a recipe to Megatron's configuration objects."""

import dataclasses
import fnmatch
from typing import Any

import torch
from megatron.core.distributed import finalize_model_grads
from megatron.core.transformer import TransformerConfig

from megarl.config.checks import check_keys
from megarl.errors import InputError
from megarl.learners.learner import LearnerSpec
from megarl.learners.megatron.blocks import builders_of
from megarl.learners.megatron.layers import uses_transformer_engine
from megarl.models.architecture import NativeModel

# Settings that Megatron would accept, as patterns, by the reason why they cannot be honoured.
_REFUSED = {
    "it would change what the model computes": """
        rotary_* no_rope_freq mrope_section window_* softmax_* qk_* attention_output_gate multi_latent_attention
        experimental_attention_variant apply_residual_connection_post_layernorm
        glu_linear_offset *glu_interleave* activation_func_* mtp_* *mup* is_hybrid_model heterogeneous_block_specs
    """,
    "routing follows from the model, with aux_loss_coef and algorithm.routing_replay": """
        num_moe_experts moe_router_* moe_aux_* moe_z_* moe_input_jitter_eps moe_enable_routing_replay *capacity*
        moe_token_drop* moe_apply_probs_on_input moe_latent_size moe_shared_expert_gate moe_layer_recompute
        overlap_moe_* overlap_dispatch_* moe_extended_tp moe_use_legacy_grouped_gemm
    """,
    "megarl divides the context itself, by `parallel.cp`": "*context_parallel* cp_comm_type",
    "the pipeline follows from `parallel`, with its vpp, first_layers and last_layers": """
        virtual_pipeline_* num_layers_in_* pipeline_model_parallel_layout account_for_* microbatch_group_size_*
    """,
    "megarl trains in float32 or bfloat16": "fp16 fp8* fp4* *autocast* quant_recipe",
    "it reaches only code that megarl replaces": """
        attention_backend attention_softmax_in_fp32 masked_softmax_fusion apply_query_key_layer_scaling
        cross_entropy_* defer_embedding_wgrad_compute *init_method_std use_te_activation_func
    """,
    "micro-batches vary in length": "*cuda_graph* tp_comm_*",
}


def transformer_config(spec: LearnerSpec) -> TransformerConfig:
    fixed, given = _fixed_settings(spec), spec.config.megatron_args
    section = f"{spec.role.name}.megatron_args" if spec.role.trained else "actor.megatron_args"
    special_classes = (builder.config_class for builder in builders_of(spec.architecture.blocks, spec))
    config_class = next(filter(None, special_classes), TransformerConfig)
    check_keys(section, given, [field.name for field in dataclasses.fields(TransformerConfig)], "Megatron")
    for key in given:
        if key in fixed:
            raise InputError(f"{section}.{key} cannot be set: it follows from the model and the recipe")
        for reason, patterns in _REFUSED.items():
            if any(fnmatch.fnmatch(key, pattern) for pattern in patterns.split()):
                raise InputError(f"{section}.{key} cannot be set: {reason}")
    if spec.architecture.expert_layers and "moe" in (given.get("recompute_modules") or ()):
        raise InputError(f"{section}.recompute_modules cannot hold moe, which would route by another micro-batch")
    tower = spec.architecture.tower
    if tower and tower.trained and spec.config.parallel.tp > 1 and not given.get("sequence_parallel", True):
        raise InputError(f"{section}.sequence_parallel cannot be false while the vision tower is trained")
    try:
        return config_class(**(_default_settings(spec) | given | fixed))
    except (AssertionError, ValueError, TypeError) as error:
        if not given:
            raise
        raise InputError(f"Megatron refuses {section}: {error}") from None


def _fixed_settings(spec: LearnerSpec) -> dict[str, Any]:
    model, parallel, dtype = spec.architecture, spec.config.parallel, getattr(torch, spec.dtype)
    assert isinstance(model, NativeModel)  # a generic model is refused before any learner is built
    return {
        "num_layers": len(model.layers),
        "hidden_size": model.hidden,
        "ffn_hidden_size": None,  # a dense MLP sets it
        "normalization": "RMSNorm",
        "layernorm_epsilon": model.norm_eps,
        "layernorm_zero_centered_gamma": model.zero_centred_norms,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "bf16": spec.dtype == "bfloat16",
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "tensor_model_parallel_size": parallel.tp,
        "pipeline_model_parallel_size": parallel.pp,
        "context_parallel_size": parallel.cp,
        "expert_model_parallel_size": 1,  # experts set it
        "expert_tensor_parallel_size": 1,
        "transformer_impl": "transformer_engine" if uses_transformer_engine(spec) else "local",
        **_pipeline_settings(spec),
        **_block_settings(spec),
        "variable_seq_lengths": True,
        # Losses arrive weighted. These two make Megatron add gradients up, and divide by nothing.
        "calculate_per_token_loss": True,
        "finalize_model_grads_func": _finalize if spec.trains_weights else None,
        # Weights are loaded next. Skipping initialisation instead would leave 0.16.1's shards unmarked as
        # tensor parallel, and the gradient norm too small.
        "perform_initialization": True,
        **dict.fromkeys(("init_method", "output_layer_init_method", "embedding_init_method"), torch.nn.init.zeros_),
    }


def _finalize(model: Any, _tokens: Any = None, **options: Any) -> None:
    finalize_model_grads(model, None, **options)


def _pipeline_settings(spec: LearnerSpec) -> dict[str, Any]:
    parallel = spec.config.parallel
    if parallel.pp == 1:
        return {}
    chunks = [["decoder"] * size for size in parallel.chunks(len(spec.architecture.layers))]
    settings = {
        "pipeline_model_parallel_layout": [["embedding", *chunks[0]], *chunks[1:-1], [*chunks[-1], "loss"]],
        "batch_p2p_sync": False,  # a wait for the whole device after each transfer, which only an old torch needs
    }
    # With two stages both neighbours are one rank, and batched sends to it get crossed.
    interleaved = {
        "virtual_pipeline_model_parallel_size": parallel.vpp,
        "overlap_p2p_comm": True,
        "batch_p2p_comm": False,
    }
    return settings | interleaved if parallel.vpp > 1 else settings


def _block_settings(spec: LearnerSpec) -> dict[str, Any]:
    """Return what the model's blocks ask of Megatron's config. It has one for all layers, so they must agree."""
    settings: dict[str, Any] = {}
    for builder in builders_of(spec.architecture.blocks, spec):
        for key, value in builder.settings().items():
            if settings.setdefault(key, value) != value:
                raise ValueError(f"the model's blocks need both {key}={settings[key]} and {key}={value}")
    return settings


def _default_settings(spec: LearnerSpec) -> dict[str, Any]:
    recompute: dict[str, dict[str, Any]] = {
        "none": {},
        "selective": {"recompute_granularity": "selective"},
        "full": {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
    }
    settings = {
        "gradient_accumulation_fusion": spec.trains_weights,  # `accumulation.py` has its kernel, if Apex is missing
        "sequence_parallel": spec.config.parallel.tp > 1,
        "moe_token_dispatcher_type": "alltoall",  # variable lengths rule out Megatron's default, even in a dense model
        **recompute[spec.config.recompute],
    }
    for builder in builders_of(spec.architecture.blocks, spec):
        settings |= builder.default_settings()
    return settings
