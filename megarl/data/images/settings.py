"""What a recipe says about images: whether the run takes any, and where they are stored."""

import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path

from megarl.config.schema import Recipe
from megarl.data.files.columns import Columns, Record, plain_name
from megarl.data.files.readers import read_records
from megarl.data.files.sources import find_files
from megarl.data.images.processor import ImageProcessor
from megarl.data.images.reader import ImageReader
from megarl.data.images.records import column_hinting_at_images, mentions_images
from megarl.data.images.store import ImageStore
from megarl.data.user_cache import cache_folder
from megarl.errors import InputError, did_you_mean
from megarl.models.language_model import has_vision_tower
from megarl.weights.files.folder import fetch_config
from megarl.weights.files.json_files import read_json

ROWS_LOOKED_AT = 2000  # of each entry of the data, for `model.images=auto`
_ROWS_SEARCHED = 20  # for images in other columns


def with_images_decided(recipe: Recipe) -> Recipe:
    """Turn `model.images=auto` into `true` if the model has a vision tower, and the data has images.

    Raises InputError if the data seems to have images that would not be read. A fault in the model or the data is left
    to the checks that follow.
    """
    if recipe.model.images is False or (recipe.model.takes_images and not recipe.data.image_column):
        return recipe
    try:
        if not has_vision_tower(read_json(fetch_config(recipe.model.path) / "config.json")):
            return recipe
        problem = None if (shows_images := _shows_images(recipe)) else _overlooked_images(recipe)
    except InputError:
        return recipe
    if problem:
        raise InputError(problem)
    model = recipe.model.model_copy(update={"images": True})
    return recipe.model_copy(update={"model": model}) if shows_images else recipe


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
    columns = _columns(recipe)
    return any(mentions_images(record, columns) for record in _records(recipe, ROWS_LOOKED_AT))


def _overlooked_images(recipe: Recipe) -> str | None:
    """Say what is wrong if `data.image_column` names no column or, if unset, some column seems to hold images."""
    if column := recipe.data.image_column:
        names: dict[str, None] = {}
        for record in _records(recipe, None):
            if plain_name(column) in map(plain_name, record):
                return None
            names |= dict.fromkeys(record)
        return f"data.image_column={column} is no column of the data{did_you_mean(column, names)}" if names else None
    hints = filter(None, map(column_hinting_at_images, _records(recipe, _ROWS_SEARCHED)))
    if name := next(hints, None):
        return (
            f"the column {name!r} suggests that the data has images, and there is no column `image` or `images`. "
            "Name theirs with data.image_column, or set model.images=false to train on the text alone"
        )
    return None


def _columns(recipe: Recipe) -> Columns:
    return Columns(recipe.data.prompt_column, supervised=True, pairs=True, image=recipe.data.image_column)


def _records(recipe: Recipe, limit: int | None) -> Iterator[Record]:
    """Yield up to `limit` of the first records of each entry of the data."""
    data, columns = recipe.data, _columns(recipe)
    entries = [find_files(source) for source in data.train] + [find_files(source, "val") for source in data.val or []]
    for files in entries:
        records = (record for file in files for _, record in read_records(file, columns, lambda _: None))
        yield from itertools.islice(records, limit)
