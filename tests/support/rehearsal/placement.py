"""Where tensors lie. A place is a device's index, or `HOST`; a storage with no label is on the host."""

import os
import threading

import torch
from torch import Tensor

from rehearsal.allocator import allocators

HOST = -1
CPU = torch.device("cpu")
plain_calls = torch._C.DisableTorchFunction
_storage_of = torch._C.TensorBase.untyped_storage


class Allocation:
    """The label of a storage on a device. It lives as long as the storage does, and its bytes count for that long."""

    __slots__ = ("block", "place", "size")

    def __init__(self, place, size, counted=True):
        self.place, self.size = place, size
        self.block = allocators[place].allocate(size) if size and counted else None

    def __del__(self, allocators=allocators):
        if self.block is not None:
            allocators[self.place].free(self.block)


class _Thread(threading.local):
    current_device = 0
    requested = None  # the place that the Python call under way names with `device=`
    arguments = None  # of the Python call under way
    backward_place = None  # of the loss whose backward pass is under way


thread = _Thread()


def visible_gpus():
    """Their numbers on the node, which has REHEARSAL_GPUS of them."""
    node = [str(number) for number in range(int(os.environ.get("REHEARSAL_GPUS", "8")))]
    return [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(node)).split(",") if gpu in node]


def place_named(device):
    """The place that a `device` argument names, or None for the meta device."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return HOST if device.type == "cpu" else None
    index = thread.current_device if device.index is None else device.index
    if index >= len(visible_gpus()):
        raise RuntimeError("CUDA error: invalid device ordinal" if visible_gpus() else "No CUDA GPUs are available")
    return index


def device_at(place):
    return CPU if place == HOST else torch.device("cuda", place)


def storage_of(tensor):
    """Call it, and all below, where torch's functions are not intercepted."""
    while torch._C._functorch.is_batchedtensor(tensor):  # inside vmap
        tensor = torch._C._functorch.get_unwrapped(tensor)
    while type(tensor) is not Tensor and hasattr(tensor, "__tensor_flatten__"):  # such as a DTensor
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return _storage_of(tensor)


def allocation_of(tensor):
    return storage_of(tensor).__dict__.get("allocation")


def place_of(tensor):
    allocation = allocation_of(tensor)
    return HOST if allocation is None else allocation.place


def label(storage, place):
    """Counts the storage's bytes on a device, at its present size."""
    storage.__dict__["allocation"] = Allocation(place, storage.nbytes())


def tensors_in(values):
    """Those among the values, or in lists of them."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def install():
    storage_type = torch.UntypedStorage
    resize, real_device = storage_type.resize_, torch._C.StorageBase.device

    def resize_and_count(storage, size):
        resized = resize(storage, size)
        if (allocation := storage.__dict__.get("allocation")) is not None and allocation.size != size:
            label(storage, allocation.place)
        return resized

    def device(storage):
        allocation = storage.__dict__.get("allocation")
        if allocation is None or not torch._C._is_torch_function_mode_enabled():  # as a tensor's `.device` does
            return real_device.__get__(storage)
        return device_at(allocation.place)

    storage_type.resize_, storage_type.device = resize_and_count, property(device)
