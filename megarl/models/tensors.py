"""A tensor that was listed from one of transformers' own classes, and not described by a block."""

import math
from typing import Literal, NamedTuple

from megarl.models.layout import Shape


class GenericTensor(NamedTuple):
    """A parameter or stored buffer of a generic model or a vision tower, as transformers holds it in memory."""

    name: str
    shape: Shape
    # `transposed` is a linear layer stored as [in, out]. `buffer` is a constant in the weights' type, and the last
    # three are constants that keep the type that they name.
    kind: Literal["linear", "transposed", "other", "head", "buffer", "float32", "int32", "int64"] = "other"

    @property
    def keeps_its_type(self) -> bool:
        return self.kind in ("float32", "int32", "int64")

    @property
    def is_constant(self) -> bool:
        return self.kind == "buffer" or self.keeps_its_type

    @property
    def matrix(self) -> Shape:
        """The tensor's shape in layouts, which join all axes but the last."""
        return (math.prod(self.shape[:-1]), self.shape[-1]) if len(self.shape) > 1 else self.shape or (1,)
