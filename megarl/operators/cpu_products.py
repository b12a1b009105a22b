"""Large fp32 matrix products on a CPU, by the fastest of the routes in `cpu_routes.py`."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from megarl.operators.cpu_routes import FEW_ROWS, MANY_ROWS, FewRowsRoute, few_rows_route, many_rows_route

_LARGE_ELEMENTS = 1 << 16  # of a weight. With fewer, a product's time is that of the call
_FEW_ROWS = 64


def is_worth_routing(weight: Tensor) -> bool:
    return weight.device.type == "cpu" and weight.dtype == torch.float32 and weight.numel() >= _LARGE_ELEMENTS


def product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` for two matrices. It records no gradient."""
    return _route(left, right)(left, right)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to `total`. BLAS does that with no further pass over memory."""
    if (route := _route(left, right)) is MANY_ROWS["blas"]:
        total.addmm_(left, right)
    else:
        total.add_(route(left, right))


@contextlib.contextmanager
def fastest_products(hidden: int) -> Iterator[None]:
    """Inside the block, `torch.mm` on a CPU is `product`, if that is faster for a model of this width.

    That reaches the forward and backward passes of Megatron's and transformers' layers, with neither changed.
    """
    layouts = (False, True), (False, False), (True, False)  # of a layer's output, input gradient and weight gradient
    if hidden**2 < _LARGE_ELEMENTS or all(many_rows_route(*pair) is MANY_ROWS["blas"] for pair in layouts):
        yield
        return
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is replaced
            library.impl("mm", product, "CPU")
        yield


class DecodingWeights:
    """Linear layers that read the same input, and whose weights stay the same for many products.

    The first product with few rows copies the weights into the route's own layout. Call `forget` when they change.
    """

    def __init__(self, weights: Sequence[Tensor], biases: Sequence[Tensor] = ()) -> None:
        """Take each layer's weight, and a bias for all of them or for none."""
        self._weights, self._biases = list(weights), list(biases)
        self._prepared: tuple[FewRowsRoute, Tensor] | None = None

    def forget(self) -> None:
        self._prepared = None

    def apply(self, hidden: Tensor) -> Tensor:
        """Return the layers' outputs, joined along the last dimension."""
        if 0 < hidden.numel() <= _FEW_ROWS * hidden.shape[-1]:
            route, weight = self._prepared or self._prepare()
            output = route.multiply(hidden, weight)
        else:
            rows = hidden.reshape(-1, hidden.shape[-1])
            output = _joined([product(rows, weight.T) for weight in self._weights], 1).unflatten(0, hidden.shape[:-1])
        return output.add_(_joined(self._biases, 0)) if self._biases else output

    def _prepare(self) -> tuple[FewRowsRoute, Tensor]:
        weight = _joined(self._weights, 0)
        route = few_rows_route() if is_worth_routing(weight) else FEW_ROWS["blas"]
        self._prepared = route, route.prepare(weight)
        return self._prepared


def _joined(tensors: list[Tensor], dimension: int) -> Tensor:
    return torch.cat(tensors, dimension) if len(tensors) > 1 else tensors[0]


def _route(left: Tensor, right: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    layouts = _is_transposed(left), _is_transposed(right)
    if min(len(left), *right.shape) <= _FEW_ROWS or None in layouts or not is_worth_routing(right):
        return MANY_ROWS["blas"]
    return many_rows_route(*layouts)


def _is_transposed(matrix: Tensor) -> bool | None:
    """Return whether a matrix is the transposed view of a contiguous one, or None if neither it nor that is."""
    return False if matrix.is_contiguous() else True if matrix.T.is_contiguous() else None
