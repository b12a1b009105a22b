"""torch's operators, in forward and backward passes alike: what they may mix, and where their results lie."""

import functools

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from rehearsal import kernels, nccl
from rehearsal.placement import HOST, device_at, label, place_of, plain_calls, storage_of, tensors_in, thread

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_COPIES = {aten.copy_, aten._foreach_copy_, aten.is_same_size, aten.resize_as_, aten._has_compatible_shallow_copy_type}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_, aten._unsafe_index}
_TAKING_SCALARS = {aten.fill, aten.fill_, aten.masked_fill, aten.masked_fill_, aten.index_fill, aten.index_fill_}
_TAKING_SCALARS |= {aten.where, aten.floor_divide, aten.floor_divide_, aten.rsub}
_SHAPE_ONLY = {aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.set_, aten.resize_}
_SHAPE_ONLY |= {aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty_strided}


class Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # DTensor is only working out shapes
            return func(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl for kind in types):
            return NotImplemented  # a subclass such as DTensor first turns this into operators on plain tensors
        with plain_calls():
            if _is_composite(func):  # under inference mode these arrive whole
                torch._C._push_on_torch_dispatch_stack(self)
                try:
                    return func._op_dk(_COMPOSITE, *args, **kwargs)
                finally:
                    torch._C._pop_torch_dispatch_stack(None)
            return _run(func, args, kwargs)


@functools.cache
def _is_composite(func):
    name = func.name()
    return (
        torch._C._dispatch_has_kernel(name)
        and torch._C._dispatch_has_kernel_for_dispatch_key(name, _COMPOSITE)
        and not torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")
    )


def _run(func, args, kwargs):
    if func.is_view and func is not aten.lift_fresh.default:
        return func(*args, **kwargs)
    inputs = tensors_in(args) + tensors_in(kwargs.values())
    storages = [storage_of(tensor) for tensor in inputs]
    allocations = [storage.__dict__.get("allocation") for storage in storages]
    for tensor, allocation in zip(inputs, allocations, strict=True):
        if allocation is not None and not allocation.size and tensor.numel() and func.overloadpacket not in _SHAPE_ONLY:
            raise RuntimeError(f"CUDA error: an illegal memory access was encountered: {func} got a freed tensor")
    if func.namespace == "c10d":
        result = nccl.run(func, args, kwargs, inputs)
        place = place_of(inputs[0]) if inputs else HOST
    elif func is aten.lift_fresh.default:  # a tensor just made from Python's data
        result, storages = func(*args), []
        place = _place_of_new_tensors() if thread.arguments else HOST
    else:
        places = [HOST if allocation is None else allocation.place for allocation in allocations]
        place = _common_place(func, args, inputs, places) if inputs else _place_of_new_tensors()
        result = (func if place == HOST else kernels.OPERATORS.get(func, func))(*args, **kwargs)
    _label_results(result, storages, place if thread.requested is None else thread.requested)
    return result


def _place_of_new_tensors():
    """An operator that takes no tensor is told "cpu" for any place, so the Python call that led to it decides."""
    if thread.requested is not None:
        return thread.requested
    if thread.arguments is not None:
        args, kwargs = thread.arguments
        return max(map(place_of, tensors_in(args) + tensors_in(kwargs.values())), default=HOST)
    if torch._C._current_graph_task_id() < 0:
        return HOST
    return thread.current_device if thread.backward_place is None else thread.backward_place


def _common_place(func, args, inputs, places):
    """The device that the operator runs on. Raises if CUDA would refuse this mixture of places."""
    packet, place = func.overloadpacket, max(places)
    if packet is aten.set_ and len(args) > 1 and isinstance(args[1], torch.UntypedStorage):
        allocation = args[1].__dict__.get("allocation")
        if place != (HOST if allocation is None else allocation.place):
            raise RuntimeError(f"Attempted to set the storage of a tensor on {device_at(place)} to one elsewhere")
    if min(places) == place:
        return place
    if packet in _COPIES:
        return places[0]
    if packet in _INDEXING:
        indices = tensors_in(args[1])
        if any(place_of(index) not in (HOST, places[0]) for index in indices):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
        inputs = [args[0], *(values for values in tensors_in(args[2:]) if values.ndim)]
        place, places = places[0], [place_of(tensor) for tensor in inputs]
    written = inputs[0] if func._schema.arguments[0].is_write else None
    for tensor, other in zip(inputs, places, strict=True):
        host_scalar = other == HOST and tensor.ndim == 0 and tensor is not written and _takes_host_scalars(func)
        if other != place and not host_scalar and not tensor.is_meta:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{device_at(place)} and {device_at(other)}! (in {func})"
            )
    return place


@functools.cache
def _takes_host_scalars(func):
    name = func.overloadpacket.__name__
    out_of_place = getattr(aten, name.removesuffix("_"), func.overloadpacket)  # not every variant carries the tag
    pointwise = any(torch.Tag.pointwise in getattr(out_of_place, kind).tags for kind in out_of_place.overloads())
    return pointwise or func.overloadpacket in _TAKING_SCALARS or name.startswith("_foreach_")


def _label_results(result, input_storages, place):
    for tensor in (result,) if isinstance(result, Tensor) else tensors_in([result]):
        storage = storage_of(tensor)
        if (allocation := storage.__dict__.get("allocation")) is not None:
            if allocation.size != storage.nbytes():  # it was resized, as `out=` tensors are
                label(storage, allocation.place)
        elif place != HOST and not tensor.is_meta and not any(storage is given for given in input_storages):
            label(storage, place)
