"""Splitting large gradients on a CPU, so that the norm by which they are clipped is accurate."""

from collections.abc import Iterable

from torch import Tensor

_ELEMENTS = 1 << 16


def in_short_sums(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return views that have the same total norm as `tensors`, and whose own norms torch computes accurately.

    On a CPU, torch keeps running sums of the squares in fp32, and small ones are rounded away once a sum is large. The
    norm of 28 million elements can be 0.3% too low. A GPU sums in a tree, so its tensors are left whole.
    """
    return [part for tensor in tensors for part in (tensor.flatten().split(_ELEMENTS) if tensor.is_cpu else [tensor])]
