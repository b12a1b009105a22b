"""A vLLM rank on a CPU."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterable
from typing import Any

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  (it must turn streams and events off before the rest is imported)
from torch import Tensor
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from megarl.rollout.vllm.cpu.operators import replace_compiled_operators


class CpuWorker(Worker):  # type: ignore[misc]
    def init_device(self) -> None:
        replace_compiled_operators()
        self.device, config = torch.device("cpu"), self.vllm_config
        init_worker_distributed_environment(config, self.rank, self.distributed_init_method, self.local_rank, "gloo")
        self.model_runner = StandaloneCPUModelRunner(config, self.device)

    def determine_available_memory(self) -> Any:
        return self.cache_config.kv_cache_memory_bytes

    def compile_or_warm_up_model(self) -> Any:
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def _maybe_get_memory_pool_context(self, tag: str) -> Any:
        return contextlib.nullcontext()

    def sleep(self, level: int = 1) -> None:
        _give_back([*self.model_runner.kv_caches, *(self.get_model().parameters() if level == 2 else ())])

    def discard(self, tags: tuple[str, ...]) -> None:
        _give_back(self.model_runner.kv_caches)

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Do nothing: on a CPU, freed pages come back as they are written."""


def _give_back(tensors: Iterable[Tensor]) -> None:
    """Free the tensors' memory but keep their addresses, as sleep does on a GPU. Their contents are lost."""
    for storage in {tensor.untyped_storage() for tensor in tensors}:
        start, stop = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        first = min(start + -start % mmap.PAGESIZE, stop)
        last = max(stop - stop % mmap.PAGESIZE, first)
        for edge, size in ((start, first - start), (last, stop - last)):
            ctypes.memset(edge, 0xFF, size)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(last - first), mmap.MADV_DONTNEED)
