"""Device memory that is not the run's own tensors: contexts, NCCL's buffers, an engine's workspace, fragmentation.

All are estimates, which no GPU has checked. docs/scale.md gives them in words.
"""

from collections.abc import Mapping
from typing import Any

from megarl.config.parallel import EngineParallel
from megarl.config.schema import LearnerConfig
from megarl.errors import InputError
from megarl.models.architecture import Architecture
from megarl.planner.hardware import GIB
from megarl.weights.layouts.trainers import fsdp_shards

MIB = 1 << 20
RESERVES = ("context", "communicators", "engine", "fragmentation")
CONTEXT_BYTES = {"cuda": GIB, "cpu": GIB // 2}  # for each process: on a GPU, its CUDA context and loaded kernels
COMMUNICATOR_BYTES = GIB // 2  # NCCL's buffers for one group, which stay until the process ends
FRAGMENTATION_BYTES = GIB  # that torch's allocator holds and cannot hand out, during a pass
DEEP_EP_BYTES = 2 * GIB  # a guess at its buffers, which stay too
ENGINE_COMMUNICATORS = 2  # of a tensor-parallel engine rank: torch's, and the library's own for its CUDA graphs


def learner_groups(model: Architecture, config: LearnerConfig, devices: int, trained: bool) -> set[str]:
    """The process groups of more than one rank that a model's passes use, on the rank that uses the most.

    Megatron makes about twenty groups, and NCCL gives memory to each only at its first collective.
    Models that share devices share groups of the same name.
    """
    if config.backend == "fsdp":
        shards = fsdp_shards(config, devices)
        if shards == devices:  # the mesh is the world
            sizes = {"world": devices}
        else:
            sizes = {"world": devices, "shard": shards, "replicate": devices // shards if trained else 1}
        return {name for name, size in sizes.items() if size > 1}

    parallel = config.parallel
    stage = devices // parallel.pp
    sizes = {"tensor": parallel.tp, "context": parallel.cp, "pipeline": parallel.pp}
    if model.expert_layers:
        sizes |= {"expert": parallel.ep, "expert token counts": parallel.ep}
    if model.tied:
        sizes["embedding"] = min(parallel.pp, 2)
    if trained:
        sizes["world"] = devices
        if config.aux_loss_coef:
            sizes["tensor and context"] = parallel.tp * parallel.cp
        if config.lora:
            sizes |= {"stage": stage, "expert data": stage // parallel.ep if config.lora.experts else 1}
        else:
            sizes |= {"data": stage // parallel.tp, "gradient norm": devices}
            sizes["expert data"] = stage // parallel.ep if model.expert_layers else 1
    return {name for name, size in sizes.items() if size > 1}


def neighbour_links(config: LearnerConfig) -> set[str]:
    """Return the communicators that torch makes with each neighbouring stage of an interleaved pipeline."""
    return {"earlier stage", "later stage"} if config.parallel.vpp > 1 else set()


def vllm_workspace(memory: int, model: Architecture, parallel: EngineParallel, args: Mapping[str, Any]) -> int:
    """Return a rough allowance for vLLM's activations and CUDA graphs. vLLM measures them itself when it starts."""
    return 3 * GIB


def sglang_workspace(memory: int, model: Architecture, parallel: EngineParallel, args: Mapping[str, Any]) -> int:
    """The bytes that SGLang 1.0.1 leaves outside its weights and cache when it chooses its own share of a GPU.

    They hold a prefill chunk's activations and the CUDA graphs. `args` is `rollout.engine_args`. Raises InputError.
    """
    chunk, decode_batch = _sglang_batch_sizes(memory, parallel.tp)
    chunk = whole_number(args, "chunked_prefill_size") or chunk
    if running := whole_number(args, "max_running_requests"):
        decode_batch = max(running // parallel.dp, 1)
    decode_batch = whole_number(args, "cuda_graph_max_bs_decode") or decode_batch
    prefill_tokens = chunk if chunk > 0 else whole_number(args, "max_prefill_tokens") or 16384

    activations = 1.5 * max(prefill_tokens, 2048)
    graphs = 0.0 if _disabled(args, "decode") else 2.0 * decode_batch
    if parallel.dp > 1:  # every rank pads to the batch of all attention groups
        graphs += (4.5 if decode_batch > 300 else 3) * decode_batch * parallel.dp
    if not _disabled(args, "prefill"):
        captured = _prefill_graphs(chunk // parallel.dp)
        graphs += max(layer.attention.sglang_prefill_graph_mib(captured) for layer in model.layer_counts)
    mib = 512 + 128 * parallel.tp + activations + graphs
    return int(max(mib, 10 * 1024 if memory > 60 * GIB else 0) * MIB)


WORKSPACES = {"sglang": sglang_workspace, "vllm": vllm_workspace}  # for each engine that is not embedded


def _sglang_batch_sizes(memory: int, tp: int) -> tuple[int, int]:
    """SGLang's defaults for a GPU of this size: the tokens of a prefill chunk, and the largest decode graph's batch."""
    if memory < 20 * GIB:
        return 2048, 8
    if memory < 60 * GIB:
        return 4096, 128 if tp < 4 else 160
    if memory < 160 * GIB:
        return 8192, 256 if tp < 4 else 512
    return 16384, 512


def _prefill_graphs(tokens: int) -> int:
    """Return how many prefill sizes SGLang captures as CUDA graphs. The step between sizes grows with the size."""
    count, start = 0, 0
    for stop, step in ((32, 4), (256, 16), (512, 32), (1024, 64), (4096, 256), (tokens, 512)):
        count += max(min(stop, tokens) - start, 0) // step
        start = stop
    return count


def _disabled(args: Mapping[str, Any], phase: str) -> bool:
    return bool(args.get("disable_cuda_graph") or args.get(f"disable_{phase}_cuda_graph"))


def whole_number(args: Mapping[str, Any], key: str) -> int | None:
    value = args.get(key)
    if value is not None and type(value) is not int:
        raise InputError(f"rollout.engine_args.{key}={value!r} must be a whole number")
    return value
