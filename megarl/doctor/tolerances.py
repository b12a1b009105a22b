"""How far a trial may be from its reference, and why."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch import Tensor

# In fp32, two right computations differ only in the order of their sums. That gives errors near 1e-6.
FP32 = 1e-4
# In bfloat16 the error depends on the model, so it is measured: transformers runs in both types. The trial rounds in
# other places, and the engine and the trainer each have an error of that size. A wrong mask, scale or sum gives one
# that is comparable with the values themselves.
BF16_MARGIN = 4
# Adam is in fp32 in every run. An update of 1e-4 to a weight near 1 is rounded by up to 6e-4 of itself.
ADAM = 2e-3
# A tensor that should be nearly zero, as the gradient of a key's bias is, is held to this share of the others' size.
_SMALLEST_SCALE = 0.01


class Deviation(NamedTuple):
    subject: str
    error: float
    limit: float

    @property
    def passes(self) -> bool:
        return self.error <= self.limit  # which NaN does not

    def __str__(self) -> str:
        return f"{self.error:.1e} in {self.subject}, where the limit is {self.limit:.1e}"


def worst(deviations: Iterable[Deviation]) -> Deviation:
    return max(deviations, key=lambda found: (not found.passes, found.error / found.limit))


def relative_errors(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    """Return each tensor's distance from the expected one, divided by that one's norm.

    A layer's experts count as one tensor: in bfloat16 a token that is nearly tied goes to another expert, which can be
    most of one expert's gradient.
    """
    distances, norms, sizes = defaultdict[str, float](float), defaultdict[str, float](float), defaultdict[str, int](int)
    for name, tensor in expected.items():
        group = re.sub(r"\.experts\.\d+\.", ".experts.*.", name)
        distances[group] += float((found[name].double() - tensor).square().sum())
        norms[group] += float(tensor.double().square().sum())
        sizes[group] += tensor.numel()
    least = _SMALLEST_SCALE**2 * sum(norms.values()) / sum(sizes.values())
    scales = {group: max(norms[group], least * sizes[group]) for group in norms}
    # If nothing at all is expected, nothing is being compared, and that must not pass.
    return {group: math.sqrt(distances[group] / scale) if scale else math.inf for group, scale in scales.items()}


def bf16_limits(rounding: Mapping[str, float]) -> dict[str, float]:
    """Return each tensor's error limit, from transformers' own rounding errors in bfloat16.

    A small tensor's error can be small by chance, so the median is a floor.
    """
    median = sorted(rounding.values())[len(rounding) // 2]
    return {name: max(BF16_MARGIN * max(error, median), FP32) for name, error in rounding.items()}
