"""The arguments and environment that an SGLang replica is started with."""

import importlib.util
import json
import os
import warnings
from typing import Any

import torch

from megarl.cluster.network import LOOPBACK
from megarl.config.checks import check_keys, check_reserved
from megarl.config.engines import SPECULATING_REQUESTS
from megarl.config.rollout import MAX_ALLOWED_TOKENS
from megarl.errors import InputError
from megarl.rollout.engine import EngineSpec, Site
from megarl.rollout.folders import config_folder, keep_kernels_on_node
from megarl.rollout.installation import importing_engine
from megarl.rollout.served import expose_cuda_tools
from megarl.rollout.sglang.cpu import PLATFORM
from megarl.rollout.vllm.plugins import CPU_VARIABLE as VLLM_ON_CPU
from megarl.weights.files.json_files import read_json
from megarl.weights.layouts.engines import sglang_layout, unpadded_vocab_multiple
from megarl.weights.layouts.fp8 import BLOCK, quantised_tensors

LOADER = "megarl.rollout.sglang.loader.run_command"
CHECK_ROOM = "megarl_check_room"  # a remote call that `scheduler.py` adds
WINDOWS = "megarl_windows"  # a setting that `scheduler.py` reads: each layer's sliding window, or None

_MISSING_KERNEL_NOTICES = ("Only CUDA", "Triton is not supported", "Transformer Engine and Apex are not installed")
_CPU_CACHE_BYTES = 1 << 30
_CPU_RUNNING_REQUESTS = 64
_ROOM_FOR_TIES = 1024
_FOR_IMAGES = ("enable_multimodal", "mm_enable_dp_encoder", "enable_precise_embedding_interpolation")
_FIRST_WITH_FP8, _BLACKWELL = (8, 9), (10, 0)  # compute capabilities
# Arguments that would undo the weight layout or the sampling that the trainer assumes, and what to do instead.
_RESERVED = {
    "model_path": "set model.path",
    "dtype": "set model.dtype",
    "device": "set cluster.device",
    "tp_size": "set rollout.tp",
    "mem_fraction_static": "set rollout.memory_fraction",
    "enable_metrics": "set run.prometheus",
    "quantization": "set rollout.quantization",
    "ep_size": "set rollout.ep",
    **dict.fromkeys(("attn_dp_size", "dp_size", "enable_dp_attention"), "set rollout.dp"),
    "enable_memory_saver": "without it, a sleeping engine would keep its memory",
    **dict.fromkeys(
        ("speculative_accept_threshold_single", "speculative_accept_threshold_acc"),
        "answers would no longer follow the policy's distribution",
    ),
    **dict.fromkeys(("mm_enable_dp_encoder", "language_model_only"), "the vision tower follows model.images"),
    "pp_size": "replicas have no pipeline",
    "enable_return_routed_experts": "set algorithm.routing_replay",
    "json_model_override_args": "the trainer would not see the change; set model.override_config",
    **dict.fromkeys(
        (
            *("moe_runner_backend", "moe_a2a_backend", "moe_dp_size", "fp8_gemm_runner_backend"),
            *("disable_shared_experts_fusion", "enforce_shared_experts_fusion", "attn_cp_size", "enable_eplb"),
            *("ep_num_redundant_experts", "init_expert_location"),
        ),
        "it would cut, move or repack weights where the sync does not expect it",
    ),
    **dict.fromkeys(
        ("nnodes", "node_rank", "dist_init_addr"), "a replica spans nodes if rollout.tp is larger than one"
    ),
    **dict.fromkeys(("load_format", "custom_weight_loader"), "the weights come from the trainer"),
    **dict.fromkeys(("skip_tokenizer_init", "preferred_sampling_params"), "megarl sends tokens and sampling settings"),
}


def check(spec: EngineSpec) -> None:
    if importlib.util.find_spec("sglang") is None:
        raise InputError("rollout.engine=sglang, but SGLang is not installed; run `make install`")
    if refusal := spec.architecture.engine_refusal("sglang"):
        raise InputError(refusal)
    if spec.device == "cuda" and spec.dtype == "float32" and "attention_backend" not in spec.args:
        raise InputError("SGLang's GPU attention needs model.dtype=bfloat16; use that, or rollout.engine=transformers")
    check_reserved("rollout.engine_args", spec.args, _RESERVED)
    _check_group_heads(spec)
    if spec.args.get("moe_dense_tp_size") not in (None, 1, spec.parallel.tp):
        raise InputError(f"rollout.engine_args.moe_dense_tp_size must be 1, or rollout.tp={spec.parallel.tp}")
    if spec.args.get("speculative_algorithm") is not None:
        _check_speculation(spec)
    if spec.args:  # the import takes seconds
        select_device(spec.device)
        with importing_engine("sglang", spec.device):
            from sglang.srt.server_args import ServerArgs

        check_keys("rollout.engine_args", spec.args, ServerArgs.__struct_fields__, "SGLang")


