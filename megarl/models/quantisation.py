"""The quantised formats that megarl reads. Weights are dequantised as they are read, by `weights/files/reading.py`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from megarl.errors import InputError

FP8_SCALES = "_scale_inv"  # after the name of a matrix in FP8: what each of its blocks is multiplied with
# After the name of stacked experts in MXFP4: their values, two in a byte, and a power of two for each group of values.
MXFP4_BLOCKS, MXFP4_SCALES = "_blocks", "_scales"
MXFP4_GROUP = 32


class Quantisation(NamedTuple):
    """How a folder's weights are quantised."""

    name: str  # FP8 or MXFP4
    block: tuple[int, int] | None = None  # in FP8, the numbers of rows and columns that share a scale


def read_quantisation(config: Mapping[str, Any]) -> Quantisation | None:
    """Return the format that a language model's config names. Raises InputError if megarl cannot read it."""
    match config.get("quantization_config"):
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
            return Quantisation("FP8", (rows, columns))
        case {"quant_method": "mxfp4"}:
            return Quantisation("MXFP4")
        case given if given:
            raise InputError(
                "config.json has a quantization_config, and of those only FP8 in blocks and MXFP4 can be read; "
                "save this model in bfloat16 first"
            )
    return None
