"""From an image's tokens to what the language model reads: the tower's features, and multimodal RoPE's positions."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from megarl.cluster.transfers import to_device
from megarl.data.images.processor import TOKEN_TYPES, ImageProcessor
from megarl.errors import RunError
from megarl.images import ImageKey, Tokens, has_images, image_keys, images_in
from megarl.models.vision import VisionTower

CACHE_BYTES = 1 << 30  # of features, on the host, in each process
_cache = OrderedDict[Hashable, Any]()


def cached_features(entry: Hashable, encode: Callable[[], Any], device: torch.device) -> Any:
    """Return a frozen vision tower's features on `device`. `encode` computes them if the cache lacks `entry`.

    They are a tensor, or a container of tensors.
    """
    if entry not in _cache:
        with torch.inference_mode(False), torch.no_grad():
            _cache[entry] = tree_map_only(Tensor, Tensor.cpu, encode())
        while len(_cache) > 1 and sum(tensor.nbytes for tensor in tensors_in(list(_cache.values()))) > CACHE_BYTES:
            _cache.popitem(last=False)
    _cache.move_to_end(entry)
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), _cache[entry])


def tensors_in(container: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(container) if isinstance(leaf, Tensor)]


class DistinctImages(NamedTuple):
    """The images among some tokens. Their features are thought of as one table, an image after another."""

    counts: dict[ImageKey, int]  # of each one's placeholders
    places: NDArray[np.int64]  # [tokens]: each one's row of that table, or -1 for text

    @classmethod
    def among(cls, tokens: Tokens) -> "DistinctImages":
        counts, firsts, places = dict[ImageKey, int](), dict[ImageKey, int](), np.full(len(tokens), -1)
        for key, rows in images_in(tokens):
            if key not in counts:
                firsts[key], counts[key] = sum(counts.values()), len(rows)
            places[rows] = firsts[key] + np.arange(len(rows))
        return cls(counts, places)


class ImageEncoder:
    """Runs a tower, on one image at a time, so that an image's features do not depend on its neighbours.

    With a `name` for the tower's present weights, features are cached under it. A frozen tower's are then computed once
    for the engine, the actor, the reference and the critic of a process.
    """

    def __init__(self, module: Any, tower: VisionTower, images: ImageProcessor, name: Hashable | None) -> None:
        self.module, self.tower, self.images, self.name = module, tower, images, name

    def features(self, key: ImageKey, count: int) -> Tensor:
        """Return [count, 1 + deepstack, hidden]: what replaces the embedding, and then what the first layers add."""
        if self.name is None:
            return self._encode(key, count)
        features: Tensor = cached_features((self.name, self.images, key), lambda: self._encode(key, count), self.device)
        return features

    @property
    def device(self) -> torch.device:
        device: torch.device = next(self.module.parameters()).device
        return device

    def _encode(self, key: ImageKey, count: int) -> Tensor:
        inputs = {name: x.to(self.device) for name, x in self.images.inputs([key]).items() if name not in TOKEN_TYPES}
        found = self.module.get_image_features(**inputs, return_dict=True)
        levels = [found.pooler_output, *(found.deepstack_features if self.tower.deepstack else ())]
        features = torch.stack([torch.cat(list(level)) for level in levels], 1)
        if len(features) != count:
            raise RunError(
                f"the vision tower gives {len(features)} features for the image {key.name}, which has {count} tokens; "
                "the model's image processor, with model.image_processor_args, does not fit it"
            )
        return features


def rope_positions(tokens: Tokens, images: ImageProcessor) -> NDArray[np.int64]:
    """Return one sequence's positions in time, height and width, [3, tokens], for Qwen's multimodal RoPE.

    A text token has the same in all three. An image lies at one time, and takes as many positions as its longer side.
    """
    advances, within = np.ones(len(tokens), np.int64), np.zeros((3, len(tokens)), np.int64)
    for key, rows in images_in(tokens):
        height, width = images.grid(key)
        advances[rows], advances[rows[-1]] = 0, max(height, width)
        within[1:, rows] = np.divmod(np.arange(len(rows)), width)
    within += advances.cumsum() - advances
    return within


@contextlib.contextmanager
def splicing(model: Any, encoder: ImageEncoder, tokens: Tokens, positions: NDArray[np.int64] | None) -> Iterator[None]:
    """Inside the block, transformers' language `model` reads the images among `tokens`, its one sequence of input.

    It must be given those tokens with any id in the place of the negative ones. `positions` are multimodal RoPE's.
    """
    counts, places = DistinctImages.among(tokens)
    device, axes = encoder.device, encoder.tower.rope_axes
    if counts:
        rows = to_device(np.flatnonzero(places >= 0), device)
        table = torch.cat([encoder.features(*image) for image in counts.items()])
        features = table.index_select(0, to_device(places[places >= 0], device))

    def embed(_: nn.Module, __: Any, embeddings: Tensor) -> Tensor:
        return embeddings.index_copy(1, rows, features[None, :, 0].to(embeddings.dtype))

    def add(level: int) -> Any:
        return lambda _, __, hidden: hidden.index_add(1, rows, features[None, :, level].to(hidden.dtype))

    def rotate(rotary: nn.Module, inputs: tuple[Tensor, ...], _: Any) -> tuple[Tensor, ...]:
        assert positions is not None
        by_axis = (rotary.forward(inputs[0], axis[None]) for axis in to_device(positions, device))
        chosen = to_device(np.array(axes * 2), device)
        return tuple(
            torch.where(chosen == 0, time, torch.where(chosen == 1, height, width))
            for time, height, width in zip(*by_axis, strict=True)
        )

    with contextlib.ExitStack() as hooks:
        if counts:
            hooks.enter_context(model.embed_tokens.register_forward_hook(embed))
            for level, layer in enumerate(model.layers[: encoder.tower.deepstack], 1):
                hooks.enter_context(layer.register_forward_hook(add(level)))
        if positions is not None:
            hooks.enter_context(model.rotary_emb.register_forward_hook(rotate))
        yield


@contextlib.contextmanager
def whole_model_inputs(model: Any, images: ImageProcessor, tokens: Tokens) -> Iterator[dict[str, Tensor]]:
    """Yield the arguments with which a `WholeModel`'s `whole` reads one sequence, inside the block.

    transformers counts every placeholder token as an image's, even one that the model has sampled. So it is shown
    another token there, and only the embedding gets the true one.
    """
    device, is_image = model.device, tokens < 0
    sampled = np.flatnonzero(tokens == images.placeholder)
    shown = np.where(is_image, images.placeholder, tokens).astype(np.int64)
    shown[sampled] = 0
    inputs = {"input_ids": to_device(shown[None], device)}
    vars(model.vision)["rope_deltas"] = None  # models with multimodal RoPE keep the previous sequence's
    if has_images(tokens):
        given = images.inputs(image_keys(tokens))
        inputs |= {name: x.to(device, model.dtype if x.is_floating_point() else x.dtype) for name, x in given.items()}
        inputs |= {name: to_device(is_image[None].astype(np.int64), device) for name in TOKEN_TYPES if name in given}

    def restore(_: nn.Module, given: tuple[Tensor]) -> Tensor:
        is_the_sequence = len(sampled) and given[0].shape == (1, len(tokens))
        return given[0].index_fill(1, to_device(sampled, device), images.placeholder) if is_the_sequence else given[0]

    with model.model.get_input_embeddings().register_forward_pre_hook(restore):
        yield inputs
