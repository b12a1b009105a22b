"""torch's Python functions and methods: those that ask where a tensor lies, move it, or name a device."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rehearsal import kernels
from rehearsal.placement import (
    CPU,
    HOST,
    device_at,
    place_named,
    place_of,
    plain_calls,
    storage_of,
    tensors_in,
    thread,
)

_HANDLERS = {}
_UNAFFECTED = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "requires_grad", "grad", "is_meta")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.is_contiguous, Tensor.__len__, Tensor.__hash__),
    *(torch._C._nn._parse_to, torch._C._set_grad_enabled),
}


class Calls(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in _UNAFFECTED:
            return func(*args, **kwargs)
        if (handler := _HANDLERS.get(func)) is not None:
            return handler(*args, **kwargs)
        return _call(func, args, kwargs)


def _call(func, args, kwargs):
    """Runs the function on the CPU, and tells `operators` where the tensors that it makes belong."""
    requested, pin, generator = None, False, None
    if kwargs:
        kwargs = dict(kwargs)
        if kwargs.get("device") is not None and (requested := place_named(kwargs["device"])) is not None:
            kwargs["device"] = CPU
        pin, generator = kwargs.pop("pin_memory", False), kwargs.get("generator")
    outer = thread.requested, thread.arguments
    thread.requested, thread.arguments = requested, (args, kwargs)
    try:
        result = func(*args, **kwargs)
    finally:
        thread.requested, thread.arguments = outer
    if generator is not None:
        _check_generator(generator, tensors_in([result])[0])
    return _pinned(result) if pin else result


def _where(tensor):
    with plain_calls():
        return place_of(tensor)


def _check_generator(generator, drawn):
    wanted, found = device_at(_where(drawn)).type, generator.device.type
    if wanted != found:
        raise RuntimeError(f"Expected a '{wanted}' device type for generator but found '{found}'")


def _pinned(tensor):
    if _where(tensor) != HOST:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    with plain_calls():
        storage_of(tensor).pinned = True
    return tensor


def handles(*functions):
    def register(handler):
        _HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


@handles(torch.device)
def _named_device(*args, **kwargs):
    """A number alone names a GPU."""
    return torch.device("cuda", *args) if args and isinstance(args[0], int) else torch.device(*args, **kwargs)


@handles(Tensor.device.__get__)
def _device(tensor):
    return tensor.device if (place := _where(tensor)) == HOST else device_at(place)


@handles(Tensor.is_cuda.__get__)
def _is_cuda(tensor):
    return _where(tensor) != HOST


@handles(Tensor.is_cpu.__get__)
def _is_cpu(tensor):
    return tensor.is_cpu and _where(tensor) == HOST


@handles(Tensor.get_device)
def _get_device(tensor):
    return _where(tensor)


@handles(Tensor.grad.__set__)
def _set_grad(tensor, grad):
    if grad is not None and _where(grad) != _where(tensor):
        raise RuntimeError(f"attempting to assign a gradient on {_device(grad)} to a tensor on {_device(tensor)}")
    tensor.grad = grad


@handles(Tensor.type)
def _type(tensor, dtype=None, *args, **kwargs):
    if dtype is not None:
        return _call(Tensor.type, (tensor, dtype, *args), kwargs)
    return tensor.type().replace("torch.", "torch.cuda.", 1) if _is_cuda(tensor) else tensor.type()


def _on_the_host_only(method):
    def handler(tensor, *args, **kwargs):
        if _is_cuda(tensor) and not kwargs.get("force"):
            raise TypeError(f"can't convert {_device(tensor)} device type tensor to numpy. Use Tensor.cpu() first.")
        return method(_cpu(tensor), *args, **kwargs)

    return handler


_HANDLERS.update({method: _on_the_host_only(method) for method in (Tensor.numpy, Tensor.__array__)})


@handles(Tensor.pin_memory)
def _pin_memory(tensor):
    return tensor if _is_pinned(tensor) else _pinned(tensor.clone())


@handles(Tensor.is_pinned)
def _is_pinned(tensor):
    with plain_calls():
        return getattr(storage_of(tensor), "pinned", False)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, place, dtype):
        ctx.origin = _where(tensor), tensor.dtype
        with plain_calls():
            return _call(Tensor.to, (tensor,), {"device": device_at(place), "dtype": dtype, "copy": True})

    @staticmethod
    def backward(ctx, grad):
        return _Move.apply(grad, *ctx.origin), None, None


def _moved(tensor, place, dtype=None, copy=False):
    if tensor.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if place == _where(tensor):
        return _call(Tensor.to, (tensor, dtype or tensor.dtype), {"copy": copy})
    return _Move.apply(tensor, place, dtype or tensor.dtype)


@handles(Tensor.cpu)
def _cpu(tensor, **_):
    return _moved(tensor, HOST)


@handles(Tensor.cuda)
def _cuda(tensor, device=None, non_blocking=False):
    return _moved(tensor, place_named("cuda" if device is None else device))


@handles(Tensor.to)
def _to(tensor, *args, **kwargs):
    device, dtype = kwargs.get("device"), kwargs.get("dtype")
    for argument in args:
        if isinstance(argument, Tensor):
            device, dtype = _device(argument), argument.dtype
        elif isinstance(argument, torch.dtype):
            dtype = argument
        elif argument is not None and not isinstance(argument, bool):
            device = argument
    if device is None or (place := place_named(device)) is None:
        return _call(Tensor.to, (tensor, *args), kwargs)
    return _moved(tensor, place, dtype, kwargs.get("copy", False))


@handles(Tensor.type_as)
def _type_as(tensor, other):
    return _to(tensor, other)


@handles(torch.as_tensor)
def _as_tensor(data, dtype=None, device=None):
    return _to(torch.as_tensor(data, dtype=dtype), device=device)


@handles(torch.nn.functional.rms_norm, torch.rms_norm)
def _rms_norm(input, normalized_shape, weight=None, eps=None):
    if _is_cuda(input) and weight is not None and weight.dtype == input.dtype and weight.ndim == 1 and eps is not None:
        return kernels.FusedRMSNorm.apply(input, weight, eps)
    return _call(torch.rms_norm, (input, normalized_shape, weight, eps), {})
