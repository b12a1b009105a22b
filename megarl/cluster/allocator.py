"""Expandable segments in torch's CUDA allocator: on for a trainer, and off for memory that another process maps.

Micro-batches vary in length, so without expandable segments a trainer's cache fills with pieces too small to use.
SGLang's memory release fails with them, and so does CUDA IPC in most containers. They are therefore switched on inside
the trainer's process, and never through the environment, which engines would inherit.
"""

import contextlib
import os
from collections.abc import Iterator

import torch

_expanding = False


def start_expanding() -> None:
    """Turn on expandable segments in this process, unless the user's allocator settings rule them out."""
    if not {"expandable_segments:False", "backend:cudaMallocAsync"} & set(_user_options()):
        _set_expanding(True)


def stop_expanding() -> None:
    """Undo `start_expanding`, and go back to the user's allocator settings."""
    if _expanding:
        _set_expanding("expandable_segments:True" in _user_options())


@contextlib.contextmanager
def shareable_memory() -> Iterator[None]:
    """Turn off expandable segments in the block, so that its CUDA allocations can be shared with another process.

    The cache is emptied first, so that a small allocation does not pin a larger cached segment.
    """
    torch.cuda.empty_cache()
    if not _expanding:
        yield
        return
    _set_expanding(False)
    try:
        yield
    finally:
        _set_expanding(True)


def _user_options() -> list[str]:
    text = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF", ""))
    return [option for option in text.replace(" ", "").split(",") if option]


def _set_expanding(on: bool) -> None:
    """Turn expandable segments on or off.

    torch resets any option that a call leaves out, so the user's are repeated.
    """
    global _expanding
    others = [option for option in _user_options() if not option.startswith("expandable_segments:")]
    torch._C._accelerator_setAllocatorSettings(",".join([*others, f"expandable_segments:{on}"]))
    _expanding = on
