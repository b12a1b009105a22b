"""The routes by which torch can multiply fp32 matrices on a CPU, and which of them is fastest on this machine.

The fastest differs between processors, by up to three times. Routes also round differently, so they are timed only
once, and the choice is kept in the user's cache: a resumed run must take the same ones.
"""

import contextlib
import functools
import hashlib
import os
import platform
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from megarl.data.user_cache import cache_folder

# The weights of a small model's layer. For few rows there are more of them than a processor's cache holds.
_TRIAL_SHAPES = ((1024, 768), (768, 768), (3072, 768), (768, 1536))
_TRIAL_LAYERS_FOR_FEW_ROWS, _TRIAL_REPEATS = 6, 3
_CLEARLY_FASTER = 0.9  # a route wins only with less than this share of an earlier one's time, so noise seldom decides


def _blas(left: Tensor, right: Tensor) -> Tensor:
    return torch.mm(left, right, out=left.new_empty(len(left), right.shape[1]))  # `out` passes by any override of `mm`


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return product


class FewRowsRoute(NamedTuple):
    """A way to compute `rows @ weight.T` many times with one weight, as decoding does."""

    prepare: Callable[[Tensor], Tensor]  # the weight, once
    multiply: Callable[[Tensor, Tensor], Tensor]  # [..., width] with the prepared weight


def _weight_first(rows: Tensor, weight: Tensor) -> Tensor:
    return (weight @ rows.reshape(-1, rows.shape[-1]).T).T.contiguous().view(*rows.shape[:-1], -1)


def _packed(rows: Tensor, weight: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, weight, None, "none", [], "")
    return product


MANY_ROWS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"blas": _blas}
FEW_ROWS = {
    "blas": FewRowsRoute(lambda weight: weight, linear),
    "transposed": FewRowsRoute(lambda weight: weight, _weight_first),
}
if torch.backends.mkldnn.is_available():
    MANY_ROWS["onednn"] = _onednn
    FEW_ROWS["packed"] = FewRowsRoute(lambda weight: torch.ops.mkldnn._reorder_linear_weight(weight, 16), _packed)


@functools.cache
def few_rows_route() -> FewRowsRoute:
    def trial(route: FewRowsRoute) -> Callable[[], object]:
        weights = [(shape[1], route.prepare(torch.ones(shape))) for shape in _TRIAL_SHAPES * _TRIAL_LAYERS_FOR_FEW_ROWS]
        work = [(torch.ones(rows, width), weight) for rows in (8, 32) for width, weight in weights]
        return lambda: [route.multiply(*operands) for operands in work]

    return FEW_ROWS[_fastest("few-rows", {name: functools.partial(trial, route) for name, route in FEW_ROWS.items()})]


@functools.cache
def many_rows_route(left_transposed: bool, right_transposed: bool) -> Callable[[Tensor, Tensor], Tensor]:
    """Return the route for `left @ right`. A layer's three products differ in which operand is a transposed view."""

    def matrix(rows: int, columns: int, transposed: bool) -> Tensor:
        return torch.ones(columns, rows).T if transposed else torch.ones(rows, columns)

    def trial(route: Callable[[Tensor, Tensor], Tensor]) -> Callable[[], object]:
        work = [(matrix(512, k, left_transposed), matrix(k, n, right_transposed)) for n, k in _TRIAL_SHAPES]
        return lambda: [route(*operands) for operands in work]

    kind = f"many-rows-{left_transposed:d}{right_transposed:d}"
    return MANY_ROWS[_fastest(kind, {name: functools.partial(trial, route) for name, route in MANY_ROWS.items()})]


def _fastest(kind: str, trials: Mapping[str, Callable[[], Callable[[], object]]]) -> str:
    """Return the name of the fastest route: the one that is on record for this machine, or else time them all."""
    usual = next(iter(trials))
    try:
        # A link's target is written in one step, and by only one of the ranks that try at once.
        record = _records() / kind
        if not record.is_symlink():
            record.parent.mkdir(parents=True, exist_ok=True)
            seconds = dict(zip(trials, _best_times([prepare() for prepare in trials.values()]), strict=True))
            chosen = functools.reduce(lambda a, b: b if seconds[b] < _CLEARLY_FASTER * seconds[a] else a, seconds)
            with contextlib.suppress(FileExistsError):
                record.symlink_to(chosen)
        name = os.readlink(record)
    except OSError:  # without a cache, timing must not decide
        return usual
    return name if name in trials else usual


def _best_times(works: Sequence[Callable[[], object]]) -> list[float]:
    """Time the works in turn, so that a busy moment hits them all."""
    best = [float("inf")] * len(works)
    for _ in range(_TRIAL_REPEATS):
        for index, work in enumerate(works):
            started = time.perf_counter()
            work()
            best[index] = min(best[index], time.perf_counter() - started)
    return best


def _records() -> Path:
    """Return the folder of the choices for this kind of processor, torch and number of threads."""
    file = Path("/proc/cpuinfo")
    described = file.read_text().partition("\n\n")[0].splitlines() if file.exists() else []
    processor = [line for line in described if line.startswith(("model", "cpu family", "CPU part"))]
    machine = repr((platform.machine(), processor, torch.__version__, torch.get_num_threads()))
    return cache_folder("products") / hashlib.sha256(machine.encode()).hexdigest()[:16]
