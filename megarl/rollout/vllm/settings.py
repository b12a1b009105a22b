"""The arguments and environment that a vLLM replica is started with."""

import dataclasses
import importlib.util
import os
from typing import Any

from megarl.cluster.network import LOOPBACK
from megarl.config.checks import check_keys, check_reserved
from megarl.errors import InputError
from megarl.rollout.engine import EngineSpec, Site
from megarl.rollout.folders import config_folder, keep_kernels_on_node
from megarl.rollout.installation import importing_engine
from megarl.rollout.served import expose_cuda_tools
from megarl.rollout.vllm.plugins import CPU_VARIABLE

_CPU_CACHE_BYTES = 1 << 30
_CPU_RUNNING_REQUESTS = 64
_BLOCK_TOKENS = 16
_OTHER_CACHES = {
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "CUDA_CACHE_PATH": "nv",
}
# Arguments that would undo the weight layout or the sampling that the trainer assumes, and what to do instead.
_RESERVED = {
    "model": "set model.path",
    "dtype": "set model.dtype",
    "tensor_parallel_size": "set rollout.tp",
    "enable_expert_parallel": "set rollout.ep",
    "gpu_memory_utilization": "set rollout.memory_fraction",
    "max_model_len": "it follows from data.max_prompt_tokens and rollout.max_response_tokens",
    "disable_log_stats": "set run.prometheus",
    "quantization": "for FP8, set rollout.engine=sglang and rollout.quantization=fp8",
    "enable_lora": "set actor.lora; the engine gets merged weights",
    "hf_overrides": "the trainer would not see the change; set model.override_config",
    **dict.fromkeys(
        (
            *("pipeline_parallel_size", "data_parallel_size", "decode_context_parallel_size", "nnodes", "moe_backend"),
            *("enable_eplb", "cpu_offload_gb", "model_impl", "distributed_executor_backend", "enable_sleep_mode"),
        ),
        "it would cut, move or repack weights where the sync does not expect it",
    ),
    **dict.fromkeys(("load_format", "worker_cls", "worker_extension_cls"), "the weights come from the trainer"),
    **dict.fromkeys(
        (
            "skip_tokenizer_init",
            "logprobs_mode",
            "generation_config",
            "override_generation_config",
            "speculative_config",
        ),
        "megarl sends tokens and sampling settings",
    ),
}


def check(spec: EngineSpec) -> None:
    if importlib.util.find_spec("vllm") is None:
        raise InputError("rollout.engine=vllm, but vLLM is not installed; run `make install ENGINE=vllm`")
    if refusal := spec.architecture.engine_refusal("vllm"):
        raise InputError(refusal)
    check_reserved("rollout.engine_args", spec.args, _RESERVED)
    if spec.args:  # the import takes seconds
        prepare_environment(spec.device)
        with importing_engine("vllm", spec.device):
            from vllm import AsyncEngineArgs

        check_keys(
            "rollout.engine_args", spec.args, [field.name for field in dataclasses.fields(AsyncEngineArgs)], "vLLM"
        )


def prepare_environment(device: str) -> None:
    """Set vLLM's environment before it is imported. By default it reports usage, and looks up its address online."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP=LOOPBACK)
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # this process has threads
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR" if device == "cpu" else "WARNING")
    if device == "cpu":
        os.environ.update({CPU_VARIABLE: "1", "TORCHDYNAMO_DISABLE": "1"})  # compiling would need a C++ toolchain
    else:
        expose_cuda_tools()
        keep_kernels_on_node("VLLM_CACHE_ROOT", "vllm", _OTHER_CACHES)


def engine_arguments(spec: EngineSpec, site: Site) -> dict[str, Any]:
    arguments = {
        "model": str(config_folder(spec.folder, spec.architecture, site.scratch)),
        "load_format": "dummy",
        "worker_extension_cls": "megarl.rollout.vllm.worker.WorkerExtension",
        # The weights arrive dequantised.
        "hf_overrides": {"quantization_config": None, **dict(spec.architecture.config_changes)},
        "dtype": spec.dtype,
        "tensor_parallel_size": spec.parallel.tp,
        "enable_expert_parallel": spec.parallel.ep > 1,
        "distributed_executor_backend": "mp" if spec.parallel.tp > 1 else "uni",
        "max_model_len": spec.max_sequence_tokens,
        "enable_sleep_mode": True,
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",  # the default leaves the temperature out
        "return_sampling_mask": spec.allowed_sets,
        "disable_log_stats": not spec.metrics,
    }
    on_gpu = {"gpu_memory_utilization": spec.memory_fraction, "moe_backend": "triton"}  # others repack the experts
    return arguments | (_cpu_arguments(spec) if spec.device == "cpu" else on_gpu) | dict(spec.args)


def _cpu_arguments(spec: EngineSpec) -> dict[str, Any]:
    """Return the arguments for a CPU. Memory is shared with the trainer, so the KV cache is sized by need."""
    tokens = spec.max_sequence_tokens + 2 * _BLOCK_TOKENS
    sequence_bytes = 4 * spec.architecture.cached_elements(spec.parallel.tp) * tokens
    requests = min(spec.most_requests or _CPU_RUNNING_REQUESTS, _CPU_RUNNING_REQUESTS)
    return {
        "enforce_eager": True,
        "block_size": _BLOCK_TOKENS,
        "max_num_seqs": _CPU_RUNNING_REQUESTS,
        "kv_cache_memory_bytes": max(2 * sequence_bytes, min(requests * sequence_bytes, _CPU_CACHE_BYTES)),
    }