def _check_group_heads(spec: EngineSpec) -> None:
    """Refuse `enable_dp_lm_head` where SGLang 1.0.1 would crash: it gathers a padded head's logits as if unpadded."""
    key = "rollout.engine_args.enable_dp_lm_head"
    if not isinstance(spec.args.get("enable_dp_lm_head", False), bool):
        raise InputError(f"{key} must be true or false")
    ranks, vocab = spec.parallel.tp // spec.parallel.dp, spec.architecture.vocab
    multiple = unpadded_vocab_multiple(ranks)
    if spec.parallel.dp_head and ranks > 1 and vocab % multiple:
        raise InputError(
            f"{key} needs a vocabulary that is a multiple of {multiple}, and the model's has {vocab} tokens; "
            f"remove it, or set rollout.dp={spec.parallel.tp}"
        )


def _check_speculation(spec: EngineSpec) -> None:
    key, algorithm = "rollout.engine_args.speculative_algorithm", spec.args["speculative_algorithm"]
    if str(algorithm).upper() != "NGRAM":
        raise InputError(f"{key}={algorithm} cannot be set: a draft model would get no weights; use NGRAM")
    if spec.device == "cpu":
        reason = "on a CPU, SGLang verifies drafts greedily at any temperature, which would bias the samples"
        raise InputError(f"{key}={algorithm} cannot be set: {reason}")


def select_device(device: str) -> None:
    """Set SGLang's environment for this device. Call it before SGLang is imported, when it picks its platform."""
    if device == "cpu":
        os.environ.update(SGLANG_PLATFORM=PLATFORM, TORCHDYNAMO_DISABLE="1")  # compiling would need a C++ toolchain
        os.environ["SGLANG_MAMBA_CONV_DTYPE"] = "float32"  # or an fp32 model's convolutions would get rounded inputs
        os.environ[VLLM_ON_CPU] = "1"  # SGLang imports vLLM, which keeps the platform that it picks then for later runs
        for notice in _MISSING_KERNEL_NOTICES:
            warnings.filterwarnings("ignore", notice)
        filters = [os.environ.get("PYTHONWARNINGS"), *(f"ignore:{notice}" for notice in _MISSING_KERNEL_NOTICES)]
        os.environ["PYTHONWARNINGS"] = ",".join(filter(None, filters))  # for SGLang's own processes
    else:
        expose_cuda_tools()
        # SGLang moves Triton's, Inductor's and FlashInfer's caches into this one, but not that of its own kernels.
        keep_kernels_on_node("SGLANG_CACHE_DIR", "sglang", {"SGLANG_JIT_CACHE_DIR": "jit"})
        os.environ.setdefault("SGLANG_MEMORY_SAVER_CUDA_GRAPH", "1")  # or sleeping keeps the CUDA graphs' memory
        os.environ["SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED"] = "0"  # it would reorder the rows of the experts' weights


def select_network(site: Site) -> None:
    """Set SGLang's address and rendezvous. By default it would listen on every interface, on a guessed port."""
    os.environ.update(
        SGLANG_HOST_IP=site.address if site.nodes > 1 else LOOPBACK,
        SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=site.rendezvous,
    )
    if site.nodes > 1:  # the store is running already, and further nodes must return from their launch
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", SGLANG_BLOCK_NONZERO_RANK_CHILDREN="0")


def engine_arguments(spec: EngineSpec, site: Site) -> dict[str, Any]:
    arguments = {
        "model_path": str(config_folder(spec.folder, spec.architecture, site.scratch, spec.dtype)),
        "load_format": "dummy",
        "custom_weight_loader": [LOADER],
        "dtype": spec.dtype,
        "quantization": "unquant",  # or on Blackwell it goes by the FP8 that it finds in DeepSeek's files
        "device": spec.device,
        "tp_size": spec.parallel.tp,
        "json_model_override_args": json.dumps(_model_settings(spec)),
        "nnodes": site.nodes,
        "node_rank": site.node_rank,
        "dist_init_addr": site.ports or (site.rendezvous.removeprefix("tcp://") if site.nodes > 1 else None),
        "mem_fraction_static": spec.memory_fraction,
        "skip_tokenizer_init": True,
        "grammar_backend": "none",
        "sleep_on_idle": True,
        "enable_metrics": spec.metrics and site.node_rank == 0,
        "host": LOOPBACK,
        "nccl_port": 29500,  # never bound, given our own rendezvous; without one SGLang probes every interface
    }
    # Sleep discards all but buffers, and an engine's own loader may leave constants that no update writes.
    on_gpu = {
        "enable_memory_saver": True,
        "enable_weights_cpu_backup": "sglang" in spec.architecture.engines.own_loaders,
    }
    arguments |= _cpu_arguments(spec) if spec.device == "cpu" else on_gpu
    if spec.architecture.expert_layers:
        arguments |= _expert_arguments(spec)
    if spec.architecture.tower:  # every rank has the whole tower, which interpolates its positions as transformers does
        arguments |= dict.fromkeys(_FOR_IMAGES, True) | (
            {"mm_attention_backend": "sdpa"} if spec.device == "cpu" else {}
        )
    if spec.fp8:
        arguments |= _fp8_arguments(spec)
    if spec.allowed_sets:  # on a GPU it keeps all tokens that tie with the k-th, and gives up if they do not fit
        arguments["sampling_mask_max_tokens"] = MAX_ALLOWED_TOKENS + _ROOM_FOR_TIES
    if spec.args.get("speculative_algorithm"):
        arguments["max_running_requests"] = SPECULATING_REQUESTS
    # A judge's engine has the policy's `engine_args`, but sizes of its own.
    layout = {"enable_dp_lm_head": spec.parallel.dp_head, "moe_dense_tp_size": 1 if spec.parallel.whole_mlps else None}
    return arguments | dict(spec.args) | layout | {"incremental_streaming_output": False}  # each reply has all tokens


