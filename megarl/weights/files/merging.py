"""Merging a PEFT adapter into its base's tensors as they are read. No merged copy of the model is ever stored."""

from collections.abc import Callable

from safetensors import safe_open
from torch import Tensor

from megarl.models.layout import Box, Shape, slices
from megarl.weights.files.headers import StoredTensor
from megarl.weights.files.peft_adapter import Change
from megarl.weights.sync.buckets import as_matrix

Read = Callable[[str, Box], Tensor]  # a part of a canonical tensor


def merged_part(change: Change, shape: Shape, box: Box, read_base: Read) -> Tensor:
    """Return one box of a tensor with the adapter merged in, summed in fp32. `shape` is the whole tensor's."""
    if change.magnitude is None:
        return _summed(change, box, read_base)
    # DoRA divides by the length of each output's weights, and so needs all inputs of the box's outputs.
    inputs = 0 if change.transposed else 1
    wide = tuple((0, shape[axis]) if axis == inputs else span for axis, span in enumerate(box))
    direction = _summed(change, wide, read_base)
    factors = _read(change.magnitude, (box[1 - inputs],)).float() / direction.norm(dim=inputs)
    scaled: Tensor = direction * factors.unsqueeze(inputs)
    return scaled[slices(box, wide)]


def _summed(change: Change, box: Box, read_base: Read) -> Tensor:
    part = _read(change.whole, box) if change.whole else read_base(change.source, box)
    if change.shift:
        return part.float() + change.scale * _read(change.shift, box).float()
    if change.down is None or change.up is None:
        return part
    outputs, inputs = box[::-1] if change.transposed else box
    ranks = (0, change.down.shape[0])
    product = _read(change.up, (outputs, ranks)).float() @ _read(change.down, (ranks, inputs)).float()
    return (product.T if change.transposed else product).mul_(change.scale).add_(part)


def _read(tensor: StoredTensor, box: Box) -> Tensor:
    with safe_open(tensor.file, framework="pt") as stored:
        if len(tensor.shape) != len(box):  # layouts join all axes but the last
            return as_matrix(stored.get_tensor(tensor.name))[slices(box)]
        part: Tensor = stored.get_slice(tensor.name)[slices(box)]
        return part
