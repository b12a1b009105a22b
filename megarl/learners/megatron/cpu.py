"""Running unmodified megatron-core 0.16.1 and 0.21.0 on CPU tensors. Nothing here is used on a GPU.

Megatron names CUDA outright, so its modules are handed a `torch` in which that name means the CPU. Every other
library keeps the real one: redirecting tensor factories for all would corrupt transformers' model loading.
"""

import contextlib
import importlib
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, ClassVar

import torch
from torch.overrides import TorchFunctionMode

from megarl.operators.norms import in_short_sums

_CPU = torch.device("cpu")
_CUDA_EXTENSIONS = ("transformer_engine", "apex")
_FACTORIES = ("empty", "empty_like", "ones", "tensor", "zeros")
# Only modules that exist by the time of the redirection get it. These pull in all that megarl uses.
_ENTRY_MODULES = (
    "megatron.core.distributed",
    "megatron.core.models.gpt",
    "megatron.core.models.gpt.gpt_layer_specs",
    "megatron.core.optimizer",
    "megatron.core.pipeline_parallel",
)


def import_megatron() -> None:
    with _without_compiling(), _without_cuda_extensions():
        for name in _ENTRY_MODULES:
            importlib.import_module(name)
    redirected = _redirected_torch()
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("torch") is torch:
            vars(module)["torch"] = redirected
    _use_cpu_generator()
    _keep_split_sizes_on_the_host()
    _exchange_without_coalescing()
    _sum_gradient_norms_accurately()


class ConstructionMode(TorchFunctionMode):
    """Lets a model and optimizer be built on a CPU, although Megatron calls `.cuda()` and checks CUDA type names."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        result = func(*args, **(kwargs or {}))
        if func is torch.Tensor.type and isinstance(result, str):
            return result.replace("torch.", "torch.cuda.", 1)
        return result


class _Overlay(ModuleType):
    """A module with some of its names replaced."""

    def __init__(self, module: ModuleType, **replacements: Any) -> None:
        super().__init__(module.__name__)
        vars(self).update(replacements, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _Stream:
    """Stands in for a CUDA stream and its events. On a CPU, work is done when its call returns."""

    def _nothing(self, *_: Any, **__: Any) -> None:
        pass

    __init__ = wait_stream = wait_event = synchronize = _nothing

    def record_event(self) -> "_Stream":
        return self


@contextlib.contextmanager
def _without_cuda_extensions() -> Iterator[None]:
    """Hide Transformer Engine and Apex, whose CUDA-only code Megatron uses wherever it can import them."""
    hidden: dict[str, Any] = {name: None for name in _CUDA_EXTENSIONS if name not in sys.modules}
    sys.modules.update(hidden)
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


@contextlib.contextmanager
def _without_compiling() -> Iterator[None]:
    """Disable `torch.compile`, which Megatron applies on import, and which on a CPU would need a C++ toolchain."""

    def uncompiled(function: Any = None, **_: Any) -> Any:
        return uncompiled if function is None else function

    compile_ = torch.compile
    torch.compile = uncompiled  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.compile = compile_


def _redirected_torch() -> ModuleType:
    def on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def create(*args: Any, device: Any = None, **kwargs: Any) -> torch.Tensor:
            return factory(*args, device=_CPU if device == "cuda" else device, **kwargs)

        return create

    cuda = _Overlay(
        torch.cuda,
        current_device=lambda: _CPU,
        synchronize=lambda *_: None,
        Stream=_Stream,
        current_stream=_Stream,
        stream=contextlib.nullcontext,
        is_current_stream_capturing=lambda: False,
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=lambda *_: torch.get_rng_state(),
    )
    return _Overlay(torch, cuda=cuda, **{name: on_cpu(getattr(torch, name)) for name in _FACTORIES})


def _keep_split_sizes_on_the_host() -> None:
    """Make the token dispatcher's split sizes numpy arrays. It converts only GPU tensors, and torch takes no tensor."""

    def to_host(value: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
        return value.numpy() if as_numpy and isinstance(value, torch.Tensor) else value

    vars(importlib.import_module("megatron.core.transformer.moe.token_dispatcher"))["maybe_move_tensor_to_cpu"] = (
        to_host
    )


class _Exchanges:
    """Takes the place of torch's coalescing manager for weights and gradients, and starts each collective by itself.

    In torch 2.13, two coalesced all-gathers under way in one gloo group corrupt the heap.
    """

    _started: ClassVar[list[Any]] = []

    def __init__(self) -> None:
        self._works = _Exchanges._started = []

    def wait(self) -> None:
        while self._works:
            self._works.pop().wait()

    @classmethod
    def noting(cls, collective: Callable[..., Any]) -> Callable[..., None]:
        def start(*args: Any, group: Any, **options: Any) -> None:
            # A lone rank's share is its whole buffer. NCCL sees that, but gloo would copy it all twice.
            if group.size() > 1 and (work := collective(*args, group=group, **options)) is not None:
                cls._started.append(work)

        return start


def _exchange_without_coalescing() -> None:
    names = vars(importlib.import_module("megatron.core.distributed.param_and_grad_buffer"))
    names["_coalescing_manager"] = lambda *_, **__: contextlib.nullcontext(_Exchanges())
    for name in ("dist_all_gather_func", "dist_reduce_scatter_func"):
        names[name] = _Exchanges.noting(names[name])


def _sum_gradient_norms_accurately() -> None:
    names = vars(importlib.import_module("megatron.core.optimizer.clip_grads"))
    norm = names["l2_norm_impl"]
    names["l2_norm_impl"] = lambda size, flag, lists, *rest: norm(size, flag, list(map(in_short_sums, lists)), *rest)


def _use_cpu_generator() -> None:
    """Make Megatron save and restore the CPU's random generator where it would the GPU's."""
    module = importlib.import_module("megatron.core.tensor_parallel.random")
    vars(module).update(
        _get_cuda_rng_state=lambda *_, **__: torch.get_rng_state(),
        _set_cuda_rng_state=lambda state, *_, **__: torch.set_rng_state(state),
    )
    # It warns when the CPU generator moves while the device's is forked, and here they are the same one.
    logging.getLogger(module.__name__).addFilter(lambda record: "CPU RNG state changed" not in record.getMessage())
