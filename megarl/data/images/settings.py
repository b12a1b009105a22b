"""What a recipe says about images: whether the run takes any, and where they are stored."""

import contextlib
import itertools
import json
import os
from pathlib import Path

from megarl.config.schema import Recipe
from megarl.data.files.columns import Columns
from megarl.data.files.readers import read_records
from megarl.data.files.sources import find_files
from megarl.data.images.processor import ImageProcessor
from megarl.data.images.reader import ImageReader
from megarl.data.images.records import mentions_images
from megarl.data.images.store import ImageStore
from megarl.data.user_cache import cache_folder
from megarl.errors import InputError
from megarl.models.language_model import has_vision_tower
from megarl.weights.files.folder import fetch_config
from megarl.weights.files.json_files import read_json

ROWS_LOOKED_AT = 2000  # of each entry of the data, for `model.images=auto`


def with_images_decided(recipe: Recipe) -> Recipe:
    """Turn `model.images=auto` into `true` if the model has a vision tower, and the data has images.

    A fault in either is left to the checks that follow.
    """
    if recipe.model.images == "auto":
        with contextlib.suppress(InputError):
            if has_vision_tower(read_json(fetch_config(recipe.model.path) / "config.json")) and _shows_images(recipe):
                return recipe.model_copy(update={"model": recipe.model.model_copy(update={"images": True})})
    return recipe


def reader_of(recipe: Recipe) -> ImageReader | None:
    """Return the reader for the images in the recipe's data, or None if the run takes no images."""
    if not recipe.model.takes_images:
        return None
    try:
        folder = Path(os.path.expanduser(recipe.data.image_store or cache_folder("images")))
    except OSError as error:
        raise InputError(f"there is no folder for the images: {error}; set data.image_store") from None
    return ImageReader(ImageStore(folder.absolute()), tuple(recipe.data.image_hosts))


def processor_of(recipe: Recipe, folder: Path) -> ImageProcessor | None:
    """Return the processor of the model in `folder`, for one run, or None if the run takes no images."""
    if (reader := reader_of(recipe)) is None:
        return None
    replay = Path(recipe.run.replay).absolute() if recipe.run.replay else None
    replayed = [replay / "images", replay / "rollouts/images", replay.parent / "images"] if replay else []
    store = reader.store.for_one_run(*replayed)
    return ImageProcessor(folder, json.dumps(recipe.model.image_processor_args), ImageReader(store, reader.hosts))


def _shows_images(recipe: Recipe) -> bool:
    data = recipe.data
    columns = Columns(data.prompt_column, supervised=True, pairs=True, image=data.image_column)
    entries = [find_files(source) for source in data.train] + [find_files(source, "val") for source in data.val or []]
    for files in entries:
        records = (record for file in files for _, record in read_records(file, columns, lambda _: None))
        if any(mentions_images(record, columns) for record in itertools.islice(records, ROWS_LOOKED_AT)):
            return True
    return False
