"""The CPU platform itself. Importing it starts SGLang's platform discovery, so the entry points live elsewhere."""

from typing import Any

import numpy as np
import torch
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform
from torch import Tensor


class CpuPlatform(CpuDeviceMixin, SRTPlatform):  # type: ignore[misc]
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
    }
    for target, replacement in replacements.items():
        HookRegistry.register(f"sglang.srt.{target}", replacement, HookType.REPLACE)


def _keep_config(config: Any, *_: Any) -> Any:
    """SGLang would pad heads and MLP widths for its CPU kernels, and the shards would differ from a GPU's."""
    return config


def _leave_threads_unbound(**_: Any) -> None:
    """SGLang would bind each rank to a NUMA node, and refuse more ranks than nodes."""


def _sampling_noise(seeds: Tensor, positions: Tensor, columns: Tensor) -> Tensor:
    """32 random bits for each row and column, fixed by seed and position. SGLang's own hash is a compiled kernel."""
    noise = np.empty((len(seeds), len(columns)), np.int64)
    for row, seed, position in zip(noise, seeds.tolist(), positions.tolist(), strict=True):
        row[:] = np.random.default_rng([seed, position]).integers(1 << 32, size=len(columns), dtype=np.uint32)
    return torch.from_numpy(noise)