def _model_settings(spec: EngineSpec) -> dict[str, Any]:
    """Return what SGLang must read in the place of the model's `config.json`. The weights arrive dequantised."""
    model = spec.architecture
    if model.tower:  # its config has them already
        return {}
    settings = {"quantization_config": None} | model.sglang_settings() | dict(model.config_changes)
    if spec.fp8:
        settings["quantization_config"] = _quantization_config(spec)
    windows = [layer.attention.window for layer in model.layers]
    if model.engines.sglang_ignores_windows and any(windows):
        settings[WINDOWS] = windows
    if model.engines.sglang_ignores_rope_parameters:
        config = read_json(spec.folder / "config.json") | dict(model.config_changes)
        if rope := config.get("rope_parameters"):
            settings |= {"rope_theta": rope.get("rope_theta", config.get("rope_theta", 1e4)), "rope_scaling": rope}
    return settings


def _quantization_config(spec: EngineSpec) -> dict[str, Any]:
    """Describe the engine's weights as the `config.json` of a model that was saved in blocks of FP8 would."""
    quantised = quantised_tensors(spec.architecture, spec.parallel)
    layout = sglang_layout(spec.architecture, spec.parallel, 0)
    matrices = (piece for piece in layout.pieces if len(piece.box) == 2 and piece.tensor not in quantised)
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "ignored_layers": sorted({piece.parameter.rpartition(".")[0] for piece in matrices}),
    }


def _fp8_arguments(spec: EngineSpec) -> dict[str, Any]:
    """Choose kernels that use the weights as they arrive.

    SGLang would repack them for Marlin on a GPU without FP8, and quantise them again for DeepGEMM on Blackwell.
    """
    capability = torch.cuda.get_device_capability() if spec.device == "cuda" else _FIRST_WITH_FP8
    if capability < _FIRST_WITH_FP8:
        raise InputError(
            f"rollout.quantization=fp8 needs a GPU with FP8 arithmetic, and not {torch.cuda.get_device_name()}"
        )
    return {"quantization": "fp8", "fp8_gemm_runner_backend": "triton" if capability >= _BLACKWELL else "auto"}


def _expert_arguments(spec: EngineSpec) -> dict[str, Any]:
    return {
        "ep_size": spec.parallel.ep,
        "attn_dp_size": spec.parallel.dp,
        "enable_return_routed_experts": spec.routes,
        "disable_shared_experts_fusion": True,
        "moe_runner_backend": "triton" if spec.device == "cuda" else "auto",  # others repack the experts' weights
    }


def _cpu_arguments(spec: EngineSpec) -> dict[str, Any]:
    """Return the arguments for a CPU. Memory is shared with the trainer, so the KV cache is sized by need."""
    token_bytes = spec.architecture.cached_elements() * 4
    longest = spec.max_sequence_tokens + 64  # SGLang holds a few tokens back
    requests = min(spec.most_requests or _CPU_RUNNING_REQUESTS, _CPU_RUNNING_REQUESTS)
    return {
        "attention_backend": "torch_native",
        "disable_overlap_schedule": True,
        "disable_hybrid_swa_memory": True,  # that attention reads a windowed layer's cache as if it were a full one
        "max_running_requests": _CPU_RUNNING_REQUESTS,
        "max_total_tokens": max(2 * longest, min(requests * longest, _CPU_CACHE_BYTES // token_bytes)),
    } | (_cpu_state_arguments(state_bytes) if (state_bytes := spec.architecture.state_bytes(1, 4)) else {})


def _cpu_state_arguments(state_bytes: int) -> dict[str, Any]:
    """Return the arguments for recurrent layers on a CPU. A request needs a state, and so does each cached prefix."""
    states = min(max(_CPU_CACHE_BYTES // state_bytes, 8), 4 * _CPU_RUNNING_REQUESTS)
    return {"max_mamba_cache_size": states}
