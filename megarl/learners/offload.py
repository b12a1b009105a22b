"""Moving tensors' storage to the host and back. The tensors, and all views of them, stay the same objects."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

_SMALL_BYTES = 1 << 16


class Offloader:
    """Moves one set of tensors to the host and back.

    Host buffers are allocated once, and the device's storage is really freed, on a CPU too.
    """

    def __init__(self, constant: bool = False) -> None:
        self._constant = constant  # the tensors never change, so one copy to the host does for ever
        self._host: dict[UntypedStorage, list[Tensor]] = {}
        self._freed: dict[UntypedStorage, int] = {}

    @property
    def away(self) -> bool:
        return bool(self._freed)

    def offload(self, keep: Iterable[Tensor], discard: Iterable[Tensor] = ()) -> None:
        """Free the tensors. Those in `keep` are first copied to the host, and those in `discard` lose their values."""
        kept = _storages(keep)
        for storage in kept:
            if storage not in self._host:
                self._host[storage] = _host_buffers(storage)
            elif self._constant:
                continue
            for host, piece in self._pairs(storage):
                host.copy_(piece, non_blocking=True)
        freed = kept + _storages(discard)
        if any(storage.device.type == "cuda" for storage in freed):
            torch.cuda.synchronize()
        for storage in freed:
            self._freed[storage] = len(storage)
            storage.resize_(0)

    def restore(self) -> None:
        for storage, size in self._freed.items():
            storage.resize_(size)
            if storage in self._host:
                for host, piece in self._pairs(storage):
                    piece.copy_(host, non_blocking=True)
        self._freed.clear()

    def _pairs(self, storage: UntypedStorage) -> Iterable[tuple[Tensor, Tensor]]:
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return zip(self._host[storage], whole.split([len(host) for host in self._host[storage]]), strict=True)


def _host_buffers(storage: UntypedStorage) -> list[Tensor]:
    """Allocate host memory for a storage, in powers of two, since torch rounds a pinned allocation up to one."""
    sizes, left = [], len(storage)
    while left:
        sizes.append(1 << (left.bit_length() - 1) if left > _SMALL_BYTES else left)
        left -= sizes[-1]
    return [torch.empty(size, dtype=torch.uint8, pin_memory=storage.device.type == "cuda") for size in sizes]


def _storages(tensors: Iterable[Tensor]) -> list[UntypedStorage]:
    return [storage for storage in dict.fromkeys(tensor.untyped_storage() for tensor in tensors) if len(storage)]
