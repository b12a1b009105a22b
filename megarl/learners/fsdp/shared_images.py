"""Encoding a group's images once for all of its answers, in a model that takes one sequence at a time."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from megarl.images import ImageKey, Tokens, image_keys
from megarl.operators.vision import cached_features, tensors_in

ImageKeys = tuple[ImageKey, ...]  # of all images in one sequence
_INSIDE_THE_TOWER = ("hidden_states", "attentions")


class SharedImages:
    """Runs the vision tower once for the sequences that have the same images, such as the answers to one prompt.

    It replaces `get_image_features` of transformers' model. A frozen tower's features are cached under its `name`.
    A trained tower has no name. Its features are computed without a graph, and collect the gradients of all such
    sequences but the last. That one runs the tower again, and takes their sum through it in its own backward pass, as
    FSDP2 requires.
    """

    def __init__(self, module: Any, name: Hashable | None, device: torch.device) -> None:
        self._module, self._name, self._device = module, name, device
        self._uses_left = Counter[ImageKeys]()
        self._kept: dict[ImageKeys, tuple[Any, list[torch.dtype]]] = {}

    def expect(self, sequences: Iterable[Tokens]) -> None:
        """Say which sequences come next. Each must run, with its backward pass, before the weights change."""
        self._uses_left, self._kept = Counter(map(image_keys, sequences)), {}

    @contextlib.contextmanager
    def reading(self, tokens: Tokens) -> Iterator[None]:
        """Inside the block, the model gets shared features for the images among `tokens`."""
        if hasattr(self._module, "get_image_features"):  # a few models call their tower directly
            vars(self._module)["get_image_features"] = functools.partial(self._features, image_keys(tokens))
        try:
            yield
        finally:
            vars(self._module).pop("get_image_features", None)

    def _features(self, keys: ImageKeys, *arguments: Any, **options: Any) -> Any:
        def encode() -> Any:
            return _read_by_the_model(type(self._module).get_image_features(self._module, *arguments, **options))

        if self._name is not None:
            return cached_features((self._name, keys), encode, self._device)
        self._uses_left[keys] -= 1
        if self._uses_left[keys] > 0:
            return self._stand_ins(keys, encode)
        if keys not in self._kept:
            return encode()
        features = encode() if torch.is_grad_enabled() else self._stand_ins(keys, encode)
        collectors, _ = self._kept.pop(keys)
        for feature, collector in zip(tensors_in(features), tensors_in(collectors), strict=True):
            if feature.requires_grad and collector.grad is not None:
                feature.register_hook(functools.partial(_add, collector.grad))
        return features

    def _stand_ins(self, keys: ImageKeys, encode: Callable[[], Any]) -> Any:
        """Return the images' features, detached from the tower.

        Their gradients accumulate in fp32, until the last sequence with these images takes the sum through the tower.
        """
        if keys not in self._kept:
            with torch.no_grad():
                features = encode()
            self._kept[keys] = tree_map_only(Tensor, _collector, features), [x.dtype for x in tensors_in(features)]
        collectors, dtypes = self._kept[keys]
        dtype = iter(dtypes)
        return tree_map_only(Tensor, lambda collector: collector.to(next(dtype), copy=True), collectors)


def _read_by_the_model(output: Any) -> Any:
    """Return a tower's output without its layers' states, which are much larger than the features."""
    if not isinstance(output, dict):
        return output
    unread = (*_INSIDE_THE_TOWER, "last_hidden_state") if "pooler_output" in output else _INSIDE_THE_TOWER
    return type(output)(**{name: value for name, value in output.items() if name not in unread})


def _collector(feature: Tensor) -> Tensor:
    return feature.detach().float().requires_grad_() if feature.is_floating_point() else feature


def _add(collected: Tensor, gradient: Tensor) -> Tensor:
    return (collected + gradient).to(gradient.dtype)
