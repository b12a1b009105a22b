"""Moving tensors' storage to the host and back. The tensors, and all views of them, stay the same objects."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


class Offloader:
    """For one set of tensors. Host buffers are allocated once, and storage is really freed, on a CPU too."""

    def __init__(self) -> None:
        self._host: dict[UntypedStorage, UntypedStorage] = {}
        self._freed: dict[UntypedStorage, int] = {}

    @property
    def away(self) -> bool:
        return bool(self._freed)

    def offload(self, keep: Iterable[Tensor], discard: Iterable[Tensor] = ()) -> None:
        """Tensors to `discard` come back with arbitrary contents."""
        kept = _storages(keep)
        for storage in kept:
            if storage not in self._host:
                pinned = storage.device.type == "cuda"
                self._host[storage] = torch.empty(len(storage), dtype=torch.uint8, pin_memory=pinned).untyped_storage()
            self._host[storage].copy_(storage, non_blocking=True)
        freed = kept + _storages(discard)
        on_gpu = any(storage.device.type == "cuda" for storage in freed)
        if on_gpu:
            torch.cuda.synchronize()
        for storage in freed:
            self._freed[storage] = len(storage)
            storage.resize_(0)
        if on_gpu:
            torch.cuda.empty_cache()  # the engine is another process, and cannot use this one's cache

    def restore(self) -> None:
        for storage, size in self._freed.items():
            storage.resize_(size)
            if storage in self._host:
                storage.copy_(self._host[storage], non_blocking=True)
        self._freed.clear()


def _storages(tensors: Iterable[Tensor]) -> list[UntypedStorage]:
    return [storage for storage in dict.fromkeys(tensor.untyped_storage() for tensor in tensors) if len(storage)]
