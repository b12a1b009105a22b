"""The data source `pictures://dots`: drawn pictures, with a question that the text alone cannot answer."""

import itertools
import random
from collections.abc import Iterator
from pathlib import Path

from megarl.data.files.columns import Record
from megarl.data.files.splits import Split
from megarl.data.generated.sources import generated_file, name_and_settings, take_number
from megarl.errors import InputError

_SIDE, _CELLS = 256, 3  # pixels, and places for a dot along each side
_COLOURS = ("red", "blue")
_MOST_DOTS, _MOST_OTHERS = 5, 3  # of the colour that is asked for, and of the other
_QUESTION = "How many {} circles are in the picture?\nGive a very brief answer."


def pictures_file(source: str, split: Split) -> Path:
    """Return a file of counting problems. `shuffled=true` gives each one another's picture, as a control."""
    name, settings = name_and_settings(source)
    size, shuffled = take_number(settings, "size", 1, 100_000) or 1000, settings.pop("shuffled", False)
    if name != "dots" or settings or not isinstance(shuffled, bool):
        raise InputError("write it as pictures://dots?size=1000, to which you may add &shuffled=true")

    def rows() -> Iterator[Record]:
        problems = [_problem(random.Random(f"{split} {index}"), index) for index in range(size)]
        pictures = [problem["image"] for problem in problems]
        if shuffled:
            random.Random(0).shuffle(pictures)
        return (problem | {"image": picture} for problem, picture in zip(problems, pictures, strict=True))

    return generated_file("dots", (split, size, shuffled, Path(__file__).read_bytes()), rows)


def _problem(draws: random.Random, index: int) -> Record:
    """Draw dots of two colours, and ask for one colour's. All answers are equally common."""
    from PIL import Image, ImageDraw

    from megarl.data.images.decoding import as_data_url, encode

    (asked, other), count = draws.sample(_COLOURS, 2), 1 + index % _MOST_DOTS
    colours = [asked] * count + [other] * draws.randint(1, _MOST_OTHERS)
    picture, cell = Image.new("RGB", (_SIDE, _SIDE), "white"), _SIDE / _CELLS
    places = draws.sample(list(itertools.product(range(_CELLS), repeat=2)), len(colours))
    for colour, place in zip(colours, places, strict=True):
        centre = [cell * (number + draws.uniform(0.4, 0.6)) for number in place]
        ImageDraw.Draw(picture).circle(centre, cell * draws.uniform(0.25, 0.35), colour)
    image = as_data_url(encode(picture), "png")
    return {"prompt": _QUESTION.format(asked), "image": image, "answer": str(count)}
