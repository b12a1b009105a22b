"""The CPU platform itself. Importing it starts SGLang's platform discovery, so the entry points live elsewhere."""

from typing import Any

import numpy as np
import torch
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform
from torch import Tensor

from megarl.cluster.devices import reuse_freed_memory
from megarl.rollout.sglang import cpu_decoding, cpu_delta_net, cpu_fp8, cpu_sinks

_COLLECTIVES = ("all_gather_into_tensor", "all_gatherv", "reduce_scatter_tensor", "reduce_scatterv")


class SGLangCpuPlatform(CpuDeviceMixin, SRTPlatform):  # type: ignore[misc]
    # As an out-of-tree platform it gets plain PyTorch operators; SGLang's own CPU mode needs Intel's AMX kernels.
    _enum = PlatformEnum.OOT

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def empty_cache(self) -> None:
        """There is no allocator cache, and the inherited garbage collection would slow every flush."""


def replace_native_code() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    replacements = {
        "configs.update_config.adjust_config_with_unaligned_cpu_tp": _keep_config,
        "utils.numa_utils.init_threads_binding": _leave_threads_unbound,
        "layers.sampler.murmur_hash32": _sampling_noise,
        "mem_cache.pool_host.common.alloc_with_host_register": _unpinned_buffer,
        "layers.dp_attention.memcpy": _copy_rows,
        "layers.attention.torch_native_backend.TorchNativeAttnBackend.get_cuda_graph_seq_len_fill_value": lambda _: 1,
        "models.deepseek_common.attention_backend_handler.AttentionBackendRegistry.get_handler": _absorbed_attention,
        **{f"distributed.parallel_state.reg_{name}": _collective(name) for name in _COLLECTIVES},
        **cpu_fp8.replacements(),
    }
    for target, replacement in replacements.items():
        HookRegistry.register(f"sglang.srt.{target}", replacement, HookType.REPLACE)
    for target, replacement in cpu_delta_net.replacements().items():
        HookRegistry.register(target, replacement, HookType.REPLACE)
    wrappers = {
        "layers.moe.fused_moe_native.moe_forward_native": _own_experts,
        "layers.rotary_embedding.factory.get_rope_cpu": _any_rope,
        "layers.attention.torch_native_backend.TorchNativeAttnBackend.forward_extend": cpu_sinks.with_sinks,
        "layers.attention.torch_native_backend.TorchNativeAttnBackend.forward_decode": cpu_sinks.with_sinks,
        "layers.attention.torch_native_backend.TorchNativeAttnBackend._run_sdpa_forward_decode": cpu_decoding.attend,
        "layers.quantization.unquant.UnquantizedLinearMethod.apply": cpu_decoding.linear,
        "layers.logits_processor.LogitsProcessor._compute_lm_head": cpu_decoding.head,
        "models.gpt_oss.GptOssAttention.__init__": cpu_sinks.with_exact_sinks,
    }
    for target, wrapper in wrappers.items():
        HookRegistry.register(f"sglang.srt.{target}", wrapper, HookType.AROUND)
    cpu_sinks.allow_gpt_oss()
    reuse_freed_memory()


def _any_rope(yarn_only: Any, *args: Any) -> Any:
    """Build DeepSeek's RoPE as on a GPU if it has no scaling. SGLang 1.0.1 builds only YaRN for a CPU."""
    from sglang.srt.layers.rotary_embedding.factory import get_rope

    *settings, _device = args
    scaling = settings[5]
    return get_rope(*settings) if scaling is None else yarn_only(*args)


def _own_experts(forward: Any, layer: Any, hidden: Tensor, chosen: Any, *args: Any) -> Any:
    """Run only this rank's experts.

    The others are numbered -1, which the GPU's kernel skips and the plain one cannot.
    """
    rows, places = torch.nonzero(chosen.topk_ids >= 0, as_tuple=True)
    if not len(rows):
        return torch.zeros_like(hidden)
    local_choices = {name: getattr(chosen, name)[rows, places, None] for name in ("topk_ids", "topk_weights")}
    return torch.zeros_like(hidden).index_add_(
        0, rows, forward(layer, hidden[rows], chosen._replace(**local_choices), *args)
    )


def _absorbed_attention(*_: Any) -> Any:
    """Choose the absorbed form of latent attention, the only one that works on keys read from the cache."""
    from sglang.srt.models.deepseek_common.attention_forward_methods import AttnForwardMethod

    return lambda *_: AttnForwardMethod.MLA


def _collective(name: str) -> Any:
    """Return a collective for data-parallel attention, in the place of an operator that only CUDA has."""

    def run(*args: Any, group_name: str | None = None) -> None:
        from sglang.srt.distributed.parallel_state import _groups

        *tensors, group = (*args, group_name) if group_name else args
        if name == "all_gather_into_tensor":  # NCCL also takes the ranks' parts stacked, and gloo only concatenated
            tensors = [args[0].view(-1), args[1].reshape(-1)]
        getattr(_groups[group](), f"_{name}")(*tensors)

    return run


def _copy_rows(*args: Any) -> None:
    """Copy rows for data-parallel attention, in the place of a Triton kernel."""
    from sglang.srt.layers.dp_attention import memcpy_cpu

    memcpy_cpu(*args)


def _unpinned_buffer(dims: tuple[int, ...], dtype: torch.dtype, **_: Any) -> Tensor:
    """Allocate the host buffer for recorded expert routes, which SGLang would pin through the CUDA runtime."""
    return torch.empty(dims, dtype=dtype)


def _keep_config(config: Any, *_: Any) -> Any:
    """Leave the config as it is. SGLang would pad heads and MLPs for its CPU kernels, and so change the layout."""
    return config


def _leave_threads_unbound(**_: Any) -> None:
    """Do nothing. SGLang would bind each rank to a NUMA node, and refuse more ranks than there are nodes."""


def _sampling_noise(seeds: Tensor, positions: Tensor, columns: Tensor) -> Tensor:
    """32 random bits for each row and column, fixed by seed and position. SGLang's own hash is a compiled kernel."""
    noise = np.empty((len(seeds), len(columns)), np.int64)
    for row, seed, position in zip(noise, seeds.tolist(), positions.tolist(), strict=True):
        row[:] = np.random.default_rng([seed, position]).integers(1 << 32, size=len(columns), dtype=np.uint32)
    return torch.from_numpy(noise)
