"""The answers to vLLM's questions about the device."""

from typing import Any

import psutil
import torch
from vllm.platforms.interface import Platform, PlatformEnum

_PACKAGE = "megarl.rollout.vllm.cpu"


class VLLMCpuPlatform(Platform):  # type: ignore[misc]
    _enum = PlatformEnum.OOT  # under which every layer takes its torch path
    device_name, device_type, dispatch_key, dist_backend = "cpu", "cpu", "CPU", "gloo"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        vllm_config.parallel_config.worker_cls = f"{_PACKAGE}.worker.CpuWorker"
        vllm_config.parallel_config.disable_custom_all_reduce = True
        vllm_config.scheduler_config.async_scheduling = False

    @classmethod
    def get_attn_backend_cls(cls, *_: Any, **__: Any) -> str:
        return f"{_PACKAGE}.attention.PagedAttentionBackend"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm.distributed.device_communicators.cpu_communicator.CpuCommunicator"

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True  # the others need Triton

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def inference_mode(cls) -> Any:
        return torch.no_grad()

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "cpu"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return psutil.virtual_memory().total

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> int:
        return psutil.Process().memory_info().rss

    @classmethod
    def _nothing(cls, *_: Any) -> None:
        pass

    import_kernels = set_device = manual_seed_all = _nothing
