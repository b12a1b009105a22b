"""Multimodal RoPE's positions for a pack."""

import numpy as np
from numpy.typing import NDArray

from megarl.data.images.processor import ImageProcessor
from megarl.data.packing import Pack
from megarl.images import has_images
from megarl.models.vision import VisionTower
from megarl.operators.vision import rope_positions


def pack_positions(packed: Pack, tower: VisionTower | None, images: ImageProcessor | None) -> NDArray[np.int64] | None:
    """Return each row's positions in time, height and width, [3, rows], or None if they are the plain ones."""
    if not (tower and images and tower.rope_axes and has_images(packed.tokens)):
        return None
    paths = np.split(packed.tokens[packed.key_rows], np.cumsum(packed.key_lengths))
    of_paths = (
        rope_positions(path, images)[:, -rows:] for path, rows in zip(paths, packed.query_lengths, strict=False)
    )
    return np.concatenate(list(of_paths), 1)
