"""Where a Hugging Face folder keeps each canonical tensor. An export has the form of the folder that it came from."""

import functools
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from megarl.models.architecture import HEAD, Architecture
from megarl.models.blocks.experts import STACKED_DOWN, STACKED_GATE_UP
from megarl.models.families import FAMILIES
from megarl.models.layout import Shape

_BODY = "model."
# What multimodal models put in the place of that, and before the head.
_OTHER_BODIES = ("model.language_model.", "language_model.model.", "model.text_model.")
_OTHER_HEAD = f"language_model.{HEAD}"


class Place(NamedTuple):
    """Where one canonical tensor lies: in some rows of a stored tensor or, if that has three axes, of one matrix."""

    stored: str
    matrix: int | None = None  # along the first axis of stacked experts
    first_row: int = 0
    transposed: bool = False  # the rows are stored as columns


class StoredTensors(NamedTuple):
    """The tensors that a folder's files have for a native model."""

    shapes: dict[str, Shape]  # by stored name
    places: dict[str, Place]  # by canonical name


@dataclass(frozen=True)
class StoredForm:
    """How a folder names the language model's tensors, and how it arranges the experts. The default is canonical."""

    body: str = _BODY  # what the names begin with, except the head's
    head: str = HEAD
    # `stacked` is as transformers holds them in memory. `transposed` is that with the last two axes swapped.
    experts: Literal["separate", "stacked", "transposed"] = "separate"

    def stored_name(self, name: str) -> str:
        """Return what the files call a tensor of the language model."""
        if name == HEAD:
            return self.head
        return self.body + name.removeprefix(_BODY) if name.startswith(_BODY) else name

    def text_name(self, stored: str) -> str:
        """Undo `stored_name`."""
        if stored == self.head:
            return HEAD
        return _BODY + stored.removeprefix(self.body) if stored.startswith(self.body) else stored

    def in_memory(self) -> "StoredForm":
        """Return the names that transformers' class for the whole model has in memory, which PEFT's adapters use."""
        return StoredForm(self.body if self.body == "model.text_model." else "model.language_model.")

    def tensors(self, model: Architecture) -> StoredTensors:
        """Return a native model's tensors in this form."""
        return _stored_tensors(self, model)

    def groups(self, model: Architecture) -> list[list[str]]:
        """Return the canonical tensors in groups, each of which must be complete before it can be put in this form."""
        groups: dict[str, list[str]] = {}
        places = None if model.converted_by_transformers else self.tensors(model).places
        for name in model.tensors():
            # transformers may fuse or split any of the tensors of a generic model's layer.
            groups.setdefault(places[name].stored if places else _layer_of(name), []).append(name)
        return list(groups.values())


def usual_form(model: Architecture) -> StoredForm:
    """Return the form of a text-only folder of the model's family, which is also what an engine's loader takes."""
    return StoredForm(
        experts="stacked" if model.layers_are_exact and FAMILIES[model.family].stacks_experts else "separate"
    )


def names_form(names: Collection[str]) -> StoredForm:
    """Return the form with the prefixes that these tensors have."""
    body = next((body for body in _OTHER_BODIES if any(name.startswith(body) for name in names)), _BODY)
    return StoredForm(body, _OTHER_HEAD if _OTHER_HEAD in names else HEAD)


def found_form(model: Architecture, shapes: Mapping[str, Shape]) -> StoredForm:
    """Return the form of a folder whose language model has tensors of these names and shapes."""
    form = replace(names_form(shapes), experts=usual_form(model).experts)
    if not model.expert_layers or not any(name.endswith((STACKED_GATE_UP, STACKED_DOWN)) for name in shapes):
        return form
    stacked = replace(form, experts="stacked")
    stacks = {place.stored for place in stacked.tensors(model).places.values() if place.matrix is not None}
    if not stacks & shapes.keys():
        return form
    for candidate in (stacked, replace(form, experts="transposed")):
        if all(shapes.get(name) == candidate.tensors(model).shapes[name] for name in stacks):
            return candidate
    return stacked


@functools.lru_cache(4)
def _stored_tensors(form: StoredForm, model: Architecture) -> StoredTensors:
    if form.experts == "separate":
        shapes = {form.stored_name(name): shape for name, shape in model.full_shapes().items()}
        return StoredTensors(shapes, {name: Place(form.stored_name(name)) for name in model.tensors()})
    layout, in_memory = model.transformers_parameters()
    shapes, places = {}, {}
    for piece in layout.pieces:
        name, shape, row = form.stored_name(piece.parameter), in_memory[piece.parameter], piece.origin[0]
        if len(shape) == 3 and piece.parameter != piece.tensor:
            transposed = form.experts == "transposed"
            places[piece.tensor] = Place(name, *divmod(row, shape[1]), transposed)
            shapes[name] = (shape[0], shape[2], shape[1]) if transposed else shape
        else:
            places[piece.tensor], shapes[name] = Place(name, None, row), shape
    assert sum(map(math.prod, shapes.values())) == model.parameter_count()
    return StoredTensors(shapes, places)


def _layer_of(name: str) -> str:
    layer = re.match(r".*?\.\d+\.", name)
    return layer[0] if layer else name
