"""Putting each thread under the rehearsal. torch's modes are per thread, and are off inside what they intercept."""

import atexit
import contextlib
import functools
import threading

import torch

from rehearsal.calls import Calls
from rehearsal.operators import Operators
from rehearsal.placement import place_of, plain_calls, tensors_in, thread

_joined = threading.local()


def join():
    if not getattr(_joined, "yes", False):
        _joined.yes = True
        torch._C._push_on_torch_function_stack(Calls())
        torch._C._push_on_torch_dispatch_stack(Operators())


def _leave():
    """A mode that is still on when its thread ends is freed without the interpreter's lock."""
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    while torch._C._len_torch_dispatch_stack():
        torch._C._pop_torch_dispatch_stack(None)


@contextlib.contextmanager
def _back_in_the_program():
    """For the program's own code, when torch calls it from inside an intercepted function."""
    outer = thread.requested, thread.arguments
    thread.requested = thread.arguments = None
    try:
        with contextlib.nullcontext() if torch._C._len_torch_function_stack() else Calls():
            yield
    finally:
        thread.requested, thread.arguments = outer


def install():
    bootstrap, run_backward = threading.Thread._bootstrap_inner, torch.autograd._engine_run_backward
    hooks = torch.autograd.graph.saved_tensors_hooks
    set_hooks = hooks.__init__

    def rehearsed_thread(self):
        join()
        try:
            bootstrap(self)
        finally:
            _leave()

    def rehearsed_backward(outputs, *args, **kwargs):
        outer = thread.backward_place
        with plain_calls():
            thread.backward_place = max(map(place_of, tensors_in(outputs)), default=None)
        try:
            with _back_in_the_program():
                return run_backward(outputs, *args, **kwargs)
        finally:
            thread.backward_place = outer

    @functools.wraps(set_hooks)
    def rehearsed_hooks(self, pack_hook, unpack_hook):
        set_hooks(self, _back_in_the_program()(pack_hook), _back_in_the_program()(unpack_hook))

    threading.Thread._bootstrap_inner = rehearsed_thread
    torch.autograd._engine_run_backward = rehearsed_backward
    hooks.__init__ = rehearsed_hooks
    join()
    atexit.register(_leave)
