"""CUDA IPC, over shared memory."""

import os

import torch

from rehearsal.placement import Allocation, plain_calls, visible_gpus


def _share(storage):
    """Gives the fields of the real call: the device, a handle, the size, an offset, a counter and an event."""
    if (allocation := storage.__dict__.get("allocation")) is None:
        raise RuntimeError("_share_cuda_: only available on CUDA")
    if allocation.block is None:
        raise RuntimeError("Attempted to send CUDA tensor received from another process")
    if allocation.block.expandable:  # its handle needs pidfd_getfd, which containers and older kernels deny
        raise RuntimeError("pidfd_getfd: Operation not permitted: this memory lies in an expandable segment")
    with plain_calls(), torch._C._DisableTorchDispatch():
        descriptor, size = storage._share_fd_cpu_()
    handle = f"{os.getpid()} {descriptor} {visible_gpus()[allocation.place]}".encode()
    return allocation.place, handle, size, 0, b"counter", 0, b"event", True


def _open(device, handle, size, offset, counter, counter_offset, event, must_wait):
    pid, descriptor, gpu = handle.decode().split()
    if int(pid) == os.getpid():
        raise RuntimeError("CUDA error: invalid device context: a process cannot open its own IPC handle")
    if visible_gpus()[device] != gpu:
        raise RuntimeError("CUDA error: invalid argument: the IPC handle is for another GPU")
    with open(f"/proc/{pid}/fd/{descriptor}", "r+b") as file:
        storage = torch.UntypedStorage._new_shared_fd_cpu(file.fileno(), size)
    storage.allocation = Allocation(device, size, counted=False)  # its owner counts it
    return storage


def install():
    torch.UntypedStorage._share_cuda_, torch.UntypedStorage._new_shared_cuda = _share, staticmethod(_open)
