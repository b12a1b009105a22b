"""`torch.cuda` for a node of H100s. Streams and events do nothing, since all work is done when its call returns."""

import contextlib
import functools
import time
import types

import torch

from rehearsal import allocator, threads
from rehearsal.placement import HOST, device_at, place_named, thread, visible_gpus

NAME, MEMORY = "NVIDIA H100 80GB HBM3 (rehearsed)", 80 << 30
_HostGenerator = torch.Generator


class Event:
    def __init__(self, *_, **__):
        self._time = None

    def record(self, stream=None):
        self._time = time.perf_counter()

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)

    def query(self):
        return True

    def wait(self, stream=None):
        pass

    def synchronize(self):
        pass


class Stream(contextlib.nullcontext):
    cuda_stream, stream_id, device_type = 0, 0, 1  # 1 is CUDA

    def __init__(self, device=None, priority=0, **_):
        super().__init__(self)
        self.device_index = _index(device)
        self.device = device_at(self.device_index)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def synchronize(self):
        pass


class _AnyGenerator(type(_HostGenerator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, _HostGenerator)


class Generator(_HostGenerator, metaclass=_AnyGenerator):
    """A CPU generator that remembers the device that it was made for."""

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls, "cpu")
        generator.place = place_named(device)
        return generator

    @property
    def device(self):
        return device_at(self.place)


def _index(device=None):
    if (index := place_named("cuda" if device is None else device)) in (HOST, None):
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return index


def _set_device(device):
    thread.current_device = _index(device)


@contextlib.contextmanager
def _on_device(device):
    before = thread.current_device
    if device is not None and device != HOST:
        _set_device(device)
    try:
        yield
    finally:
        thread.current_device = before


def uuid(device=None):
    return f"00000000-0000-0000-0000-{int(visible_gpus()[_index(device)]):012d}"


def _properties(device=None):
    sizes = {"total_memory": MEMORY, "multi_processor_count": 132, "major": 9, "minor": 0}
    return types.SimpleNamespace(name=NAME, uuid=uuid(device), **sizes)


def _allocator(device=None):
    return allocator.allocators[_index(device)]


def _empty_cache():
    for one in list(allocator.allocators.values()):
        one.empty_cache()


def _record_stream(tensor, stream):
    if not tensor.is_cuda:
        raise NotImplementedError("Could not run 'aten::record_stream' with arguments from the 'CPU' backend")


def _nothing(*_, **__):
    pass


def _in_a_rehearsed_thread(function):
    """A thread that began before torch was imported joins the rehearsal when it first speaks to CUDA."""

    @functools.wraps(function)
    def call(*args, **kwargs):
        threads.join()
        return function(*args, **kwargs)

    return call


def install():
    stream = functools.cache(Stream)
    generators = tuple(_HostGenerator() for _ in visible_gpus())
    functions = {
        "is_available": lambda: bool(visible_gpus()),
        "device_count": lambda: len(visible_gpus()),
        "current_device": _index,
        "set_device": _set_device,
        "synchronize": lambda device=None: _nothing(_index(device)),
        "get_device_properties": _properties,
        "get_device_name": lambda device=None: _properties(device).name,
        "get_device_capability": lambda device=None: (_properties(device).major, _properties(device).minor),
        "is_bf16_supported": lambda including_emulation=True: True,
        "current_stream": lambda device=None: stream(_index(device)),
        "default_stream": lambda device=None: stream(_index(device)),
        "stream": contextlib.nullcontext,
        "set_stream": _nothing,
        "is_current_stream_capturing": lambda: False,
        "init": _nothing,
        "is_initialized": lambda: True,
        "_lazy_init": _nothing,
        "_lazy_call": lambda function, **_: function(),
    }
    memory = {
        "empty_cache": _empty_cache,
        "mem_get_info": lambda device=None: (MEMORY - _allocator(device).reserved(), MEMORY),
        "memory_allocated": lambda device=None: _allocator(device).allocated(),
        "memory_reserved": lambda device=None: _allocator(device).reserved(),
        "max_memory_allocated": lambda device=None: _allocator(device).peak_allocated,
        "max_memory_reserved": lambda device=None: _allocator(device).peak_reserved,
        "reset_peak_memory_stats": lambda device=None: _allocator(device).reset_peaks(),
    }
    vars(torch.cuda).update({name: _in_a_rehearsed_thread(one) for name, one in (functions | memory).items()})
    vars(torch.cuda).update(Stream=Stream, Event=Event, device=_on_device, default_generators=generators)
    vars(torch.cuda.memory).update(memory)
    vars(torch.cuda.random).update({name: functions[name] for name in vars(torch.cuda.random).keys() & functions})
    vars(torch.cuda.nvtx).update(range_push=_nothing, range_pop=_nothing)
    torch.Generator, torch.Tensor.record_stream = Generator, _record_stream
    torch._C._cuda_clearCublasWorkspaces = _nothing
    torch._C._is_cudnn_attention_decode_disabled = lambda: False  # torch 2.15 would ask the driver
    torch._C._accelerator_setAllocatorSettings = allocator.configure
