"""NCCL's rules. gloo carries the bytes, and a collective is done when its call returns."""

import inspect
import threading
import weakref

import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rehearsal.placement import HOST, place_of, thread, visible_gpus

_POINT_TO_POINT = ("send", "recv_")
_TYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2}
_TYPES |= {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64}
_groups = weakref.WeakKeyDictionary()
_batch = threading.local()


class _Group:
    """The communicators of one NCCL group. Each is made when it is first needed, by all of its ranks together."""

    def __init__(self, store, rank, size):
        self._store, self._rank, self._size = store, rank, size
        self.communicators = set()

    def connect(self, device, peer=None):
        ranks = tuple(range(self._size) if peer is None else sorted({self._rank, peer}))
        name = "all" if peer is None else f"{ranks[0]}:{ranks[-1]}"
        if (name, ranks) in self.communicators:
            return
        self._store.set(f"rehearsal/{name}/{self._rank}", visible_gpus()[device])
        gpus = [self._store.get(f"rehearsal/{name}/{rank}") for rank in ranks]  # waits for them, as NCCL does
        if len(set(gpus)) < len(gpus):
            raise dist.DistBackendError(f"NCCL error: Duplicate GPU detected: ranks {ranks} are on the GPUs {gpus}")
        self.communicators.add((name, ranks))


def communicators():
    """How many this process holds that reach another rank."""
    return sum(len(ranks) > 1 for group in _groups.values() for _, ranks in group.communicators)


def run(func, args, kwargs, tensors):
    """Runs one of c10d's operators."""
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False))
    group, name = _groups.get(dist.ProcessGroup.unbox(given["process_group"])), func.overloadpacket.__name__
    if group is None:
        return func(*args, **kwargs)
    if name == "barrier":
        group.connect(thread.current_device)
    else:
        _check(name, tensors)
        alone = name in _POINT_TO_POINT and not getattr(_batch, "open", False)  # a batch uses the whole group's
        group.connect(place_of(tensors[0]), given.get("dst", given.get("src")) if alone else None)
    result = func(*args, **kwargs)
    if name in _POINT_TO_POINT:
        return result
    *outputs, work = result if isinstance(result, tuple) else (result,)
    dist.Work.unbox(work).wait()  # two coalesced all-gathers under way in one gloo group would corrupt the heap
    done = torch.futures.Future()
    done.set_result(tensors)
    work = torch._C._distributed_c10d._create_work_from_future(done).boxed()
    return (*outputs, work) if outputs else work


def _check(name, tensors):
    for tensor in tensors:
        if place_of(tensor) == HOST:
            raise RuntimeError(f"No backend type associated with device type cpu: NCCL's {name} got a host tensor")
        if tensor.dtype not in _TYPES:
            raise TypeError(f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}")
    for tensor in tensors[-1:] if name == "allgather_" else tensors:  # that one copies into its outputs
        if not torch.ops.aten.is_non_overlapping_and_dense(tensor):
            raise ValueError(f"Tensors must be non-overlapping and dense: NCCL's {name} got strides {tensor.stride()}")


class _BatchWork:
    """NCCL gives one handle for a whole batch of sends and receives."""

    def __init__(self, works):
        self._works = works

    def wait(self, timeout=None):
        while self._works:
            self._works.pop().wait()
        return True


def _all_reduce_in_one_process(tensors):
    """`torch.cuda.nccl.all_reduce`, which takes one tensor for each device."""
    if len({tensor.get_device() for tensor in tensors} - {HOST}) < len(tensors):
        raise RuntimeError("inputs must be on unique CUDA devices")
    total = sum(tensor.cpu() for tensor in tensors)
    for tensor in tensors:
        tensor.copy_(total)


def install():
    create, batch, object_device = c10d._new_process_group_helper, dist.batch_isend_irecv, c10d._get_object_coll_device
    signature = inspect.signature(create)

    def create_group(*args, **kwargs):
        call = signature.bind(*args, **kwargs)
        if "nccl" not in str(backend := call.arguments["backend"]):
            return create(*args, **kwargs)
        if not visible_gpus():
            raise ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!")
        call.arguments.update(backend=dist.Backend.GLOO, backend_options=None, device_id=None)
        group, store = create(*call.args, **call.kwargs)
        if isinstance(group, dist.ProcessGroup):
            c10d._world.pg_map[group] = backend, store
            _groups[group] = _Group(store, group.rank(), group.size())
        return group, store

    def batch_isend_irecv(operations):
        _batch.open = True
        try:
            works = batch(operations)
        finally:
            _batch.open = False
        return [_BatchWork(works)] if (operations[0].group or dist.group.WORLD) in _groups else works

    c10d._new_process_group_helper = create_group
    c10d._get_object_coll_device = lambda group=None: (
        "cuda" if (group or dist.group.WORLD) in _groups else object_device(group)
    )
    dist.batch_isend_irecv = c10d.batch_isend_irecv = batch_isend_irecv
    dist.is_nccl_available = c10d.is_nccl_available = lambda: True
    torch.cuda.nccl.all_reduce, torch.cuda.nccl.version = _all_reduce_in_one_process, lambda: (2, 28, 9)
