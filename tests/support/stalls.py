"""Counting, on a CPU, the calls at which a GPU's host would wait for it."""

import contextlib
import inspect
from collections import Counter
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import megarl

# Those that give a number, or a tensor whose size depends on values.
_OPERATORS = {"_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero", "masked_select", "bincount"}
_METHODS = {"tolist", "numpy", "cpu", "__array__"}  # which on a CPU never reach the dispatcher
_UPLOADS = {"tensor", "as_tensor", "new_tensor"}  # from pageable memory, which waits for the stream
_PACKAGE, _TORCH = (str(Path(module.__file__).parent) for module in (megarl, torch))
_ADAPTER = f"{_PACKAGE}/learners/megatron/cpu.py"  # Megatron's own calls pass through it, on a CPU alone


@contextlib.contextmanager
def counting_stalls(package=_PACKAGE):
    """By the line of that package which made the call, directly or through torch's own Python."""
    counts = Counter()

    def note(name):
        frame = inspect.currentframe()
        while frame.f_code.co_filename.startswith((_TORCH, _ADAPTER, __file__)):
            frame = frame.f_back
        if frame.f_code.co_filename.startswith(package):
            counts[f"{name} at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}"] += 1

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            name, kwargs = function.overloadpacket.__name__, kwargs or {}
            masked = name.startswith("index") and isinstance(args[1], list) and any(map(_is_mask, args[1]))
            unsized = name == "repeat_interleave" and torch.is_tensor(args[-1]) and "output_size" not in kwargs
            if name in _OPERATORS or "unique" in name or masked or unsized:
                note(name)
            return function(*args, **kwargs)

    class Methods(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            name, kwargs = function.__name__, kwargs or {}
            if name in _METHODS or (name in _UPLOADS and (name == "new_tensor" or "device" in kwargs)):
                note(name)
            return function(*args, **kwargs)

    with Operators(), Methods():
        yield counts


def _is_mask(index):
    return index is not None and index.dtype == torch.bool
