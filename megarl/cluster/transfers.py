"""Moving small arrays to a device and back, without the device ever waiting for the host."""

from collections import deque
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

Label = TypeVar("Label")

_LAG = {"cpu": 0, "cuda": 2}


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy a NumPy array to the device as a tensor. On CUDA the copy is asynchronous, from pinned memory."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class HostCopyQueue(Generic[Label]):
    """Copies small result tensors from the device to the host asynchronously, each with a label.

    On a GPU each result is read two posts later, when the device already has more work queued. The lag is fixed, and
    not whatever has arrived, so that what the host does next does not depend on timing.
    """

    def __init__(self, like: Tensor) -> None:
        """Allocate host buffers with the shape and dtype of `like`. No posted tensor may be longer than `like`."""
        self._lag, self._posts = _LAG[like.device.type], 0
        self._slots = torch.empty(self._lag + 1, *like.shape, dtype=like.dtype, pin_memory=like.is_cuda)
        self._arrays = self._slots.numpy()
        self._in_flight: deque[tuple[Label, NDArray[Any], torch.Event | None]] = deque()

    def takes(self, tensor: Tensor) -> bool:
        """Return whether a tensor has the width of the buffers, and is no longer than they are."""
        return len(tensor) <= self._slots.shape[1] and tensor.shape[1:] == self._slots.shape[2:]

    def post(self, label: Label, tensor: Tensor) -> Iterator[tuple[Label, NDArray[Any]]]:
        """Start copying `tensor` to the host, and return an iterator over the earlier result that is now due, if any.

        The next post overwrites that result's array.
        """
        place = self._posts % len(self._slots), slice(len(tensor))
        self._posts += 1
        self._slots[place].copy_(tensor, non_blocking=True)
        copied = torch.cuda.current_stream().record_event() if tensor.is_cuda else None
        self._in_flight.append((label, self._arrays[place], copied))
        return self.empty(keep=self._lag)

    def empty(self, keep: int = 0) -> Iterator[tuple[Label, NDArray[Any]]]:
        """Wait for and yield the pending results as (label, array), oldest first, until only `keep` remain."""
        while len(self._in_flight) > keep:
            label, array, copied = self._in_flight.popleft()
            if copied is not None:
                copied.synchronize()
            yield label, array
